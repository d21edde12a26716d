-- For a fork: the sandbox whose token budgets it shares. That sandbox may have been deleted.
ALTER TABLE sandboxes ADD COLUMN budget_owner TEXT;
-- JSON: what people have approved for a while.
ALTER TABLE sandboxes ADD COLUMN grants TEXT NOT NULL DEFAULT '[]';

CREATE INDEX sandboxes_by_budget_owner ON sandboxes (budget_owner) WHERE budget_owner IS NOT NULL;
CREATE INDEX sandboxes_with_grants ON sandboxes (tenant) WHERE grants <> '[]';

-- What was decided, for an approval.
ALTER TABLE audit ADD COLUMN detail TEXT;

-- What one gateway process has spent of a token budget in one period.
CREATE TABLE token_shares (
    owner      TEXT NOT NULL,
    id         INTEGER NOT NULL,
    budget     TEXT NOT NULL,
    -- In milliseconds.
    expires_at INTEGER NOT NULL,
    tokens     INTEGER NOT NULL,
    PRIMARY KEY (owner, id)
) STRICT;
