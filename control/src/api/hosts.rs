//! Routes for the machines of a cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use jiff::Timestamp;
use porthole_api::model::{
    Applied, Drained, JoinToken, Machine, MachineChange, Named, NewMachine, RemovalQuery,
};
use porthole_cluster::join::Token;
use porthole_config::lifecycle::{self, Cause, Status};
use porthole_config::sandbox::Driver;
use porthole_config::settings::MachineRole;
use porthole_config::{Name, Period, Secret};
use porthole_wire::Role;
use porthole_wire::host::Refusal;

use super::Shared;
use super::changes::{check_labels, merge};
use super::extract::{Body, Parameters, Subject};
use crate::error::{Error, Result};
use crate::migration::{self, Destination};
use crate::news::News;
use crate::service::Service;
use crate::store::{Invitation, MachineRow, Purpose, SandboxRow, Tx};
use crate::{cluster, random};

const TOKEN_LIFETIME: Period = Period::Seconds(3600);
const MOVES_AT_ONCE: usize = 2;

/// List the machines, whichever roles they run.
#[utoipa::path(get, path = "/v1/hosts", tag = "hosts", responses((status = 200, body = Vec<Machine>), Error))]
pub(super) async fn list_hosts(State(service): Shared) -> Result<Json<Vec<Machine>>> {
    let machines = service.transact(|tx| tx.machines()).await?;
    Ok(Json(machines.into_iter().map(|row| show(&service, row)).collect()))
}

/// Make the one-time token with which a machine joins, or with which one whose certificates have expired joins again.
#[utoipa::path(post, path = "/v1/hosts", tag = "hosts", request_body = NewMachine, responses((status = 201, body = JoinToken), Error))]
pub(super) async fn invite_host(
    State(service): Shared,
    Body(new): Body<NewMachine>,
) -> Result<(StatusCode, Json<JoinToken>)> {
    let NewMachine { name, roles, labels, ttl } = new;
    let controls = cluster::require(&service)?.members().iter().filter_map(|member| member.control).collect();
    check_labels(&labels)?;
    let ttl =
        ttl.unwrap_or(TOKEN_LIFETIME).duration().ok_or(Error::Invalid("a join token must expire".into()))?;
    let expires_at =
        Timestamp::from_second((Timestamp::now() + ttl).as_second()).map_err(anyhow::Error::new)?;
    let invitation = Invitation {
        name,
        duties: if roles.is_empty() { [MachineRole::Host].into() } else { roles },
        labels,
        expires_at,
    };
    let invited = service.transact(move |tx| {
        let secret = Secret::new(random::text::<48>());
        tx.invite(&invitation, &secret)?;
        let token = Token { controls, root: tx.authority(Purpose::Cluster)?.certificate, secret }.encode();
        Ok(JoinToken { name: invitation.name, token: token.expose().into(), expires_at })
    });
    Ok((StatusCode::CREATED, Json(invited.await?)))
}

/// Change a machine's labels, or whether it is given sandboxes.
#[utoipa::path(patch, path = "/v1/hosts/{name}", tag = "hosts", params(("name" = String, Path)),
    request_body = MachineChange, responses((status = 200, body = Machine), Error))]
pub(super) async fn change_host(
    State(service): Shared,
    Subject(name): Subject,
    Body(change): Body<MachineChange>,
) -> Result<Json<Machine>> {
    apply(&service, name.name, change).await.map(|row| Json(show(&service, row)))
}

/// Give a host no further sandboxes, and move those that it has to others, but for `external` ones. Answers when all
/// have been tried.
#[utoipa::path(post, path = "/v1/hosts/{name}/drain", tag = "hosts", params(("name" = String, Path)),
    responses((status = 200, body = Drained), Error))]
pub(super) async fn drain_host(State(service): Shared, Subject(name): Subject) -> Result<Json<Drained>> {
    cluster::require(&service)?;
    let host = apply(&service, name.name, MachineChange { draining: Some(true), ..MachineChange::default() })
        .await?;
    let (host, service) = (&host.member.name, &service);
    let found = service.commit({
        let host = host.clone();
        move |tx, news| {
            migration::call_off_arrivals(tx, news, &host)?;
            Ok((tx.sandboxes_on(&host)?, tx.snapshots(None)?))
        }
    });
    let ((rows, snapshots), _) = found.await?;
    let count = rows.len();
    let send = |row: SandboxRow| async move {
        let name = format!("{}/{}", row.name.tenant, row.name.name);
        match evict(service, row, host).await {
            Ok(()) | Err(Error::Host(Refusal::NoSandbox)) => None,
            Err(error) => Some((name, error.to_string())),
        }
    };
    let outcomes: Vec<_> = stream::iter(rows).map(send).buffer_unordered(MOVES_AT_ONCE).collect().await;
    let mut left = BTreeMap::from_iter(outcomes.into_iter().flatten());
    let moved = (count - left.len()) as u64;
    let snapshots = snapshots.into_iter().filter(|row| row.host == *host).filter_map(|row| row.name);
    left.extend(snapshots.map(|name| (format!("the snapshot {name}"), "it cannot leave its host".into())));
    Ok(Json(Drained { moved, left }))
}

/// Somebody else may be moving it, or have done so since the drain began.
async fn evict(service: &Arc<Service>, row: SandboxRow, host: &Name) -> Result<()> {
    let row = service.transact(move |tx| tx.sandbox_with_id(&row.id)).await?.ok_or(Refusal::NoSandbox)?;
    match migration::at_rest(service, row).await? {
        row if row.host.as_ref() != Some(host) => Ok(()),
        // Its slot would go, and its guest would stay behind with no network.
        row if row.spec.driver == Driver::External => Err(Error::Conflict(format!(
            "it is external: have its platform move the guest, and run `porthole sandbox move {} HOST`",
            row.name.name
        ))),
        row => migration::send(service, row, Destination::Host(None)).await,
    }
}

/// Remove a machine for good, or withdraw its invitation. With `force`, its sandboxes keep their ids, URLs and tokens,
/// and next start on another host with new disks. The machine must then be off, or able to hear of this.
#[utoipa::path(delete, path = "/v1/hosts/{name}", tag = "hosts", params(("name" = String, Path), RemovalQuery),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn remove_host(
    State(service): Shared,
    Subject(name): Subject,
    Parameters(RemovalQuery { force }): Parameters<RemovalQuery>,
) -> Result<Applied<Named>> {
    let name = name.name;
    if name == service.own_name() {
        return Err(Error::Conflict(format!(
            "the control in office is on `{name}`; stop that first, so that another takes over"
        )));
    }
    let removed = service.change(move |tx, news| {
        if !tx.is_invited(&name)? {
            tx.machine(&name)?;
        }
        for row in tx.sandboxes_in_migration()?.into_iter().filter(|row| [row.host.as_ref(), row.destination()].contains(&Some(&name))) {
            migration::call_off(tx, news, row, Refusal::Failed(format!("the host `{name}` has been removed")))?;
        }
        let (rows, snapshots) = (tx.sandboxes_on(&name)?, tx.snapshots(None)?.iter().filter(|row| row.host == name).count());
        if !force && rows.len() + snapshots > 0 {
            return Err(Error::Conflict(format!(
                "`{name}` still has sandboxes ({}) or snapshots ({snapshots}): drain it and delete the snapshots, or give up their disks with --force",
                rows.len()
            )));
        }
        rows.into_iter().try_for_each(|row| orphan(tx, news, row, &name))?;
        tx.delete_machine(&name)?;
        news.machines(tx).map(|()| Named { name })
    });
    removed.await
}

fn orphan(tx: &Tx<'_>, news: &mut News, mut row: SandboxRow, host: &Name) -> Result<()> {
    (row.host, row.origin) = (None, None);
    tx.set_whereabouts(&row)?;
    let (state, failure) = match row.archive_record {
        Some(_) => (lifecycle::State::Archived, None),
        None => (
            lifecycle::State::Failed,
            Some(format!("its host `{host}` was removed, with its memory and its disk")),
        ),
    };
    let status = Status { state, cause: Cause::Order, failure, ..row.status };
    tx.set_status(&mut row, status, Timestamp::now())?;
    news.reroute(tx, &row)
}

async fn apply(service: &Arc<Service>, name: Name, change: MachineChange) -> Result<MachineRow> {
    let changed = service.commit(move |tx, news| {
        let mut row = tx.machine(&name)?;
        if change.draining.is_some() && !row.member.duties.contains(&MachineRole::Host) {
            return Err(Error::Conflict(format!("`{name}` runs no sandboxes")));
        }
        row.is_draining = change.draining.unwrap_or(row.is_draining);
        merge(&mut row.labels, change.labels);
        check_labels(&row.labels)?;
        tx.put_machine(&row)?;
        news.machines(tx).map(|()| row)
    });
    changed.await.map(|(row, _)| row)
}

fn show(service: &Service, MachineRow { member, labels, is_draining }: MachineRow) -> Machine {
    let load = service.placement.load_of(&member.name);
    Machine {
        ready: service.feeds.is_ready(&member.name, Role::ALL),
        in_office: member.name == service.own_name(),
        address: member.tunnel.or(member.control).map(|address| address.ip()),
        sandboxes: load.map(|load| load.sandboxes),
        memory_bytes: load.map(|load| load.memory),
        memory_bytes_used: load.map(|load| load.promised),
        name: member.name,
        roles: member.duties,
        draining: is_draining,
        labels,
    }
}
