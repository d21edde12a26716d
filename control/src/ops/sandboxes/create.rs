//! Creates sandboxes: from settings, from a snapshot, or as forks of a running sandbox.
//!
//! A creation is atomic: either every requested sandbox starts, or all are deleted. It is also idempotent: a repeated
//! request returns the sandboxes of the first request. A fork that is deleted meanwhile, for example by its lifetime,
//! is left out of the result, and the other forks stay.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};
use std::thread::available_parallelism;

use aws_lc_rs::digest::{SHA256, digest};
use futures_util::{StreamExt, TryStreamExt, stream};
use porthole_api::model::{Applied, Forks, NewForks, NewSandbox, Sandbox};
use porthole_config::lifecycle::{Cause, Goal};
use porthole_config::quota::Allocation;
use porthole_config::{Name, ScopedName};
use porthole_wire::Role;
use porthole_wire::host::{Refusal, Request};
use porthole_wire::images::Purpose;
use serde::Serialize;

use super::{describe, settings, snapshots};
use crate::error::{Error, Result};
use crate::images::pull::Pull;
use crate::leader::Leader;
use crate::ops::{deletion, images, snapshot_archive};
use crate::random;
use crate::store::{ApiKeyRow, SandboxRow, Tx};

const MAX_FORKS: usize = 100;
const MAX_STARTS_AT_ONCE: usize = 8;

/// Half the cores, because each start keeps a core busy and other sandboxes are running too.
static STARTS_AT_ONCE: LazyLock<usize> =
    LazyLock::new(|| available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(1, MAX_STARTS_AT_ONCE));

pub(crate) struct Creation<T> {
    pub(crate) applied: Applied<T>,
    /// Whether an earlier, identical request had already created the sandboxes.
    pub(crate) is_repeat: bool,
}

/// Completes a new sandbox's row, in the transaction that then inserts it.
pub(crate) trait Prepare: Fn(&Tx<'_>, &mut SandboxRow) -> Result<()> + Send + 'static {}

impl<F: Fn(&Tx<'_>, &mut SandboxRow) -> Result<()> + Send + 'static> Prepare for F {}

pub(crate) fn unchanged(_: &Tx<'_>, _: &mut SandboxRow) -> Result<()> {
    Ok(())
}

pub(crate) async fn create(
    leader: &Leader,
    key: &ApiKeyRow,
    tenant: Name,
    mut new: NewSandbox,
    prepare: impl Prepare,
) -> Result<Creation<Sandbox>> {
    settings::authorise_new(key, &new, &leader.settings().api)?;
    // The credentials stay out of the digest, which is stored.
    let puller = images::puller(leader, key, new.credentials.take());
    let (names, request_digest) =
        (vec![ScopedName { tenant: tenant.clone(), name: new.name.clone() }], digest_of(&new));
    let _claim = leader.name_claims.claim(names.clone()).await;
    let (applied, is_repeat) = match find_repeat(leader, names, request_digest.clone()).await? {
        Some(existing) => (Applied::everywhere(existing), true),
        None => {
            let mut pull = match new
                .image
                .as_deref()
                .filter(|image| !settings::is_folder(image) && new.snapshot.is_none())
            {
                Some(image) => {
                    Some(images::for_sandbox(puller, tenant.clone(), image, new.host.clone()).await?)
                }
                None => None,
            };
            if let Some(name) = new.snapshot.clone().filter(|_| leader.hosts.watchers.is_cluster) {
                prepare_snapshot(leader, ScopedName { tenant: tenant.clone(), name }, &new).await?;
            }
            let (placement, image) =
                (Arc::clone(&leader.hosts.placement), pull.as_ref().map(|pull| pull.image.clone()));
            let rows = move |tx: &Tx<'_>| {
                let mut row = settings::new_row(tx, &placement, tenant, new, image, request_digest)?;
                prepare(tx, &mut row).map(|()| vec![row])
            };
            (insert_and_start(leader, Box::new(rows), pull.as_mut()).await?, false)
        }
    };
    Ok(Creation { applied: applied.map(|mut sandboxes| sandboxes.remove(0)), is_repeat })
}

pub(crate) async fn fork(
    leader: &Leader,
    name: ScopedName,
    new: NewForks,
    prepare: impl Prepare,
) -> Result<Creation<Forks>> {
    if !(1..=MAX_FORKS).contains(&new.names.len())
        || HashSet::<&_>::from_iter(&new.names).len() < new.names.len()
    {
        return Err(Error::Invalid(format!("name 1 to {MAX_FORKS} children, each once")));
    }
    let parent = leader.created_sandbox(name).await?;
    let names = Vec::from_iter(new.names.iter().map(|name| parent.name.sibling(name)));
    let request_digest = digest_of(&(&parent.id, &new));
    let _claim = leader.name_claims.claim(names.clone()).await;
    let repeat = find_repeat(leader, names.clone(), request_digest.clone()).await?;
    let (applied, is_repeat) = if let Some(children) = repeat {
        (Applied::everywhere(children), true)
    } else {
        let shares_budgets_of = Some(parent.budget_owner().clone());
        // Inserting the children checks again, but by then the parent has been paused and copied.
        let (tenant, wanted) =
            (parent.name.tenant.clone(), Allocation::of(&parent.settings.spec) * names.len() as u64);
        leader.queue.read(move |tx| tx.require_room_for_sandboxes(&tenant, wanted)).await?;
        let snapshot = snapshots::take(&leader.hosts, parent).await?;
        let temporary = snapshot.id.clone();
        let rows = move |tx: &Tx<'_>| {
            let blanks = names.into_iter().map(|name| SandboxRow {
                shares_budgets_of: shares_budgets_of.clone(),
                ..SandboxRow::new(name, request_digest.clone())
            });
            let build = |blank| {
                let mut row = settings::fork_row(tx, &new, &snapshot, blank)?;
                prepare(tx, &mut row).map(|()| row)
            };
            blanks.map(build).collect()
        };
        let applied = insert_and_start(leader, Box::new(rows), None).await;
        deletion::delete_snapshot(&leader.hosts, temporary).await?;
        (applied?, false)
    };
    Ok(Creation { applied: applied.map(|sandboxes| Forks { sandboxes }), is_repeat })
}

/// Waits for the archive to have the snapshot, if the request may exclude the snapshot's own host.
async fn prepare_snapshot(leader: &Leader, name: ScopedName, new: &NewSandbox) -> Result<()> {
    let row = leader.queue.read(move |tx| tx.snapshot(&name)).await?;
    let is_elsewhere = match &new.host {
        Some(_) => new.host != row.host,
        None => {
            !new.host_labels.is_empty() && row.host.iter().all(|own| leader.hosts.placement.has_archive(own))
        }
    };
    if is_elsewhere { snapshot_archive::upload_snapshot(&leader.hosts, &row).await } else { Ok(()) }
}

/// The sandboxes that an identical request has created, if any are left. Fails if another sandbox has one of the names.
async fn find_repeat(
    leader: &Leader,
    names: Vec<ScopedName>,
    request_digest: String,
) -> Result<Option<Vec<Sandbox>>> {
    let check = move |tx: &Tx<'_>| {
        let found = names.iter().filter_map(|name| tx.find_sandbox(name).transpose());
        let found = found.collect::<Result<Vec<_>>>()?;
        match found.iter().find(|row| row.request_digest != request_digest) {
            Some(other) => Err(Error::taken("sandbox", &other.name.name)),
            None => Ok(Vec::from_iter(found.into_iter().map(|row| row.name))),
        }
    };
    match leader.queue.read(check).await? {
        names if names.is_empty() => Ok(None),
        names => describe::current_of(leader, names).await.map(Some),
    }
}

type BuildRows = Box<dyn FnOnce(&Tx<'_>) -> Result<Vec<SandboxRow>> + Send>;

/// `pull` is the OCI image that the sandbox's host must first get.
async fn insert_and_start(
    leader: &Leader,
    build_rows: BuildRows,
    pull: Option<&mut Pull<'_>>,
) -> Result<Applied<Vec<Sandbox>>> {
    let Leader { queue, hosts, collector, .. } = leader;
    // In a cluster, edges load routes on demand.
    let is_cluster = hosts.watchers.is_cluster;
    let inserted = queue.apply(move |tx, changes| {
        let insert = |row: SandboxRow| {
            tx.insert_sandbox(&row)?;
            changes.update_preview_dependencies(tx, None, Some(&row))?;
            if !is_cluster {
                changes.update_route(tx, &row)?;
            }
            changes.update_sandbox(tx, &row)?;
            Ok(row)
        };
        build_rows(tx)?.into_iter().map(insert).collect::<Result<Vec<_>>>()
    });
    let Applied { result: rows, unconfirmed } = inserted.await?;
    let ids = Vec::from_iter(rows.iter().map(|row| row.id.clone()));
    let start = |row: SandboxRow| async move {
        let Err(error) = hosts.call(&row, Request::SetState(Goal::Running)).await else {
            return Ok(());
        };
        queue.transact(move |tx| tx.sandbox_with_id(&row.id)).await?.map_or(Ok(()), |_| Err(error))
    };
    let finish = async {
        if unconfirmed.iter().any(|instance| instance.role == Role::Host) {
            return Err(Refusal::HostUnavailable.into());
        }
        if let (Some(pull), [SandboxRow { host: Some(host), settings, .. }]) = (pull, &rows[..]) {
            pull.finish_on(host, if settings.spec.driver.runs_vm() { Purpose::Vm } else { Purpose::Process })
                .await?;
        }
        // Several rows are forks, which start where their snapshot is.
        if let [row] = &rows[..] {
            snapshot_archive::provide_snapshot(hosts, row).await?;
        }
        stream::iter(rows.clone()).map(Ok).try_for_each_concurrent(*STARTS_AT_ONCE, start).await?;
        hosts.watchers.await_statuses(rows.iter().filter_map(|row| row.host.clone())).await;
        queue.transact(move |tx| mark_created(tx, &rows)).await
    };
    match finish.await {
        Ok(rows) => {
            let result = describe::describe(leader, rows, describe::Detail::Creation).await?;
            Ok(Applied { result, unconfirmed })
        }
        Err(error) => {
            let remove = |id| {
                let find = move |tx: &Tx<'_>| tx.sandbox_with_id(&id);
                deletion::delete_sandbox(hosts, &collector.log, Cause::ApiCall, find)
            };
            let removals = futures_util::future::join_all(ids.into_iter().map(remove)).await;
            removals.into_iter().try_for_each(|removed| removed.map(drop)).and(Err(error))
        }
    }
}

/// Returns the rows of the sandboxes that have not been deleted meanwhile. Fails if all have been.
fn mark_created(tx: &Tx<'_>, rows: &[SandboxRow]) -> Result<Vec<SandboxRow>> {
    let marked = rows.iter().map(|row| tx.mark_created(row));
    let (deleted, left): (Vec<_>, Vec<_>) =
        marked.partition(|marked| matches!(marked, Err(Error::NotFound(_))));
    if left.is_empty() { deleted } else { left }.into_iter().collect()
}

fn digest_of(request: &impl Serialize) -> String {
    random::base32(digest(&SHA256, &serde_json::to_vec(request).unwrap_or_default()).as_ref())
}
