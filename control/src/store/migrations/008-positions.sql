-- How far each watch stream of a cluster has come. A transaction that publishes to a stream gives it a new random
-- position. The row of the role 'control' identifies the build that published them.
CREATE TABLE positions (
    role     TEXT NOT NULL,
    machine  TEXT NOT NULL,
    position INTEGER NOT NULL,
    PRIMARY KEY (role, machine)
) STRICT;
