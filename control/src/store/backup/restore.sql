-- Runs on a backup, with the current store attached as `live`. Settings go back to the backup's. The state of
-- sandboxes and keys does not, so a restore never undoes a revocation or a quarantine.

INSERT OR IGNORE INTO tenant_deletions SELECT * FROM live.tenant_deletions WHERE name NOT IN (SELECT name FROM main.tenants);
INSERT OR IGNORE INTO tenants SELECT * FROM live.tenants;
-- A tenant that is newer than the backup keeps its keys, and so must keep its quota.
INSERT OR IGNORE INTO quotas SELECT tenant, limits, '{"sandboxes":0,"memory":0,"disk":0}' FROM live.quotas
WHERE tenant NOT IN (SELECT tenant FROM main.sandboxes);
INSERT OR REPLACE INTO api_keys SELECT * FROM live.api_keys;
INSERT OR REPLACE INTO domain_proofs SELECT * FROM live.domain_proofs;
INSERT OR REPLACE INTO audit SELECT * FROM live.audit;
INSERT OR IGNORE INTO images SELECT * FROM live.images;
INSERT OR IGNORE INTO events SELECT * FROM live.events;
INSERT OR REPLACE INTO token_shares SELECT * FROM live.token_shares;

-- Assume that every sandbox is stopped. Hosts report the sandboxes that are running.
UPDATE sandboxes SET is_made = 1, state = 'stopped', settled_state = 'stopped', unindexed_state = NULL, status = json_set(status, '$.state', 'stopped');

-- If this installation has deleted a sandbox, its revocations are lost. So revoke all access to the installation's
-- own sandboxes, and then copy back the current access of the sandboxes that still exist.
CREATE TEMP TABLE known AS SELECT id FROM live.sandboxes UNION SELECT id FROM main.sandboxes
WHERE EXISTS (SELECT certificate FROM main.authorities WHERE purpose = 'ssh' INTERSECT SELECT certificate FROM live.authorities);
UPDATE sandboxes SET token_generation = token_generation + 1000000, revoked_at = unixepoch(), ports = '{}', is_public = 0, grants = '[]' WHERE id IN known;
DELETE FROM tokens WHERE sandbox IN known;
DELETE FROM ssh_keys WHERE sandbox IN known;
DELETE FROM domains WHERE sandbox IN known OR name IN (SELECT name FROM live.domains);
DELETE FROM preview_needs WHERE sandbox IN known;

-- The current timers are kept too: an old timer could have expired, and would delete the sandbox.
UPDATE sandboxes
SET (token_generation, revoked_at, quarantined, ports, sleep, state, settled_state, status, is_shelved, due_at, grants, is_public, restriction) =
    (now.token_generation, now.revoked_at, now.quarantined, now.ports, now.sleep, now.state, coalesce(now.unindexed_state, now.settled_state), now.status, now.is_shelved, now.due_at, now.grants, now.is_public, now.restriction)
FROM live.sandboxes AS now WHERE now.id = main.sandboxes.id;
INSERT OR REPLACE INTO tokens SELECT * FROM live.tokens
WHERE sandbox IN (SELECT id FROM main.sandboxes) AND signing_key IN (SELECT id FROM main.signing_keys);
INSERT OR REPLACE INTO e2b_sandboxes SELECT * FROM live.e2b_sandboxes WHERE sandbox IN (SELECT id FROM main.sandboxes);
INSERT INTO ssh_keys SELECT * FROM live.ssh_keys WHERE sandbox IN (SELECT id FROM main.sandboxes);
INSERT INTO domains SELECT * FROM live.domains WHERE sandbox IN (SELECT id FROM main.sandboxes);
INSERT INTO preview_needs SELECT * FROM live.preview_needs WHERE sandbox IN (SELECT id FROM main.sandboxes);

-- Each sandbox keeps its current location.
UPDATE sandboxes SET (host, ticket, destination, stowage, belongings) = (now.host, now.ticket, now.destination, now.stowage, now.belongings)
FROM live.sandboxes AS now WHERE now.id = main.sandboxes.id;

DELETE FROM departures WHERE id IN (SELECT id FROM main.sandboxes);
INSERT OR IGNORE INTO departures SELECT * FROM (
    SELECT id, host, archived FROM live.departures
    UNION SELECT id, coalesce(host, 'first'), stowage ->> 'ticket' FROM live.sandboxes
    UNION SELECT id, host, NULL FROM live.snapshots
) WHERE id NOT IN (SELECT id FROM main.sandboxes UNION SELECT id FROM main.snapshots);

-- No role has the state that results.
DELETE FROM positions;
