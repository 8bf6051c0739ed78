-- Version 3 of the tables of github.com/idemhttp/idem/dedupe.

-- When a request claimed the key. It is 0 for inbox claims and for Send,
-- and NULL for rows that predate this migration.
-- The default is for processes of earlier versions that are still running.
ALTER TABLE dedupe_keys ADD COLUMN created_at BIGINT;
ALTER TABLE dedupe_keys ALTER COLUMN created_at SET DEFAULT (date_part('epoch', statement_timestamp()) * 1000)::bigint;

-- The Idempotency-Key of the call that Send makes for this name.
ALTER TABLE dedupe_keys ADD COLUMN call_id TEXT;

-- The high-water mark of purging: no key with a later created_at has been
-- purged. Earlier versions purged without a record, so it starts at the present.
CREATE TABLE dedupe_purges (
    id        INTEGER PRIMARY KEY CHECK (id = 1),
    watermark BIGINT NOT NULL
);
INSERT INTO dedupe_purges (id, watermark) VALUES (1, (date_part('epoch', statement_timestamp()) * 1000)::bigint);

INSERT INTO dedupe_schema (version) VALUES (3);
