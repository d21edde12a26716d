-- Control adds `first`, the machine on which the installation began.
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

-- Of a join token, only the digest is kept.
CREATE TABLE invitations (
    name       TEXT PRIMARY KEY,
    digest     BLOB NOT NULL UNIQUE,
    expires_at INTEGER NOT NULL,
    -- JSON.
    duties     TEXT NOT NULL,
    labels     TEXT NOT NULL
) STRICT;

-- Sandboxes and snapshots that are deleted or have left a host, which has not yet said that nothing is left there.
CREATE TABLE departures (
    id       TEXT NOT NULL,
    host     TEXT NOT NULL,
    -- The ticket of what it must also delete from the archive.
    archived TEXT,
    PRIMARY KEY (id, host)
) STRICT;

INSERT INTO departures (id, host) SELECT id, 'first' FROM departing_sandboxes;
DROP TABLE departing_sandboxes;

-- None while it is archived, or after its host has been removed. It is then on the shelf.
ALTER TABLE sandboxes ADD COLUMN host TEXT DEFAULT 'first';
-- Of the transit that is under way. Without a destination, that leads to the archive.
ALTER TABLE sandboxes ADD COLUMN ticket TEXT;
ALTER TABLE sandboxes ADD COLUMN destination TEXT;
-- These are JSON.
ALTER TABLE sandboxes ADD COLUMN host_labels TEXT NOT NULL DEFAULT '{}';
ALTER TABLE sandboxes ADD COLUMN stowage TEXT;
ALTER TABLE sandboxes ADD COLUMN belongings TEXT;

CREATE INDEX sandboxes_by_host ON sandboxes (host, is_shelved);
CREATE INDEX sandboxes_in_transit ON sandboxes (destination) WHERE ticket IS NOT NULL;

ALTER TABLE snapshots ADD COLUMN host TEXT NOT NULL DEFAULT 'first';
