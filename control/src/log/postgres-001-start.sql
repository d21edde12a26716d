-- The same tables as the SQLite migrations make. The comments are in those files.

CREATE TABLE entries (
    id         INTEGER PRIMARY KEY,
    time       INTEGER NOT NULL,
    tenant     TEXT NOT NULL,
    sandbox    TEXT NOT NULL,
    sandbox_id TEXT NOT NULL,
    policy     TEXT,
    host       TEXT,
    count      INTEGER NOT NULL,
    event      TEXT NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.05);

CREATE INDEX entries_by_sandbox ON entries (sandbox, id);
CREATE INDEX entries_by_host ON entries (host, id);

CREATE TABLE tallies (
    sandbox_id TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    name       TEXT NOT NULL,
    bytes_in   INTEGER NOT NULL DEFAULT 0,
    bytes_out  INTEGER NOT NULL DEFAULT 0,
    size       INTEGER NOT NULL DEFAULT 0,
    deleted_at INTEGER
);

CREATE INDEX tallies_by_deletion ON tallies (deleted_at) WHERE deleted_at IS NOT NULL;
CREATE INDEX tallies_by_size ON tallies (size) WHERE size > 0;

CREATE TABLE progress (
    source    INTEGER PRIMARY KEY,
    batch     INTEGER NOT NULL,
    stored_at INTEGER NOT NULL
);

CREATE TABLE totals (
    last_id INTEGER NOT NULL,
    count   INTEGER NOT NULL,
    size    INTEGER NOT NULL
);

INSERT INTO totals VALUES (0, 0, 0);

-- The id of each SQLite log that has been imported.
CREATE TABLE origins (
    id TEXT PRIMARY KEY
);
