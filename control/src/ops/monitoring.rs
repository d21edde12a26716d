//! Reports the installation's health and metrics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use porthole_api::model::{RoleInstance, RoleStatus, SystemStatus};
use porthole_config::Name;
use porthole_config::settings::Settings;
use porthole_runtime::metrics::{self, gauge};
use porthole_wire::Role;
use tokio::time::timeout;

use crate::error::Result;
use crate::leader::Leader;
use crate::local_addresses;
use crate::write_queue::{LaneKey, WriteQueue};

const STORE_TIMEOUT: Duration = Duration::from_secs(10);
const STATES: [&str; 6] = ["running", "paused", "hibernated", "archived", "stopped", "failed"];

/// A cluster counts as ready even while some of its machines are not.
pub(crate) async fn is_ready(queue: &Arc<WriteQueue>) -> bool {
    let streams = if queue.watchers().is_cluster { Vec::new() } else { queue.watchers().all() };
    let are_ready = !join_all(streams.iter().map(|stream| stream.becomes_ready())).await.contains(&false);
    let probe = async { queue.lanes.admit(LaneKey::Anonymous)?.run(queue.probe()).await };
    are_ready && matches!(timeout(STORE_TIMEOUT, probe).await, Ok(Ok(())))
}

pub(crate) async fn status(queue: &Arc<WriteQueue>, settings: &Settings) -> Result<SystemStatus> {
    queue.probe().await?;
    let watchers = queue.watchers();
    let host = watchers.is_cluster.then(|| watchers.own_machine.clone());
    let mut roles = Vec::from_iter(watchers.all().iter().map(|stream| stream.status()));
    roles.push(RoleStatus {
        role: Role::Control,
        host,
        pid: Some(std::process::id()),
        ready: true,
        accelerator: None,
    });
    roles.sort_by_key(|status| (status.host.clone(), status.role));
    let edge_address = local_addresses::reachable(settings.edge.https.0);
    Ok(SystemStatus {
        ready: roles.iter().all(|role| role.ready),
        roles,
        edge_address,
        preview_domain: settings.edge.domain_with_port(),
    })
}

pub(crate) async fn count_sandboxes(
    queue: &Arc<WriteQueue>,
    tenant: Option<Name>,
) -> Result<BTreeMap<String, u32>> {
    queue.read(move |tx| tx.count_by_state(tenant.as_ref())).await
}

/// The metrics of all roles, in Prometheus's text format.
pub(crate) async fn metrics_text(leader: &Leader) -> Result<String> {
    let Leader { queue, reserve, collector, installation, .. } = leader;
    let unexported = match installation.log_exporter {
        Some(_) => collector.log.read(|log| log.count_unexported()).await?,
        None => 0,
    };
    let watchers = queue.watchers();
    let counts = count_sandboxes(queue, None).await?;
    let sandboxes =
        STATES.map(|state| (vec![("state", state)], counts.get(state).map_or(0, |count| (*count).into())));
    let streams = watchers.all();
    let roles = streams.iter().map(|stream| (&stream.role_instance, stream.is_ready()));
    let leader = RoleInstance { role: Role::Control, host: Some(watchers.own_machine.clone()) };
    let roles = roles.chain(watchers.is_cluster.then_some((&leader, true))).map(|(instance, is_ready)| {
        let mut labels = vec![("role", instance.role.name())];
        labels.extend(instance.host.as_ref().map(|host| ("host", host.as_str())));
        (labels, is_ready.into())
    });
    Ok(metrics::exposition([
        gauge("porthole_sandboxes", "Sandboxes on record.", sandboxes),
        gauge("porthole_role_ready", "Whether a role is running and up to date.", roles),
        gauge(
            "porthole_log_unexported_entries",
            "Entries of the egress log that wait for export.",
            [(vec![], unexported)],
        ),
        gauge(
            "porthole_disk_free_bytes",
            "On the disk of the state folder.",
            [(vec![], reserve.free_bytes())],
        ),
    ]))
}
