-- The tenants that have a quota, with what their sandboxes count for.
CREATE TABLE quotas (
    tenant     TEXT PRIMARY KEY REFERENCES tenants,
    -- JSON, like `allocation`.
    limits     TEXT NOT NULL,
    allocation TEXT NOT NULL
) STRICT;
