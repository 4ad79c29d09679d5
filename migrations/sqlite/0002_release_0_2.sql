-- Format 2. Applying the scripts of formats 1 and 2 again, in one transaction, changes nothing.

-- Code that knows at least the format `oldest_supported` may use a schema of the format `version`.
CREATE TABLE IF NOT EXISTS sendoff_compatibility (
    version          INTEGER PRIMARY KEY,
    oldest_supported INTEGER NOT NULL
);

-- Small values that all processes share, such as the retention policy.
CREATE TABLE IF NOT EXISTS sendoff_settings (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;

-- The lease and the progress of each lane.
CREATE TABLE IF NOT EXISTS sendoff_checkpoints (
    subscriber      TEXT NOT NULL,
    lane            INTEGER NOT NULL,
    owner           BLOB,
    token           INTEGER NOT NULL, -- random, because a counter would repeat its values after a restore
    crashes         INTEGER NOT NULL DEFAULT 0,
    position        INTEGER NOT NULL, -- the end of the contiguous prefix of `finished`
    processed       INTEGER NOT NULL DEFAULT 0,
    updated_at      INTEGER NOT NULL,
    last_position   INTEGER,
    last_event_id   BLOB,
    last_event_type TEXT,
    memo            TEXT,
    finished        TEXT NOT NULL, -- a JSON array of half-open ranges
    version         INTEGER NOT NULL DEFAULT 0, -- every commit raises it, so a restore that undoes one is detected
    PRIMARY KEY (subscriber, lane)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS sendoff_heartbeats (
    id             BLOB PRIMARY KEY,
    expires_at     INTEGER NOT NULL,
    name           TEXT NOT NULL,
    subscribers    TEXT NOT NULL, -- a JSON array of ids
    outdated       TEXT NOT NULL, -- likewise
    declined_lanes TEXT NOT NULL DEFAULT '{}' -- a JSON object with an array of lanes for each id
);

-- Which worker runs each maintenance job.
CREATE TABLE IF NOT EXISTS sendoff_job_leases (
    name       TEXT PRIMARY KEY,
    worker     BLOB NOT NULL,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID;

-- Separates the delayed rows from the others, so that a query for one kind never reads the other.
DROP INDEX IF EXISTS sendoff_deliveries_due;
CREATE INDEX IF NOT EXISTS sendoff_deliveries_schedule
    ON sendoff_deliveries (subscriber, lane, state = 'delayed', due_at, position, outbox_id) WHERE due_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS sendoff_idempotency_keys (
    key         TEXT PRIMARY KEY,
    event_id    BLOB NOT NULL,
    recorded_at INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS sendoff_idempotency_keys_age ON sendoff_idempotency_keys (recorded_at);

-- Find the delayed events to cancel.
CREATE INDEX IF NOT EXISTS sendoff_outbox_delayed_id ON sendoff_outbox (event_id) WHERE deliver_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS sendoff_outbox_delayed_key ON sendoff_outbox (key) WHERE deliver_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS sendoff_delivery_bodies_delayed_key
    ON sendoff_delivery_bodies (key) WHERE deliver_at IS NOT NULL;

-- Format 1 code neither checks the history nor reads the stored retention. Without these tables it can publish, but
-- can take no lease, store no progress and delete nothing.
INSERT INTO sendoff_checkpoints SELECT *, 0 FROM sendoff_lanes;
INSERT INTO sendoff_heartbeats SELECT *, '{}' FROM sendoff_workers;
INSERT INTO sendoff_job_leases SELECT * FROM sendoff_chores;
DROP TABLE sendoff_chores;
DROP TABLE sendoff_lanes;
DROP TABLE sendoff_workers;
DROP TABLE sendoff_tokens;

INSERT OR IGNORE INTO sendoff_compatibility (version, oldest_supported) VALUES (2, 2);
INSERT OR IGNORE INTO sendoff_migrations (version) VALUES (2);
