"""Makes traffic: arrival times, built-in prompts, and the senders of both."""
