DROP TRIGGER entry_added;
DROP TRIGGER entry_deleted;

CREATE INDEX tallies_by_size ON tallies (size) WHERE size > 0;

ALTER TABLE progress ADD COLUMN stored_at INTEGER NOT NULL DEFAULT 0;
UPDATE progress SET stored_at = unixepoch() * 1000;

-- One row, which sums up the entries.
CREATE TABLE totals (
    last_id INTEGER NOT NULL,
    count   INTEGER NOT NULL,
    size    INTEGER NOT NULL
) STRICT;

INSERT INTO totals
SELECT coalesce((SELECT seq FROM sqlite_sequence), 0), count(*), coalesce(sum(octet_length(event)), 0) FROM entries;

-- One row: a random id, by which PostgreSQL knows whether it has imported this file.
CREATE TABLE origins (
    id TEXT PRIMARY KEY
) STRICT;

INSERT INTO origins VALUES (hex(randomblob(16)));
