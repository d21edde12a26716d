-- OCI images. Their layers are in the hosts' caches.
CREATE TABLE images (
    tenant     TEXT NOT NULL REFERENCES tenants,
    -- The source again, for an image that was pulled for a sandbox and has no name.
    name       TEXT NOT NULL,
    source     TEXT NOT NULL,
    digest     TEXT NOT NULL,
    manifest   TEXT NOT NULL,
    -- JSON: the image's entrypoint, command, variables, user and working folder.
    defaults   TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    used_at    INTEGER NOT NULL,
    PRIMARY KEY (tenant, name)
) STRICT;
