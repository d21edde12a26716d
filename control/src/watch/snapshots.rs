//! The first update of each role's watch stream: a snapshot, or the little that a role needs in order to resume.

use aws_lc_rs::digest::{Context, SHA256};
use porthole_config::{Name, SandboxId};
use porthole_plugin_host::SHIPPED;
use porthole_wire::Role;
use porthole_wire::watch::{EdgeChange, GatewayChange, Hello, HostChange, Position, Update};

use super::change_set::MachineChanges;
use super::encoding::{EncodedChange, encode};
use super::grants::Grants;
use super::messages;
use super::watchers::Watcher;
use crate::error::Result;
use crate::store::{Purpose, SandboxRow, Tx};

/// Bounds the size of one snapshot. An edge forgets the routes beyond this, and loads them again.
const MAX_KNOWN_ROUTES: usize = 100_000;

pub(crate) struct StreamStart {
    pub(crate) update: Update<EncodedChange>,
    /// Only for a gateway.
    pub(crate) grants: Option<Grants>,
}

impl StreamStart {
    /// For any role but control. `hello` is `None` outside a cluster.
    pub(crate) fn read(
        tx: &Tx<'_>,
        Watcher { machine, role }: &Watcher,
        hello: Option<&Hello>,
    ) -> Result<Self> {
        let position = hello.map(|_| tx.position(*role, machine)).transpose()?.flatten();
        let is_resumed = position.is_some() && hello.is_some_and(|hello| hello.position == position);
        let mut grants = None;
        let changes = match role {
            // A new leader reissues the root if its settings differ.
            Role::Edge if is_resumed => {
                encode(&[EdgeChange::Authority(tx.authority(Purpose::Previews)?.into())])
            }
            Role::Edge => encode(&edge_snapshot(tx, hello.map(|hello| &hello.known[..]))?),
            Role::Gateway if is_resumed => {
                let needs = |row: SandboxRow| Ok((row.id.clone(), messages::grants_of(tx, &row)?));
                let needs = tx.loaded_sandboxes_on(machine)?.into_iter().map(needs).collect::<Result<_>>()?;
                grants.insert(Grants::default()).update(needs);
                Vec::new()
            }
            Role::Gateway => encode(&gateway_snapshot(tx, machine, grants.insert(Grants::default()))?),
            // The former leader may not have stored that a cleanup is done.
            Role::Host if is_resumed => encode(&cleanups(tx, machine)?),
            Role::Host => encode(&host_snapshot(tx, machine)?),
            Role::Tunnel | Role::Control => Vec::new(),
        };
        Ok(Self {
            update: Update { is_snapshot: !is_resumed, is_resumed, position, ..Update::of(changes) },
            grants,
        })
    }
}

/// Changes with whatever makes another build publish something else from the same store.
pub(crate) fn this_build() -> Position {
    let mut hash = Context::new(&SHA256);
    hash.update(env!("CARGO_PKG_VERSION").as_bytes());
    SHIPPED.iter().for_each(|(_, wasm)| hash.update(wasm));
    Position(hash.finish().as_ref().iter().fold(0, |bits, byte| bits << 8 | i64::from(*byte)))
}

/// In a cluster an edge loads routes on demand, and `known` lists the routes that it has. Otherwise the edge gets
/// every sandbox that is not cold.
fn edge_snapshot(tx: &Tx<'_>, known: Option<&[SandboxId]>) -> Result<Vec<EdgeChange>> {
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

fn gateway_snapshot(tx: &Tx<'_>, host: &Name, grants: &mut Grants) -> Result<Vec<GatewayChange>> {
    let root = GatewayChange::Authority(tx.authority(Purpose::Interception)?.into());
    let mut snapshot = vec![root, GatewayChange::Ceiling(tx.ceiling()?)];
    snapshot.extend(tx.pending_cleanups(host)?.into_iter().map(|(id, _)| GatewayChange::SandboxDeleted(id)));
    let taken = tx.snapshots_on(host)?.into_iter();
    snapshot.extend(taken.map(|row| GatewayChange::Snapshot { id: row.id, of: row.sandbox }));
    let mut machine = MachineChanges::default();
    tx.loaded_sandboxes_on(host)?.iter().try_for_each(|row| machine.add_sandbox(tx, row))?;
    snapshot.extend(machine.provisions.into_values().flatten().chain(machine.gateway));
    grants.update(machine.needs);
    Ok(snapshot)
}

fn cleanups(tx: &Tx<'_>, host: &Name) -> Result<Vec<HostChange>> {
    Ok(tx.pending_cleanups(host)?.into_iter().map(messages::cleanup).collect())
}

fn host_snapshot(tx: &Tx<'_>, host: &Name) -> Result<Vec<HostChange>> {
    let mut snapshot = vec![messages::interception_root(tx)?];
    snapshot.push(HostChange::HookSecret(tx.authority(Purpose::Hooks)?.key));
    snapshot.extend(cleanups(tx, host)?);
    let arriving = tx.sandboxes_in_migration()?.into_iter().filter(|row| row.destination() == Some(host));
    let rows = tx.loaded_sandboxes_on(host)?.into_iter().chain(arriving);
    snapshot.into_iter().map(Ok).chain(rows.map(|row| messages::definition(tx, &row, host))).collect()
}
