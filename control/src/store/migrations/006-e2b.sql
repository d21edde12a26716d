-- Whether every web port of the sandbox is public.
ALTER TABLE sandboxes ADD COLUMN is_public INTEGER NOT NULL DEFAULT 0;
-- JSON: what narrows the sandbox's policy.
ALTER TABLE sandboxes ADD COLUMN restriction TEXT;

-- The sandboxes that were created through E2B's API. A row is written just before that of its sandbox.
CREATE TABLE e2b_sandboxes (
    sandbox    TEXT PRIMARY KEY REFERENCES sandboxes ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED,
    tenant     TEXT NOT NULL,
    -- In milliseconds, like `due_at`.
    created_at INTEGER NOT NULL,
    -- When to act on the sandbox's timeout.
    due_at     INTEGER,
    -- JSON.
    record     TEXT NOT NULL
) STRICT;

CREATE INDEX e2b_sandboxes_by_age ON e2b_sandboxes (tenant, created_at, sandbox);
CREATE INDEX e2b_sandboxes_by_due_time ON e2b_sandboxes (due_at) WHERE due_at IS NOT NULL;
