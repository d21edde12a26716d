//! The source's side of a migration to another host.

use porthole_cluster::{Connection, HostClients};
use porthole_config::Name;
use porthole_wire::host::{Refusal, Request};
use porthole_wire::migration::MigrationId;
use porthole_wire::watch::Definition;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use super::{archiving, protocol, transfer};
use crate::drivers::Driver;
use crate::drivers::qemu::live_migration;
use crate::drivers::transfer_archive::{ArchiveWriter, Item};
use crate::error::{Context, Result};
use crate::sandbox::{Sandbox, actions};

/// Connects to the destination host. Also returns the client, since dropping that ends the session.
pub(super) async fn connect(
    sandbox: &Sandbox,
    host: Name,
    migration_id: &MigrationId,
) -> Result<(Connection, HostClients)> {
    let membership = sandbox.host.membership.clone().context("this host is in no cluster")?;
    let hosts = HostClients::new(Some(membership), |_, _| {});
    let dialled =
        hosts.link(&host).dial(&sandbox.guest.id, Request::ReceiveMigration(migration_id.clone())).await;
    Ok((dialled.map_err(|refusal| Refusal::Failed(format!("cannot reach {host}: {refusal}")))?, hosts))
}

/// Sends the sandbox, waits for the destination's acknowledgement, and prepares.
pub(super) async fn send(
    sandbox: &Sandbox,
    host: &Name,
    connect: impl Future<Output = Result<(impl AsyncRead + AsyncWrite + Unpin + Send, impl Sized)>>,
    migration_id: &MigrationId,
    definition: &Definition,
) -> Result<()> {
    archiving::fetch_if_archived(sandbox).await?;
    let (mut destination, _client) = connect.await?;
    let (guest, writer) = (&sandbox.guest, &mut ArchiveWriter(&mut destination));
    let is_in_memory = protocol::is_in_memory(sandbox.record.lock().await.status.state);
    let drain_requests = async {
        guest.serves_during_copy.send_replace(false);
        sandbox.host.notifier.quiesce_for_migration(&guest.id).await;
    };
    match Driver::of(definition) {
        Some(Driver::Qemu) if is_in_memory => {
            transfer::write_header(sandbox, writer).await?;
            live_migration::send(guest, writer, drain_requests).await?;
        }
        driver => {
            drain_requests.await;
            if let Some(driver) = driver.filter(|driver| is_in_memory && !driver.has_saved_memory(guest)) {
                actions::hibernate(sandbox, driver).await?;
            }
            transfer::write_header_and_files(sandbox, writer).await?;
        }
    }
    writer.add(Item::End, &[]).await?;
    destination.read_u8().await.with_context(|| format!("{host} has not taken the sandbox"))?;
    if sandbox.is_external {
        // The host cannot stop the platform's guest, but removing the slot disconnects it.
        sandbox.tear_down().await?;
    }
    transfer::prepare(sandbox, migration_id).await
}
