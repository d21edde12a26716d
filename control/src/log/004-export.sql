-- One row: how far the log has been exported by OTLP.
CREATE TABLE export (
    last_id      INTEGER NOT NULL,
    -- Until when one control is exporting the next entries.
    leased_until INTEGER NOT NULL,
    -- When a standby last tried to export.
    standby_at   INTEGER NOT NULL
) STRICT;

INSERT INTO export VALUES (0, 0, 0);
