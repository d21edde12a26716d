-- Control inserts `first`, the machine on which the installation began.
CREATE TABLE machines (
    name     TEXT PRIMARY KEY,
    id       TEXT NOT NULL UNIQUE,
    draining INTEGER NOT NULL,
    -- The rest is JSON.
    duties   TEXT NOT NULL,
    labels   TEXT NOT NULL,
    control  TEXT NOT NULL,
    tunnel   TEXT NOT NULL
) STRICT;

-- Only a join token's digest is stored.
CREATE TABLE invitations (
    name       TEXT PRIMARY KEY,
    digest     BLOB NOT NULL UNIQUE,
    expires_at INTEGER NOT NULL,
    -- JSON.
    duties     TEXT NOT NULL,
    labels     TEXT NOT NULL
) STRICT;

-- Pending cleanups: sandboxes and snapshots whose files a host has not yet confirmed deleting.
CREATE TABLE departures (
    id       TEXT NOT NULL,
    host     TEXT NOT NULL,
    -- The migration id of an archive that the host must also delete.
    archived TEXT,
    PRIMARY KEY (id, host)
) STRICT;

INSERT INTO departures (id, host) SELECT id, 'first' FROM departing_sandboxes;
DROP TABLE departing_sandboxes;

-- NULL while the sandbox is archived, or after its host has been removed. The sandbox is then cold.
ALTER TABLE sandboxes ADD COLUMN host TEXT DEFAULT 'first';
-- The id of the migration in progress. With no destination, the sandbox is going to the archive.
ALTER TABLE sandboxes ADD COLUMN ticket TEXT;
ALTER TABLE sandboxes ADD COLUMN destination TEXT;
-- JSON. `stowage` is the archive record, and `belongings` is the gateway's state for the sandbox.
ALTER TABLE sandboxes ADD COLUMN host_labels TEXT NOT NULL DEFAULT '{}';
ALTER TABLE sandboxes ADD COLUMN stowage TEXT;
ALTER TABLE sandboxes ADD COLUMN belongings TEXT;

CREATE INDEX sandboxes_by_host ON sandboxes (host, is_shelved);
CREATE INDEX sandboxes_in_transit ON sandboxes (destination) WHERE ticket IS NOT NULL;

ALTER TABLE snapshots ADD COLUMN host TEXT NOT NULL DEFAULT 'first';
