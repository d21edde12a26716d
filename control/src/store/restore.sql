-- Run on a backup, with the store that it replaces attached as `live`. Settings go back; what has happened
-- to sandboxes and keys does not, so nothing that was revoked or cut off comes back.

INSERT OR IGNORE INTO tenants SELECT * FROM live.tenants;
INSERT OR REPLACE INTO api_keys SELECT * FROM live.api_keys;
INSERT OR REPLACE INTO audit SELECT * FROM live.audit;
INSERT OR IGNORE INTO events SELECT * FROM live.events;

-- The host says so if one of these is running after all.
UPDATE sandboxes SET is_made = 1, state = 'stopped', settled_state = 'stopped', status = json_set(status, '$.state', 'stopped');

-- Of one that this installation has deleted, it is not known what was revoked before that. So all is.
CREATE TEMP TABLE known AS SELECT id FROM live.sandboxes UNION SELECT id FROM main.sandboxes
WHERE EXISTS (SELECT certificate FROM main.authorities WHERE purpose = 'ssh' INTERSECT SELECT certificate FROM live.authorities);
UPDATE sandboxes SET token_generation = token_generation + 1000000, revoked_at = unixepoch(), ports = '{}' WHERE id IN known;
DELETE FROM tokens WHERE sandbox IN known;
DELETE FROM ssh_keys WHERE sandbox IN known;
DELETE FROM domains WHERE sandbox IN known OR name IN (SELECT name FROM live.domains);
DELETE FROM preview_needs WHERE sandbox IN known;

-- Timers stay too: an old one could be due, and delete the sandbox.
UPDATE sandboxes
SET (token_generation, revoked_at, quarantined, ports, sleep, state, settled_state, status, is_shelved, due_at) =
    (now.token_generation, now.revoked_at, now.quarantined, now.ports, now.sleep, now.state, now.settled_state, now.status, now.is_shelved, now.due_at)
FROM live.sandboxes AS now WHERE now.id = main.sandboxes.id;
INSERT OR REPLACE INTO tokens SELECT * FROM live.tokens
WHERE sandbox IN (SELECT id FROM main.sandboxes) AND signing_key IN (SELECT id FROM main.signing_keys);
INSERT INTO ssh_keys SELECT * FROM live.ssh_keys WHERE sandbox IN (SELECT id FROM main.sandboxes);
INSERT INTO domains SELECT * FROM live.domains WHERE sandbox IN (SELECT id FROM main.sandboxes);
INSERT INTO preview_needs SELECT * FROM live.preview_needs WHERE sandbox IN (SELECT id FROM main.sandboxes);

-- And so does where each sandbox is.
UPDATE sandboxes SET (host, ticket, destination, stowage, belongings) = (now.host, now.ticket, now.destination, now.stowage, now.belongings)
FROM live.sandboxes AS now WHERE now.id = main.sandboxes.id;

DELETE FROM departures WHERE id IN (SELECT id FROM main.sandboxes);
INSERT OR IGNORE INTO departures SELECT * FROM (
    SELECT id, host, archived FROM live.departures
    UNION SELECT id, coalesce(host, 'first'), stowage ->> 'ticket' FROM live.sandboxes
    UNION SELECT id, host, NULL FROM live.snapshots
) WHERE id NOT IN (SELECT id FROM main.sandboxes UNION SELECT id FROM main.snapshots);
