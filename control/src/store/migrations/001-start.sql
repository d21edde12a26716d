-- Times are seconds since the Unix epoch. An `ordinal` is in microseconds. A `sealed_` column is encrypted with the
-- master key.

CREATE TABLE tenants (
    name TEXT PRIMARY KEY
) STRICT;

INSERT INTO tenants (name) VALUES ('default');

CREATE TABLE api_keys (
    id         TEXT PRIMARY KEY,
    name       TEXT NOT NULL,
    role       TEXT NOT NULL,
    -- The tenant that the key is confined to.
    tenant     TEXT REFERENCES tenants,
    digest     BLOB NOT NULL UNIQUE,
    created_at INTEGER NOT NULL,
    revoked    INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE UNIQUE INDEX live_api_keys ON api_keys (coalesce(tenant, ''), name) WHERE revoked = 0;

-- A row is written before its change runs.
CREATE TABLE audit (
    -- Microseconds since the epoch, so that the rows of a backup and of a store never collide.
    id       INTEGER PRIMARY KEY,
    -- NULL for a change to the whole installation.
    tenant   TEXT,
    key_id   TEXT NOT NULL,
    key_name TEXT NOT NULL,
    method   TEXT NOT NULL,
    path     TEXT NOT NULL,
    status   INTEGER,
    -- JSON.
    subjects TEXT NOT NULL DEFAULT '[]'
) STRICT;

-- For the purpose 'ssh', `certificate` is the SSH gateway's public key.
CREATE TABLE authorities (
    purpose     TEXT PRIMARY KEY,
    certificate TEXT NOT NULL,
    sealed_key  BLOB NOT NULL
) STRICT;

CREATE TABLE signing_keys (
    id         TEXT PRIMARY KEY,
    sealed_key BLOB NOT NULL,
    -- 'next' until the edge knows the key, then 'current', then 'former'.
    stage      TEXT NOT NULL,
    ordinal    INTEGER NOT NULL
) STRICT;

CREATE TABLE policies (
    tenant TEXT NOT NULL REFERENCES tenants,
    name   TEXT NOT NULL,
    PRIMARY KEY (tenant, name)
) STRICT;

-- The highest revision is the current one.
CREATE TABLE policy_revisions (
    tenant     TEXT NOT NULL,
    name       TEXT NOT NULL,
    revision   INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    file       TEXT NOT NULL,
    text       TEXT NOT NULL,
    PRIMARY KEY (tenant, name, revision),
    FOREIGN KEY (tenant, name) REFERENCES policies ON DELETE CASCADE
) STRICT;

-- At most one row.
CREATE TABLE ceiling (
    tenant TEXT NOT NULL,
    name   TEXT NOT NULL,
    FOREIGN KEY (tenant, name) REFERENCES policies
) STRICT;

CREATE TABLE secrets (
    tenant       TEXT NOT NULL REFERENCES tenants,
    name         TEXT NOT NULL,
    sealed_value BLOB NOT NULL,
    updated_at   INTEGER NOT NULL,
    -- Random. Changes when the secret is set through the API or from its source, but not when a plugin rotates it.
    generation   INTEGER NOT NULL,
    -- JSON.
    pins         TEXT NOT NULL,
    source       TEXT,
    PRIMARY KEY (tenant, name)
) STRICT;

-- A name's highest id is its current version. Older versions stay while a policy or preview pins their digest.
CREATE TABLE plugins (
    id       INTEGER PRIMARY KEY,
    tenant   TEXT NOT NULL REFERENCES tenants,
    name     TEXT NOT NULL,
    digest   TEXT NOT NULL,
    added_at INTEGER NOT NULL,
    wasm     BLOB NOT NULL,
    UNIQUE (tenant, name, digest)
) STRICT;

CREATE TABLE sandboxes (
    id               TEXT PRIMARY KEY,
    tenant           TEXT NOT NULL REFERENCES tenants,
    name             TEXT NOT NULL,
    label            TEXT NOT NULL UNIQUE,
    policy           TEXT,
    placeholder_seed TEXT NOT NULL,
    token_generation INTEGER NOT NULL DEFAULT 0,
    revoked_at       INTEGER,
    quarantined      INTEGER NOT NULL DEFAULT 0,
    -- In milliseconds, because the sandbox's lifetime counts from this time.
    created_at       INTEGER NOT NULL,
    -- The snapshot that the sandbox was created from. The snapshot may have been deleted.
    origin           TEXT,
    -- The digest of the request that created the sandbox, by which a repeated request is recognised.
    made_by          TEXT NOT NULL,
    -- Whether the creation has succeeded.
    is_made          INTEGER NOT NULL DEFAULT 0,
    state            TEXT NOT NULL DEFAULT 'stopped',
    -- The last state that was not transitional.
    settled_state    TEXT NOT NULL DEFAULT 'stopped',
    -- Whether the sandbox is cold: no role has it in memory.
    is_shelved       INTEGER NOT NULL DEFAULT 0,
    -- When a timer of a cold sandbox next expires.
    due_at           INTEGER,
    -- The rest is JSON.
    spec             TEXT NOT NULL,
    sleep            TEXT NOT NULL DEFAULT '',
    labels           TEXT NOT NULL,
    ports            TEXT NOT NULL,
    bindings         TEXT NOT NULL DEFAULT '{}',
    status           TEXT NOT NULL,
    UNIQUE (tenant, name),
    FOREIGN KEY (tenant, policy) REFERENCES policies
) STRICT;

CREATE INDEX sandboxes_by_state ON sandboxes (tenant, settled_state);
CREATE INDEX unmade_sandboxes ON sandboxes (id) WHERE is_made = 0;
CREATE INDEX sandboxes_by_policy ON sandboxes (tenant, policy, is_shelved);
CREATE INDEX sandboxes_in_use ON sandboxes (id) WHERE is_shelved = 0;
CREATE INDEX due_sandboxes ON sandboxes (due_at) WHERE due_at IS NOT NULL;

-- A search index of `sandboxes.labels`.
CREATE TABLE labels (
    tenant TEXT NOT NULL,
    name   TEXT NOT NULL,
    key    TEXT NOT NULL,
    value  TEXT NOT NULL,
    PRIMARY KEY (tenant, name, key),
    FOREIGN KEY (tenant, name) REFERENCES sandboxes (tenant, name) ON DELETE CASCADE
) STRICT;

CREATE INDEX labels_by_value ON labels (tenant, key, value, name);

CREATE TABLE snapshots (
    id         TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL REFERENCES tenants,
    -- NULL while the snapshot is being taken, and always for the temporary snapshot of a fork.
    name       TEXT,
    sandbox    TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    -- JSON: the settings that a sandbox inherits from the snapshot.
    legacy     TEXT NOT NULL,
    UNIQUE (tenant, name)
) STRICT;

CREATE TABLE ssh_keys (
    sandbox     TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    fingerprint TEXT NOT NULL,
    key         TEXT NOT NULL,
    ordinal     INTEGER NOT NULL,
    PRIMARY KEY (sandbox, fingerprint)
) STRICT;

-- Only the latest events are kept.
CREATE TABLE events (
    id      INTEGER PRIMARY KEY,
    tenant  TEXT NOT NULL REFERENCES tenants,
    sandbox TEXT NOT NULL,
    -- JSON.
    change  TEXT NOT NULL
) STRICT;

-- Deleted sandboxes and snapshots whose files the host has not yet confirmed deleting.
CREATE TABLE departing_sandboxes (
    id TEXT PRIMARY KEY
) STRICT;

-- The claims of each issued token. The token itself is never stored.
CREATE TABLE tokens (
    id          TEXT PRIMARY KEY,
    sandbox     TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    signing_key TEXT NOT NULL REFERENCES signing_keys,
    ports       TEXT NOT NULL,
    expires_at  INTEGER NOT NULL,
    ordinal     INTEGER NOT NULL,
    revoked     INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE INDEX tokens_by_sandbox ON tokens (sandbox, revoked);
CREATE INDEX tokens_by_expiry ON tokens (expires_at);

-- Makes each custom domain in `sandboxes.ports` unique.
CREATE TABLE domains (
    name    TEXT PRIMARY KEY,
    sandbox TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE
) STRICT;

CREATE INDEX domains_by_sandbox ON domains (sandbox);

-- The plugins and secrets that the edge needs for previews. An index of `sandboxes.ports`.
CREATE TABLE preview_needs (
    sandbox TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    tenant  TEXT NOT NULL,
    -- 'plugin' or 'secret'.
    kind    TEXT NOT NULL,
    name    TEXT NOT NULL,
    -- The pinned version of a plugin, or ''.
    digest  TEXT NOT NULL,
    PRIMARY KEY (tenant, kind, name, digest, sandbox)
) STRICT;

CREATE INDEX preview_needs_by_sandbox ON preview_needs (sandbox);

CREATE TABLE acme_accounts (
    directory          TEXT PRIMARY KEY,
    sealed_credentials BLOB NOT NULL
) STRICT;

CREATE TABLE certificates (
    name       TEXT PRIMARY KEY,
    directory  TEXT NOT NULL,
    chain      TEXT NOT NULL,
    sealed_key BLOB NOT NULL
) STRICT;
