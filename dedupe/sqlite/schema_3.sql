-- Version 3 of the tables of github.com/idemhttp/idem/dedupe.

-- When a request claimed the key. It is 0 for inbox claims and for Send,
-- and NULL for rows that predate this migration.
ALTER TABLE dedupe_keys ADD COLUMN created_at BIGINT;

-- Processes of earlier versions that are still running omit created_at.
-- SQLite accepts only a constant as the default of an added column.
CREATE TRIGGER dedupe_keys_created_at AFTER INSERT ON dedupe_keys WHEN NEW.created_at IS NULL
BEGIN
    UPDATE dedupe_keys SET created_at = CAST(unixepoch('subsec') * 1000 AS INTEGER) WHERE id = NEW.id;
END;

-- The Idempotency-Key of the call that Send makes for this name.
ALTER TABLE dedupe_keys ADD COLUMN call_id TEXT;

-- The high-water mark of purging: no key with a later created_at has been
-- purged. Earlier versions purged without a record, so it starts at the present.
CREATE TABLE dedupe_purges (
    id        INTEGER PRIMARY KEY CHECK (id = 1),
    watermark BIGINT NOT NULL
);
INSERT INTO dedupe_purges (id, watermark) VALUES (1, CAST(unixepoch('subsec') * 1000 AS INTEGER));

INSERT INTO dedupe_schema (version) VALUES (3);
