//! Routes that make sandboxes: from nothing, from a snapshot, or as forks of one that runs.
//!
//! Either all that a request asks for is made and started, or nothing is left of it. A request that is
//! repeated is answered with what it made the first time. A child that is deleted meanwhile, as by its lifetime, is
//! left out of the answer, and its siblings stay.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, LazyLock};
use std::thread::available_parallelism;

use aws_lc_rs::digest::{SHA256, digest};
use axum::extract::State;
use axum::response::Response;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use porthole_api::model::{Applied, Forks, NewForks, NewSandbox, Sandbox, SandboxChange};
use porthole_config::ScopedName;
use porthole_config::lifecycle::{Cause, Goal};
use porthole_config::sandbox::{Driver, Spec};
use porthole_wire::Role;
use porthole_wire::host::{Refusal, Request};
use serde::Serialize;

use super::changes::apply;
use super::extract::{Body, Caller, Subject, Tenant};
use super::presentation::{Occasion, current_of, present};
use super::rights::Right;
use super::sandboxes::made;
use super::{Shared, snapshots};
use crate::error::{Error, Result};
use crate::service::Service;
use crate::store::{SandboxRow, SnapshotRow, Tx};
use crate::{placement, random, removal};

const MAX_FORKS: usize = 100;
const MAX_STARTS_AT_ONCE: usize = 8;

/// Each keeps a core busy, and the parent and its neighbours are running too.
static STARTS_AT_ONCE: LazyLock<usize> =
    LazyLock::new(|| available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(1, MAX_STARTS_AT_ONCE));

/// Create a sandbox and start it. The same request again is answered with 200 and the same sandbox.
#[utoipa::path(post, path = "/v1/sandboxes", tag = "sandboxes", request_body = NewSandbox,
    responses((status = "2XX", body = Applied<Sandbox>), Error))]
pub(super) async fn create_sandbox(
    State(service): Shared,
    Caller { key, .. }: Caller,
    Tenant(tenant): Tenant,
    Body(new): Body<NewSandbox>,
) -> Result<Response> {
    for (is_asked, what) in [
        (!new.mounts.is_empty(), "a mount"),
        (new.hook.is_some(), "a hook"),
        (
            new.image.as_ref().is_some_and(|image| !service.settings.api.images.contains(image)),
            "an image that [api] images does not list",
        ),
    ] {
        if is_asked {
            Right::Operate.require(&key, what)?;
        }
    }
    let (name, made_by) = (ScopedName { tenant, name: new.name.clone() }, fingerprint(&new));
    let names = vec![name.clone()];
    let _claim = service.creations.claim(names.clone()).await;
    let (applied, status) = match made_before(&service, names, made_by.clone()).await? {
        Some(sandboxes) => (Applied::everywhere(sandboxes), StatusCode::OK),
        None => {
            let shared = Arc::clone(&service);
            let drafts =
                move |tx: &Tx<'_>| Ok(vec![draft(&shared, tx, new, SandboxRow::new(name, made_by))?]);
            (make(&service, drafts).await?, StatusCode::CREATED)
        }
    };
    Ok(applied.map(|mut sandboxes| sandboxes.remove(0)).answer(status))
}

/// Make children of a VM, with its memory and disk as they are now. The same request again is answered
/// with 200 and the same children.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/forks", tag = "sandboxes", params(("name" = String, Path)),
    request_body = NewForks, responses((status = "2XX", body = Applied<Forks>), Error))]
pub(super) async fn fork(
    State(service): Shared,
    Subject(name): Subject,
    Body(new): Body<NewForks>,
) -> Result<Response> {
    if !(1..=MAX_FORKS).contains(&new.names.len())
        || HashSet::<&_>::from_iter(&new.names).len() < new.names.len()
    {
        return Err(Error::Invalid(format!("name 1 to {MAX_FORKS} children, each once")));
    }
    let parent = made(&service, name).await?;
    let (names, made_by) = (
        Vec::from_iter(new.names.iter().map(|name| parent.name.sibling(name))),
        fingerprint(&(&parent.id, &new)),
    );
    let _claim = service.creations.claim(names.clone()).await;
    let (applied, status) =
        if let Some(children) = made_before(&service, names.clone(), made_by.clone()).await? {
            (Applied::everywhere(children), StatusCode::OK)
        } else {
            let snapshot = snapshots::take(&service, parent).await?;
            let spent = snapshot.clone();
            let children = make(&service, move |tx| {
                names
                    .into_iter()
                    .map(|name| draft_child(tx, &new, &snapshot, SandboxRow::new(name, made_by.clone())))
                    .collect()
            });
            let applied = children.await;
            removal::remove_snapshot(&service, spent).await?;
            (applied?, StatusCode::CREATED)
        };
    Ok(applied.map(|sandboxes| Forks { sandboxes }).answer(status))
}

fn draft(service: &Service, tx: &Tx<'_>, new: NewSandbox, blank: SandboxRow) -> Result<SandboxRow> {
    let NewSandbox {
        snapshot,
        driver,
        image,
        policy,
        labels,
        env,
        secrets,
        mounts,
        command,
        cpus,
        memory,
        disk,
        sleep,
        hook,
        link,
        helper,
        host,
        host_labels,
        ..
    } = new;
    let link = link.or((driver == Some(Driver::External)).then(Default::default));
    let spec = Spec { driver: driver.unwrap_or_default(), image, command, mounts, link, ..Spec::default() };
    let mut row = match snapshot {
        Some(snapshot) => {
            let is_bare = spec == Spec { driver: spec.driver, ..Spec::default() }
                && (cpus, memory, disk) == (None, None, None);
            if !is_bare || driver.is_some_and(|driver| !driver.runs_vm()) {
                return Err(Error::Invalid(
                    "a snapshot settles the driver, image, command, CPUs, memory and disk: leave them out"
                        .into(),
                ));
            }
            tx.snapshot(&blank.name.sibling(&snapshot))?.bequeath(blank)
        }
        None => SandboxRow { spec, ..blank },
    };
    row.host_labels.extend(host_labels);
    let (policy, labels, env, secrets) = (policy.map(Some), setting(labels), setting(env), setting(secrets));
    apply(
        tx,
        SandboxChange { policy, labels, env, secrets, cpus, memory, disk, sleep, hook, helper },
        &mut row,
    )?;
    match (&row.host, host) {
        (Some(own), Some(named)) if *own != named => {
            return Err(Error::Conflict(format!(
                "the snapshot is on `{own}`: create the sandbox there, and move it"
            )));
        }
        (Some(_), _) => {}
        (None, named) => row.host = Some(placement::choose(service, &row, named.as_ref(), &[])?),
    }
    Ok(row)
}

fn draft_child(tx: &Tx<'_>, new: &NewForks, snapshot: &SnapshotRow, blank: SandboxRow) -> Result<SandboxRow> {
    let change =
        SandboxChange { labels: setting(new.labels.clone()), sleep: new.sleep, ..SandboxChange::default() };
    let mut row = snapshot.bequeath(blank);
    apply(tx, change, &mut row).map(|()| row)
}

/// What is left of all that the same request has made, if anything. Fails if a name is taken by anything else.
async fn made_before(
    service: &Arc<Service>,
    names: Vec<ScopedName>,
    made_by: String,
) -> Result<Option<Vec<Sandbox>>> {
    let check = move |tx: &Tx<'_>| {
        let found: Vec<_> =
            names.iter().filter_map(|name| tx.find_sandbox(name).transpose()).collect::<Result<_>>()?;
        match found.iter().find(|row| row.made_by != made_by) {
            Some(other) => Err(Error::taken("sandbox", &other.name.name)),
            None => Ok(Vec::from_iter(found.into_iter().map(|row| row.name))),
        }
    };
    match service.transact(check).await? {
        names if names.is_empty() => Ok(None),
        names => current_of(service, names).await.map(Some),
    }
}

async fn make(
    service: &Arc<Service>,
    draft: impl FnOnce(&Tx<'_>) -> Result<Vec<SandboxRow>> + Send + 'static,
) -> Result<Applied<Vec<Sandbox>>> {
    let edges_ask = service.is_cluster();
    let announced = service.change(move |tx, news| {
        let announce = |row: SandboxRow| {
            tx.insert_sandbox(&row)?;
            news.preview_needs(tx, None, Some(&row))?;
            if !edges_ask {
                news.reroute(tx, &row)?;
            }
            news.govern(tx, &row).map(|()| row)
        };
        draft(tx)?.into_iter().map(announce).collect::<Result<Vec<_>>>()
    });
    let Applied { result: rows, unconfirmed } = announced.await?;
    let ids = Vec::from_iter(rows.iter().map(|row| row.id.clone()));
    let start = |row: SandboxRow| async move {
        let Err(error) = placement::ask(service, &row, Request::Reach(Goal::Running)).await else {
            return Ok(());
        };
        service.transact(move |tx| tx.sandbox_with_id(&row.id)).await?.map_or(Ok(()), |_| Err(error))
    };
    let started = match unconfirmed.iter().any(|post| post.role == Role::Host) {
        true => Err(Refusal::HostUnavailable.into()),
        false => stream::iter(rows.clone()).map(Ok).try_for_each_concurrent(*STARTS_AT_ONCE, start).await,
    };
    let finish = async {
        started?;
        service.catch_up_with(rows.iter().filter_map(|row| row.host.clone())).await;
        service.transact(move |tx| mark_made(tx, &rows)).await
    };
    match finish.await {
        Ok(rows) => Ok(Applied { result: present(service, rows, Occasion::Creation).await?, unconfirmed }),
        Err(error) => {
            let remove = |id| removal::remove(service, Cause::Order, move |tx| tx.sandbox_with_id(&id));
            let removals = futures_util::future::join_all(ids.into_iter().map(remove)).await;
            removals.into_iter().try_for_each(|removed| removed.map(drop)).and(Err(error))
        }
    }
}

/// Those that are left. Fails if none is.
fn mark_made(tx: &Tx<'_>, rows: &[SandboxRow]) -> Result<Vec<SandboxRow>> {
    let (deleted, left): (Vec<_>, Vec<_>) = rows
        .iter()
        .map(|row| tx.mark_made(row))
        .partition(|marked| matches!(marked, Err(Error::NotFound(_))));
    if left.is_empty() { deleted } else { left }.into_iter().collect()
}

fn fingerprint(request: &impl Serialize) -> String {
    random::spell(digest(&SHA256, &serde_json::to_vec(request).unwrap_or_default()).as_ref())
}

fn setting<K: Ord, V>(map: BTreeMap<K, V>) -> BTreeMap<K, Option<V>> {
    map.into_iter().map(|(key, value)| (key, Some(value))).collect()
}
