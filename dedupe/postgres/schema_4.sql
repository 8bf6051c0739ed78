-- Version 4 of the tables of github.com/idemhttp/idem/dedupe.
-- Commit version 3 first. A transaction that locks both dedupe_keys and
-- dedupe_outbox deadlocks with running processes.

-- The start of the receiver's retention. It is valid while retry_until is set.
ALTER TABLE dedupe_outbox ADD COLUMN first_attempt_at BIGINT;

-- Call.Queue. The lane has it too, in a form that relays of version 2 do not lease.
ALTER TABLE dedupe_outbox ADD COLUMN queue TEXT NOT NULL DEFAULT '';

-- Call.NotBefore, or 0. No relay leases the call earlier, whatever due_at is.
ALTER TABLE dedupe_outbox ADD COLUMN not_before BIGINT NOT NULL DEFAULT 0;

-- SHA-256 of the scope whose request enqueued the call, as in dedupe_keys.
ALTER TABLE dedupe_outbox ADD COLUMN caller BYTEA;
CREATE INDEX dedupe_outbox_caller ON dedupe_outbox (caller) WHERE caller IS NOT NULL;

-- The retentions of relays that are running, or were recently.
CREATE TABLE dedupe_retentions (
    queue      TEXT NOT NULL,
    call_kind  TEXT NOT NULL, -- 'http' or 'topic'
    retention  BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (queue, call_kind, retention)
);

-- Random values of this database. 'call_id' is the HMAC key from which call IDs are derived.
CREATE TABLE dedupe_secrets (
    name   TEXT NOT NULL PRIMARY KEY,
    secret TEXT NOT NULL
);
INSERT INTO dedupe_secrets (name, secret) VALUES ('call_id', gen_random_uuid()::text);

-- When the lease of the attempt in flight expires, or 0. Unlike due_at, it is kept when the call is canceled.
ALTER TABLE dedupe_outbox ADD COLUMN lease_expires_at BIGINT NOT NULL DEFAULT 0;

INSERT INTO dedupe_schema (version) VALUES (4);
