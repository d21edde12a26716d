-- The value that each tenant puts in DNS to prove its control of a domain. It is made when first needed.
CREATE TABLE domain_proofs (
    tenant TEXT PRIMARY KEY REFERENCES tenants ON DELETE CASCADE,
    value  TEXT NOT NULL
) STRICT;

-- The rows stay, and tell a restore whether a tenant of the backup is the one that has its name now.
CREATE TABLE tenant_deletions (
    id      TEXT PRIMARY KEY,
    name    TEXT NOT NULL,
    is_done INTEGER NOT NULL
) STRICT;
