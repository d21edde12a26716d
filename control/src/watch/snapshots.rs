//! The snapshot with which each role's watch stream begins.

use porthole_config::{Name, SandboxId};
use porthole_wire::watch::{EdgeChange, GatewayChange, HostChange};

use super::change_set::MachineChanges;
use super::grants::Grants;
use super::messages;
use crate::error::Result;
use crate::store::{Purpose, Tx};

/// Bounds how long one snapshot blocks the write queue. An edge forgets the routes beyond this, and loads them again.
const MAX_KNOWN_ROUTES: usize = 100_000;

/// In a cluster an edge loads routes on demand, and `known` lists the routes that it has. Otherwise the edge gets
/// every sandbox that is not cold.
pub(crate) fn edge_snapshot(tx: &Tx<'_>, known: Option<&[SandboxId]>) -> Result<Vec<EdgeChange>> {
    let certificates = tx.certificates()?;
    let rows = match known {
        Some(known) => tx.sandboxes_with_ids(&known[..known.len().min(MAX_KNOWN_ROUTES)])?,
        None => tx.loaded_sandboxes()?,
    };
    // Routes with custom domains are always sent: the TLS handshake chooses a certificate before a route could be
    // loaded.
    let routes = messages::routes(tx, &[rows, tx.sandboxes_with_domains()?].concat())?;
    let ssh_key = EdgeChange::SshHostKey(tx.authority(Purpose::Ssh)?.key);
    let root = EdgeChange::Authority(tx.authority(Purpose::Previews)?.into());
    let mut snapshot = vec![root, ssh_key, messages::token_keys(tx)?];
    snapshot.extend(certificates.into_iter().map(|(certificate, _)| EdgeChange::Certificate(certificate)));
    for dependency in tx.all_preview_dependencies()? {
        snapshot.push(messages::preview_dependency(tx, &dependency, true)?);
    }
    snapshot.extend(routes.into_iter().map(EdgeChange::Route));
    Ok(snapshot)
}

pub(crate) fn gateway_snapshot(tx: &Tx<'_>, host: &Name) -> Result<(Vec<GatewayChange>, Grants)> {
    let root = GatewayChange::Authority(tx.authority(Purpose::Interception)?.into());
    let mut snapshot = vec![root, GatewayChange::Ceiling(tx.ceiling()?)];
    snapshot.extend(tx.pending_cleanups(host)?.into_iter().map(|(id, _)| GatewayChange::SandboxDeleted(id)));
    let taken = tx.snapshots(None)?.into_iter().filter(|row| row.host == *host);
    snapshot.extend(taken.map(|row| GatewayChange::Snapshot { id: row.id, of: row.sandbox }));
    let (mut machine, mut grants) = (MachineChanges::default(), Grants::default());
    tx.loaded_sandboxes_on(host)?.iter().try_for_each(|row| machine.add_sandbox(tx, row))?;
    snapshot.extend(machine.provisions.into_values().flatten().chain(machine.gateway));
    grants.update(machine.needs);
    Ok((snapshot, grants))
}

pub(crate) fn host_snapshot(tx: &Tx<'_>, host: &Name) -> Result<Vec<HostChange>> {
    let mut snapshot = vec![messages::interception_root(tx)?];
    snapshot.push(HostChange::HookSecret(tx.authority(Purpose::Hooks)?.key));
    snapshot.extend(tx.pending_cleanups(host)?.into_iter().map(messages::cleanup));
    let arriving = tx.sandboxes_in_migration()?.into_iter().filter(|row| row.destination() == Some(host));
    let rows = tx.loaded_sandboxes_on(host)?.into_iter().chain(arriving);
    snapshot.into_iter().map(Ok).chain(rows.map(|row| messages::definition(tx, &row, host))).collect()
}
