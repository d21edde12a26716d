-- The value that each tenant puts in DNS to prove its control of a domain. It is made when first needed.
CREATE TABLE domain_proofs (
    tenant TEXT PRIMARY KEY REFERENCES tenants ON DELETE CASCADE,
    value  TEXT NOT NULL
) STRICT;
