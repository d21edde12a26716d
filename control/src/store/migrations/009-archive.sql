-- JSON. NULL until an upload to the archive has begun. Once that is done, `host` may be '', since no host need keep it.
ALTER TABLE snapshots ADD COLUMN upload TEXT;
-- JSON: what the gateway knew of the snapshot, for its children on other hosts.
ALTER TABLE snapshots ADD COLUMN gateway_state TEXT;

CREATE INDEX snapshots_by_host ON snapshots (host);

-- The other hosts that have been told to fetch a snapshot.
CREATE TABLE snapshot_copies (
    snapshot TEXT NOT NULL REFERENCES snapshots ON DELETE CASCADE,
    host     TEXT NOT NULL,
    PRIMARY KEY (snapshot, host)
) STRICT;

-- The images' objects in the archive. A row outlives its image until the object's deletion has been ordered.
CREATE TABLE archived_images (
    id      TEXT PRIMARY KEY,
    tenant  TEXT NOT NULL,
    digest  TEXT NOT NULL,
    is_done INTEGER NOT NULL,
    UNIQUE (tenant, digest)
) STRICT;
