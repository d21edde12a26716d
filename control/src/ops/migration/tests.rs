use std::assert_matches;
use std::sync::Arc;

use jiff::Timestamp;
use porthole_config::SandboxId;
use porthole_config::lifecycle::State;
use porthole_config::sandbox::Driver;
use porthole_wire::Role;
use porthole_wire::host::Refusal;
use porthole_wire::migration::{MigrationId, MigrationSide};
use porthole_wire::watch::HostChange;
use tempfile::TempDir;

use super::protocol::{self, Destination, Prepared};
use crate::error::{Error, Result};
use crate::random;
use crate::store::{SandboxRow, Tx};
use crate::testing::{MockRole, machines, name, queue, scoped};
use crate::watch::ChangeSet;
use crate::write_queue::WriteQueue;

/// A VM on host `a`, in a cluster where `a` and `b` are up and `c` is down.
struct Cluster {
    queue: Arc<WriteQueue>,
    id: SandboxId,
    source: MockRole<HostChange>,
    destination: MockRole<HostChange>,
    _other_roles: Vec<MockRole<serde_json::Value>>,
    _folder: TempDir,
}

impl Cluster {
    async fn new() -> Self {
        let (queue, folder) = queue(false);
        let stream = |machine, role| queue.watchers().of(&name(machine), role).unwrap();
        let mut other_roles = Vec::new();
        for machine in ["a", "b"] {
            for role in [Role::Gateway, Role::Tunnel] {
                other_roles.push(MockRole::ready(&stream(machine, role), 1).await);
            }
        }
        let source = MockRole::ready(&stream("a", Role::Host), 1).await;
        let destination = MockRole::ready(&stream("b", Role::Host), 1).await;
        let mut row = SandboxRow::new(scoped("vm"), String::new());
        (row.host, row.settings.spec.driver) = (Some(name("a")), Driver::Qemu);
        let id = row.id.clone();
        queue.transact(move |tx| tx.insert_sandbox(&row)).await.unwrap();
        Self { queue, id, source, destination, _other_roles: other_roles, _folder: folder }
    }

    async fn commit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Tx<'_>, &mut ChangeSet, SandboxRow) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.queue.commit(|tx, changes| work(tx, changes, tx.sandbox(&scoped("vm"))?)).await
    }

    async fn row(&self) -> SandboxRow {
        self.commit(|_, _, row| Ok(row)).await.unwrap()
    }

    async fn begin(&self, to: Destination) -> Result<MigrationId> {
        let placement = Arc::clone(&self.queue.publisher.placement);
        Ok(self.commit(move |tx, changes, row| protocol::begin(&placement, tx, changes, row, to)).await?.0)
    }

    async fn report_prepared(&self, host: &str, migration_id: &MigrationId, readiness: Result<(), Refusal>) {
        let (source, id, migration_id) = (name(host), self.id.clone(), migration_id.clone());
        let prepared = Prepared { source, id, migration_id, last_use: Timestamp::now(), is_encrypted: true };
        self.commit(|tx, changes, _| protocol::decide(tx, changes, prepared, readiness)).await.unwrap();
    }

    async fn report_failed(&self, host: &str, migration_id: &MigrationId) {
        let (host, migration_id) = (name(host), migration_id.clone());
        let failed = self.commit(move |tx, changes, row| {
            protocol::fail(tx, changes, &host, &row.id, &migration_id, Refusal::Timeout)
        });
        failed.await.unwrap();
    }

    /// The sandbox's host, whether the sandbox is migrating, and the hosts that must delete its files.
    async fn location(&self) -> (String, bool, String) {
        let located = self.commit(|tx, _, row| {
            let cleaning_up =
                String::from_iter(tx.hosts_cleaning_up(&row.id)?.iter().map(|host| host.as_str()));
            Ok((
                row.host.map(|host| host.to_string()).unwrap_or_default(),
                row.migration.is_some(),
                cleaning_up,
            ))
        });
        located.await.unwrap()
    }
}

fn to(host: &str) -> Destination {
    Destination::Host(Some(name(host)))
}

fn at(host: &str, is_migrating: bool, cleaning_up: &str) -> (String, bool, String) {
    (host.into(), is_migrating, cleaning_up.into())
}

/// The host's side in the migration, according to the next definition of the sandbox that the host is sent.
async fn next_side(host: &mut MockRole<HostChange>) -> Option<MigrationSide> {
    let [HostChange::Sandbox(definition)] = &host.next().await.unwrap().changes[..] else { panic!() };
    definition.migration.clone().map(|migration| migration.side)
}

async fn is_ordered_to_delete(host: &mut MockRole<HostChange>) -> bool {
    matches!(host.next().await.unwrap().changes[..], [HostChange::SandboxDeleted(_)])
}

#[tokio::test]
async fn the_destination_gets_the_sandbox_only_after_the_source_has_prepared() {
    let mut cluster = Cluster::new().await;
    let migration_id = cluster.begin(Destination::Host(None)).await.unwrap();
    assert_eq!(next_side(&mut cluster.source).await, Some(MigrationSide::ToHost(name("b"))));
    assert_eq!(next_side(&mut cluster.destination).await, Some(MigrationSide::Destination));
    assert_eq!(cluster.location().await, at("a", true, ""));

    cluster.report_prepared("a", &migration_id, Ok(())).await;
    assert_eq!(cluster.location().await, at("b", false, "a"));
    assert_eq!(next_side(&mut cluster.destination).await, None);
    assert!(is_ordered_to_delete(&mut cluster.source).await);

    // A host repeats its reports after a reconnect.
    cluster.report_prepared("a", &migration_id, Ok(())).await;
    cluster.report_failed("b", &migration_id).await;
    assert_eq!(cluster.location().await, at("b", false, "a"));
}

#[tokio::test]
async fn reports_from_the_wrong_host_or_about_another_migration_are_ignored() {
    let cluster = Cluster::new().await;
    let migration_id = cluster.begin(to("b")).await.unwrap();
    cluster.report_prepared("b", &migration_id, Ok(())).await;
    cluster.report_prepared("a", &random::id(), Ok(())).await;
    cluster.report_failed("c", &migration_id).await;
    cluster.report_failed("a", &random::id()).await;
    assert_eq!(cluster.location().await, at("a", true, ""));
}

#[tokio::test]
async fn an_abort_leaves_the_sandbox_on_its_source_even_if_the_source_prepares_later() {
    let mut cluster = Cluster::new().await;
    let mut aborts = cluster.queue.publisher.aborted_migrations.subscribe();
    let migration_id = cluster.begin(to("b")).await.unwrap();
    cluster.report_failed("b", &migration_id).await;
    assert_matches!(aborts.try_recv().unwrap(), (id, Refusal::Timeout) if id == migration_id);
    assert!(next_side(&mut cluster.source).await.is_some() && next_side(&mut cluster.source).await.is_none());
    assert!(next_side(&mut cluster.destination).await.is_some());
    assert!(is_ordered_to_delete(&mut cluster.destination).await);

    cluster.report_prepared("a", &migration_id, Ok(())).await;
    assert_eq!(cluster.location().await, at("a", false, "b"));
    assert!(cluster.begin(to("b")).await.is_err(), "`b` has not finished its cleanup");
}

#[tokio::test]
async fn a_prepared_migration_is_aborted_by_an_unready_destination_or_by_quarantine() {
    for (readiness, is_quarantined) in [(Err(Refusal::Timeout), false), (Ok(()), true)] {
        let cluster = Cluster::new().await;
        let migration_id = cluster.begin(to("b")).await.unwrap();
        let updated =
            cluster.commit(move |tx, _, row| tx.update_sandbox(&SandboxRow { is_quarantined, ..row }));
        updated.await.unwrap();
        cluster.report_prepared("a", &migration_id, readiness).await;
        assert_eq!(cluster.location().await, at("a", false, "b"));
    }
}

#[tokio::test]
async fn a_migration_needs_another_host_that_is_up_and_no_migration_in_progress() {
    let cluster = Cluster::new().await;
    for host in ["a", "c"] {
        assert!(matches!(cluster.begin(to(host)).await, Err(Error::Conflict(_))), "{host}");
    }
    cluster.begin(to("b")).await.unwrap();
    assert!(
        cluster.begin(Destination::Archive).await.unwrap_err().to_string().contains("being moved already")
    );
}

#[tokio::test]
async fn a_migration_is_aborted_when_its_destination_is_gone_but_not_before() {
    let cluster = Cluster::new().await;
    cluster.begin(to("b")).await.unwrap();
    for (machine_count, expected) in [(2, at("a", true, "")), (1, at("a", false, "b"))] {
        cluster.queue.publisher.set_machines(machines()[..machine_count].into());
        let watchers = Arc::clone(cluster.queue.watchers());
        cluster.commit(move |tx, changes, _| protocol::abort_stalled(&watchers, tx, changes)).await.unwrap();
        assert_eq!(cluster.location().await, expected);
    }
}

#[tokio::test]
async fn an_archived_sandbox_is_cold_and_has_an_archive_record_and_no_host() {
    let mut cluster = Cluster::new().await;
    let migration_id = cluster.begin(Destination::Archive).await.unwrap();
    assert_eq!(next_side(&mut cluster.source).await, Some(MigrationSide::ToArchive));
    cluster.report_prepared("a", &migration_id, Ok(())).await;

    assert_eq!(cluster.location().await, at("", false, "a"));
    let row = cluster.row().await;
    assert!(row.is_cold && row.status.state == State::Archived);
    assert_eq!(row.archive_record.unwrap().migration_id, migration_id);
    assert!(is_ordered_to_delete(&mut cluster.source).await);
}
