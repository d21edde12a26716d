-- JSON: the labels that a deleted sandbox had.
ALTER TABLE tallies ADD COLUMN labels TEXT;

CREATE TABLE token_tallies (
    sandbox_id TEXT NOT NULL,
    model      TEXT NOT NULL,
    calls      INTEGER NOT NULL,
    input      INTEGER NOT NULL,
    output     INTEGER NOT NULL,
    estimated  INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, model)
) STRICT;
