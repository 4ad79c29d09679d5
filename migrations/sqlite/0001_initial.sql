-- The sendoff schema for SQLite, version 1. Times are microseconds since 1970, and UUIDs are 16 bytes.

CREATE TABLE IF NOT EXISTS sendoff_migrations (
    version INTEGER PRIMARY KEY
);

-- The log. With one writer at a time, id order is commit order, so the id is also the position.
-- AUTOINCREMENT keeps positions from being reused once everything was pruned.
CREATE TABLE IF NOT EXISTS sendoff_outbox (
    id             INTEGER PRIMARY KEY AUTOINCREMENT,
    stored_at      INTEGER NOT NULL,
    event_id       BLOB NOT NULL,
    event_type     TEXT NOT NULL,
    source         TEXT NOT NULL,
    timestamp      INTEGER NOT NULL,
    schema_version INTEGER NOT NULL,
    key            TEXT,
    aggregate_type TEXT,
    aggregate_id   TEXT,
    tenant_id      TEXT,
    deliver_at     INTEGER,
    metadata       TEXT,
    payload        TEXT NOT NULL
);

-- Stands in for an index on event_id, whose random keys would slow every publish:
-- four bytes for each of the 8192 positions that follow `start`.
CREATE TABLE IF NOT EXISTS sendoff_fingerprints (
    start        INTEGER PRIMARY KEY,
    fingerprints BLOB NOT NULL
);

CREATE TABLE IF NOT EXISTS sendoff_consumers (
    id     TEXT PRIMARY KEY,
    kind   TEXT NOT NULL,
    types  TEXT NOT NULL, -- a JSON array of patterns
    paused INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS sendoff_lanes (
    subscriber      TEXT NOT NULL,
    lane            INTEGER NOT NULL,
    owner           BLOB,
    token           INTEGER NOT NULL,
    crashes         INTEGER NOT NULL DEFAULT 0,
    position        INTEGER NOT NULL, -- the end of the unbroken start of `finished`
    processed       INTEGER NOT NULL DEFAULT 0,
    updated_at      INTEGER NOT NULL,
    last_position   INTEGER,
    last_event_id   BLOB,
    last_event_type TEXT,
    memo            TEXT,
    finished        TEXT NOT NULL, -- a JSON array of half-open ranges
    PRIMARY KEY (subscriber, lane)
) WITHOUT ROWID;

-- The last lease token given out. It outlives the lanes, so that no token is used twice.
CREATE TABLE IF NOT EXISTS sendoff_tokens (
    id   INTEGER PRIMARY KEY CHECK (id = 1),
    last INTEGER NOT NULL
);
INSERT OR IGNORE INTO sendoff_tokens (id, last) VALUES (1, 0);

CREATE TABLE IF NOT EXISTS sendoff_workers (
    id          BLOB PRIMARY KEY,
    expires_at  INTEGER NOT NULL,
    name        TEXT NOT NULL,
    subscribers TEXT NOT NULL, -- a JSON array of ids
    outdated    TEXT NOT NULL  -- likewise
);

-- Deliveries that failed, were put off, or wait behind their key.
CREATE TABLE IF NOT EXISTS sendoff_deliveries (
    id              INTEGER PRIMARY KEY AUTOINCREMENT,
    subscriber      TEXT NOT NULL,
    outbox_id       INTEGER NOT NULL,
    position        INTEGER NOT NULL,
    stored_at       INTEGER NOT NULL,
    event_id        BLOB NOT NULL,
    event_type      TEXT NOT NULL,
    lane            INTEGER NOT NULL DEFAULT 0,
    line            INTEGER,
    place           INTEGER, -- orders the rows of one line
    state           TEXT NOT NULL,
    attempts        INTEGER NOT NULL DEFAULT 0,
    crashes         INTEGER NOT NULL DEFAULT 0,
    replays         INTEGER NOT NULL DEFAULT 0,
    due_at          INTEGER,
    first_failed_at INTEGER,
    last_failed_at  INTEGER,
    resolved_at     INTEGER,
    resolved_by     TEXT,
    error           TEXT
);
CREATE UNIQUE INDEX IF NOT EXISTS sendoff_deliveries_entry ON sendoff_deliveries (outbox_id, subscriber);
CREATE INDEX IF NOT EXISTS sendoff_deliveries_event ON sendoff_deliveries (event_id);
CREATE INDEX IF NOT EXISTS sendoff_deliveries_state ON sendoff_deliveries (state);
CREATE INDEX IF NOT EXISTS sendoff_deliveries_subscriber
    ON sendoff_deliveries (state, subscriber, id, line, attempts, stored_at);
CREATE INDEX IF NOT EXISTS sendoff_deliveries_line
    ON sendoff_deliveries (subscriber, line, place) WHERE line IS NOT NULL;
CREATE INDEX IF NOT EXISTS sendoff_deliveries_due
    ON sendoff_deliveries (subscriber, lane, due_at, position) WHERE due_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS sendoff_deliveries_next
    ON sendoff_deliveries (subscriber, state, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS sendoff_deliveries_resolved
    ON sendoff_deliveries (resolved_at) WHERE resolved_at IS NOT NULL;

-- The rest of each delivery's event. It is apart because SQLite rewrites a whole row to change one column.
CREATE TABLE IF NOT EXISTS sendoff_delivery_bodies (
    id             INTEGER PRIMARY KEY REFERENCES sendoff_deliveries (id) ON DELETE CASCADE,
    source         TEXT NOT NULL,
    timestamp      INTEGER NOT NULL,
    schema_version INTEGER NOT NULL,
    key            TEXT,
    aggregate_type TEXT,
    aggregate_id   TEXT,
    tenant_id      TEXT,
    deliver_at     INTEGER,
    metadata       TEXT,
    payload        TEXT NOT NULL
);

CREATE TABLE IF NOT EXISTS sendoff_inbox (
    consumer    TEXT NOT NULL,
    event_id    BLOB NOT NULL,
    recorded_at INTEGER NOT NULL,
    PRIMARY KEY (consumer, event_id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS sendoff_inbox_age ON sendoff_inbox (recorded_at);

CREATE TABLE IF NOT EXISTS sendoff_chores (
    name       TEXT PRIMARY KEY,
    worker     BLOB NOT NULL,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS sendoff_trail (
    id              INTEGER PRIMARY KEY,
    at              INTEGER NOT NULL,
    event_id        BLOB NOT NULL,
    event_type      TEXT NOT NULL,
    subscriber      TEXT,
    route           TEXT NOT NULL,
    outcome         TEXT NOT NULL,
    duration_micros INTEGER NOT NULL,
    worker          TEXT NOT NULL,
    error           TEXT
);
CREATE INDEX IF NOT EXISTS sendoff_trail_event ON sendoff_trail (event_id);
CREATE INDEX IF NOT EXISTS sendoff_trail_age ON sendoff_trail (at);

INSERT OR IGNORE INTO sendoff_migrations (version) VALUES (1);
