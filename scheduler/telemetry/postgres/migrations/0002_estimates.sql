-- Which of 'prompt', 'cached' and 'output' are estimates, since the upstream did not tell them.
ALTER TABLE iq_requests ADD COLUMN estimated text[] NOT NULL DEFAULT '{}';
