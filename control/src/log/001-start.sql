-- Times are milliseconds since the Unix epoch.

CREATE TABLE entries (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    time       INTEGER NOT NULL,
    tenant     TEXT NOT NULL,
    sandbox    TEXT NOT NULL,
    sandbox_id TEXT NOT NULL,
    policy     TEXT,
    host       TEXT,
    count      INTEGER NOT NULL,
    -- JSON.
    event      TEXT NOT NULL
) STRICT;

CREATE INDEX entries_by_sandbox ON entries (sandbox);
CREATE INDEX entries_by_host ON entries (host);

-- One row for each sandbox that has done anything.
CREATE TABLE tallies (
    sandbox_id TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    name       TEXT NOT NULL,
    bytes_in   INTEGER NOT NULL DEFAULT 0,
    bytes_out  INTEGER NOT NULL DEFAULT 0,
    -- The bytes of the sandbox's entries.
    size       INTEGER NOT NULL DEFAULT 0,
    deleted_at INTEGER
) STRICT;

CREATE INDEX tallies_by_deletion ON tallies (deleted_at);

CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN
    UPDATE tallies SET size = size + octet_length(new.event) WHERE sandbox_id = new.sandbox_id;
END;

CREATE TRIGGER entry_deleted AFTER DELETE ON entries BEGIN
    UPDATE tallies SET size = size - octet_length(old.event) WHERE sandbox_id = old.sandbox_id;
END;

-- The last batch of each recent gateway process, by which a repeated batch is recognised.
CREATE TABLE progress (
    source INTEGER NOT NULL UNIQUE,
    batch  INTEGER NOT NULL
) STRICT;
