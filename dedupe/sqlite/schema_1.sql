-- Version 1 of the tables of github.com/idemhttp/idem/dedupe.
-- Times are Unix milliseconds by the database's clock.

CREATE TABLE IF NOT EXISTS dedupe_schema (
    version INTEGER PRIMARY KEY
);

-- One row for each committed request or message.
CREATE TABLE IF NOT EXISTS dedupe_keys (
    id          BLOB NOT NULL PRIMARY KEY, -- SHA-256 of the kind, scope and key
    fingerprint BLOB, -- SHA-256 of the method, target and body
    expires_at  INTEGER, -- NULL is never
    status      INTEGER,
    header      TEXT, -- in URL query encoding
    body        BLOB
);
CREATE INDEX IF NOT EXISTS dedupe_keys_expiry ON dedupe_keys (expires_at) WHERE expires_at IS NOT NULL;

-- One row for each call that has not been delivered.
CREATE TABLE IF NOT EXISTS dedupe_outbox (
    id         TEXT NOT NULL PRIMARY KEY, -- also the call's Idempotency-Key
    method     TEXT NOT NULL,
    url        TEXT NOT NULL,
    header     TEXT NOT NULL,
    body       BLOB,
    created_at INTEGER NOT NULL,
    due_at     INTEGER, -- the next attempt or the end of a lease; NULL once given up
    send_until INTEGER, -- set by the first attempt
    attempts   INTEGER NOT NULL DEFAULT 0,
    last_error TEXT NOT NULL DEFAULT ''
);
CREATE INDEX IF NOT EXISTS dedupe_outbox_due ON dedupe_outbox (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS dedupe_outbox_undelivered ON dedupe_outbox (created_at, id) WHERE due_at IS NULL;

INSERT INTO dedupe_schema (version) VALUES (1) ON CONFLICT DO NOTHING;
