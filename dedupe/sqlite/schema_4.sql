-- Version 4 of the tables of github.com/idemhttp/idem/dedupe.

-- The start of the receiver's retention. It is valid while retry_until is set.
ALTER TABLE dedupe_outbox ADD COLUMN first_attempt_at BIGINT;

-- The retentions of relays that are running, or were recently.
CREATE TABLE dedupe_retentions (
    call_kind  TEXT NOT NULL, -- 'http' or 'topic'
    retention  BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (call_kind, retention)
);

INSERT INTO dedupe_schema (version) VALUES (4);
