-- Version 1 of the tables of github.com/idemhttp/idem/dedupe, for MySQL and MariaDB.
-- Times are Unix milliseconds by the database's clock. All text is binary, so that no
-- collation makes two names equal. DDL is not transactional, so each statement can be repeated.

CREATE TABLE IF NOT EXISTS dedupe_schema (
    version INTEGER NOT NULL PRIMARY KEY
) ENGINE = InnoDB;

-- One row for each committed request or message.
CREATE TABLE IF NOT EXISTS dedupe_keys (
    id          VARBINARY(32) NOT NULL PRIMARY KEY, -- SHA-256 of the kind, scope and key
    fingerprint VARBINARY(32), -- SHA-256 of the method, target and body
    content     VARBINARY(32), -- the same, independent of the body's encoding
    caller      VARBINARY(32), -- SHA-256 of the scope
    created_at  BIGINT, -- 0 for inbox claims and for Send
    expires_at  BIGINT, -- NULL is never
    voided      BOOLEAN, -- set for a key that was settled before any request used it
    awaits      VARBINARY(255), -- the call that will supply the response
    retention   BIGINT, -- what remained of the retention when that wait began
    call_id     VARBINARY(255), -- the Idempotency-Key of the call of Send
    status      INTEGER,
    header      MEDIUMBLOB, -- in URL query encoding
    body        LONGBLOB,
    INDEX dedupe_keys_expiry (expires_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- The latest created_at of any purged key.
CREATE TABLE IF NOT EXISTS dedupe_purges (
    id        INTEGER NOT NULL PRIMARY KEY,
    watermark BIGINT NOT NULL
) ENGINE = InnoDB;

-- One row for each call that has not been delivered.
CREATE TABLE IF NOT EXISTS dedupe_outbox (
    id               VARBINARY(255) NOT NULL PRIMARY KEY, -- also the call's Idempotency-Key
    method           LONGBLOB NOT NULL,
    url              LONGBLOB NOT NULL,
    header           MEDIUMBLOB NOT NULL,
    body             MEDIUMBLOB,
    topic            VARBINARY(255) NOT NULL DEFAULT '',
    queue            VARBINARY(255) NOT NULL DEFAULT '',
    lane             VARBINARY(1024) NOT NULL DEFAULT '', -- the receiver, the answer function and the queue
    caller           VARBINARY(32), -- as in dedupe_keys
    ordering_key     VARBINARY(255) NOT NULL DEFAULT '',
    position         BIGINT NOT NULL DEFAULT 0,
    created_at       BIGINT NOT NULL,
    not_before       BIGINT NOT NULL DEFAULT 0,
    due_at           BIGINT, -- NULL for a dead letter, and the maximum for a call that its ordering key blocks
    leases           BIGINT NOT NULL DEFAULT 0, -- the number of the latest lease
    lease_expires_at BIGINT NOT NULL DEFAULT 0,
    first_attempt_at BIGINT, -- valid while retry_until is set
    retry_until      BIGINT,
    attempts         INTEGER NOT NULL DEFAULT 0,
    doubts           INTEGER NOT NULL DEFAULT 0, -- how many attempts may have been applied
    last_error       MEDIUMBLOB NOT NULL DEFAULT (''),
    on_answer        VARBINARY(255) NOT NULL DEFAULT '',
    state            MEDIUMBLOB,
    declines         LONGBLOB NOT NULL DEFAULT (''), -- a JSON array
    waiter           VARBINARY(32), -- the key that awaits the call
    answer_status    INTEGER NOT NULL DEFAULT 0, -- of a final response that its function has yet to accept
    answer_header    MEDIUMBLOB NOT NULL DEFAULT (''),
    answer_body      MEDIUMBLOB,
    INDEX dedupe_outbox_due (lane, due_at),
    INDEX dedupe_outbox_order (ordering_key, position),
    INDEX dedupe_outbox_caller (caller)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- One row for each ordering key that has calls.
CREATE TABLE IF NOT EXISTS dedupe_queues (
    ordering_key  VARBINARY(255) NOT NULL PRIMARY KEY,
    last_position BIGINT NOT NULL
) ENGINE = InnoDB;

-- The retentions of relays that are running, or were recently.
CREATE TABLE IF NOT EXISTS dedupe_retentions (
    queue      VARBINARY(255) NOT NULL,
    call_kind  VARBINARY(16) NOT NULL, -- http or topic
    retention  BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (queue, call_kind, retention)
) ENGINE = InnoDB;

-- Random values of this database. call_id is the HMAC key from which call IDs are derived.
CREATE TABLE IF NOT EXISTS dedupe_secrets (
    name   VARBINARY(64) NOT NULL PRIMARY KEY,
    secret VARBINARY(255) NOT NULL
) ENGINE = InnoDB;

INSERT IGNORE INTO dedupe_secrets (name, secret) VALUES ('call_id', HEX(RANDOM_BYTES(32)));

INSERT IGNORE INTO dedupe_schema (version) VALUES (1);
