CREATE TABLE iq_runs (
    run text PRIMARY KEY,
    started_at timestamptz NOT NULL,
    ended_at timestamptz,
    source text NOT NULL,
    model text NOT NULL,
    device text NOT NULL,
    slots integer NOT NULL,
    kv_tokens bigint NOT NULL
);

-- Every key holds `at`, because a hypertable's unique indexes must hold its time column.
-- `body` is json, not jsonb, which refuses a NUL in a string.
CREATE TABLE iq_events (
    run text NOT NULL,
    seq bigint NOT NULL,
    at timestamptz NOT NULL,
    type text NOT NULL,
    request bigint,
    body json NOT NULL,
    PRIMARY KEY (run, seq, at)
);

CREATE TABLE iq_requests (
    run text NOT NULL,
    request bigint NOT NULL,
    at timestamptz NOT NULL,
    tenant text NOT NULL,
    class text NOT NULL,
    origin text NOT NULL,
    policy text NOT NULL,
    outcome text NOT NULL,
    reason text NOT NULL,
    prompt_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    predicted_tokens bigint,
    wait_s double precision NOT NULL,
    service_s double precision NOT NULL,
    ttft_s double precision,
    pauses bigint NOT NULL,
    PRIMARY KEY (run, request, at)
);
CREATE INDEX ON iq_requests (at);

CREATE TABLE iq_samples (
    run text NOT NULL,
    seq bigint NOT NULL,
    at timestamptz NOT NULL,
    waiting bigint NOT NULL,
    running bigint NOT NULL,
    kv_running bigint NOT NULL,
    kv_idle bigint NOT NULL,
    kv_paused bigint NOT NULL,
    generated bigint NOT NULL,
    busy_s double precision NOT NULL,
    PRIMARY KEY (run, seq, at)
);
CREATE INDEX ON iq_samples (at);
