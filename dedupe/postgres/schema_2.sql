-- Version 2 of the tables of github.com/idemhttp/idem/dedupe.
-- The new columns are NULL in the keys of version 1.

-- SHA-256 of the scope, by which a caller's keys are erased.
ALTER TABLE dedupe_keys ADD COLUMN caller BYTEA;

-- SHA-256 of what the request says, however its body is encoded.
ALTER TABLE dedupe_keys ADD COLUMN content BYTEA;

-- TRUE for a key that was settled before any request used it.
ALTER TABLE dedupe_keys ADD COLUMN voided BOOLEAN;

-- The call whose answer the response waits for. Meanwhile expires_at is NULL,
-- and retention has what was left of it.
ALTER TABLE dedupe_keys ADD COLUMN awaits TEXT;
ALTER TABLE dedupe_keys ADD COLUMN retention BIGINT;

-- A relay of version 1 that is still running would ignore order and drop
-- answers. This stops it, while its process can still enqueue.
ALTER TABLE dedupe_outbox RENAME COLUMN send_until TO retry_until;

-- The receiver and the answer function. Each lane has its own senders.
ALTER TABLE dedupe_outbox ADD COLUMN lane TEXT NOT NULL DEFAULT '';
ALTER TABLE dedupe_outbox ADD COLUMN topic TEXT NOT NULL DEFAULT '';

-- The number of the latest lease, and how many attempts may have been applied.
ALTER TABLE dedupe_outbox ADD COLUMN leases BIGINT NOT NULL DEFAULT 0;
ALTER TABLE dedupe_outbox ADD COLUMN doubts INTEGER NOT NULL DEFAULT 0;

-- A call behind another with its ordering key has the largest due_at.
ALTER TABLE dedupe_outbox ADD COLUMN ordering_key TEXT NOT NULL DEFAULT '';
ALTER TABLE dedupe_outbox ADD COLUMN position BIGINT NOT NULL DEFAULT 0;

ALTER TABLE dedupe_outbox ADD COLUMN on_answer TEXT NOT NULL DEFAULT '';
ALTER TABLE dedupe_outbox ADD COLUMN state BYTEA;
ALTER TABLE dedupe_outbox ADD COLUMN declines TEXT NOT NULL DEFAULT ''; -- a JSON array
ALTER TABLE dedupe_outbox ADD COLUMN waiter BYTEA; -- the key that awaits the call

-- A final answer that its function has yet to accept.
ALTER TABLE dedupe_outbox ADD COLUMN answer_status INTEGER NOT NULL DEFAULT 0;
ALTER TABLE dedupe_outbox ADD COLUMN answer_header TEXT NOT NULL DEFAULT '';
ALTER TABLE dedupe_outbox ADD COLUMN answer_body BYTEA;

UPDATE dedupe_outbox SET doubts = CASE WHEN retry_until IS NULL THEN 0 ELSE 1 END,
    lane = lower(COALESCE(substring(url FROM '^[^/]*//[^/?#]{0,255}'), ''));

DROP INDEX dedupe_outbox_due;
CREATE INDEX dedupe_outbox_due ON dedupe_outbox (lane, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX dedupe_outbox_order ON dedupe_outbox (ordering_key, position) WHERE position > 1;

-- One row for each ordering key that has calls.
CREATE TABLE dedupe_queues (
    ordering_key  TEXT NOT NULL PRIMARY KEY,
    last_position BIGINT NOT NULL
);

INSERT INTO dedupe_schema (version) VALUES (2);
