//! Changes the state, the leases and the host of an existing sandbox, or deletes the sandbox.

use porthole_api::model::{Applied, Named, NewLease, Sandbox, StateChange};
use porthole_config::lifecycle::{Cause, Goal, Lease, State};
use porthole_config::{Name, ScopedName};
use porthole_wire::host::Request;

use super::describe;
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::ops::migration::{self, Destination};
use crate::ops::{deletion, quarantine};
use crate::store::Tx;

pub(crate) async fn set_state(leader: &Leader, name: ScopedName, change: StateChange) -> Result<Sandbox> {
    let row = leader.created_sandbox(name).await?;
    let request = if change.reported {
        describe::require_external(&row).map(|()| Request::RecordState(change.state))?
    } else if change.state == Goal::Stopped || row.status.state == State::Stopped {
        quarantine::require_released(&row).map(|()| Request::SetState(change.state))?
    } else {
        Request::SetState(change.state)
    };
    // An archived sandbox already counts as hibernated, and a call would needlessly give it a host.
    match (row.status.state, change.state) {
        (State::Archived, Goal::Hibernated) => {}
        (State::Archived, Goal::Paused) => {
            return Err(Error::Conflict("an archived sandbox cannot be paused".into()));
        }
        _ => drop(leader.hosts.call(&row, request).await?),
    }
    describe::current(leader, row.name).await
}

pub(crate) async fn delete(leader: &Leader, name: ScopedName) -> Result<Applied<Named>> {
    let row = leader.created_sandbox(name).await?;
    let find = move |tx: &Tx<'_>| {
        let row = tx.sandbox_with_id(&row.id)?;
        row.iter().try_for_each(quarantine::require_released).map(|()| row)
    };
    let deleted =
        deletion::delete_sandbox(&leader.hosts, &leader.collector.log, Cause::ApiCall, find).await?;
    Ok(deleted.with(Named { name: row.name.name }))
}

pub(crate) async fn take_lease(
    leader: &Leader,
    sandbox: ScopedName,
    name: &str,
    new: NewLease,
) -> Result<Lease> {
    let (row, name) = (leader.created_sandbox(sandbox).await?, name.parse::<Name>()?);
    let expires_at = Lease::expiry(new.ttl)?;
    leader.hosts.call(&row, Request::Lease { name: name.clone(), expires_at: Some(expires_at) }).await?;
    Ok(Lease { name, by_guest: false, expires_at })
}

pub(crate) async fn end_lease(leader: &Leader, sandbox: ScopedName, name: &str) -> Result<Named> {
    let (row, name) = (leader.created_sandbox(sandbox).await?, name.parse::<Name>()?);
    if row.host.is_some() {
        leader.hosts.call(&row, Request::Lease { name: name.clone(), expires_at: None }).await?;
    }
    Ok(Named { name })
}

pub(crate) async fn move_to(leader: &Leader, name: ScopedName, host: Option<Name>) -> Result<Sandbox> {
    let row = leader.created_sandbox(name.clone()).await?;
    migration::migrate(&leader.hosts, row, Destination::Host(host)).await?;
    describe::current(leader, name).await
}

pub(crate) async fn archive(leader: &Leader, name: ScopedName) -> Result<Sandbox> {
    let row = leader.created_sandbox(name.clone()).await?;
    if row.host.is_some() && row.settings.spec.is_portable() && !row.is_quarantined {
        leader.hosts.call(&row, Request::SetState(Goal::Hibernated)).await?;
    }
    migration::migrate(&leader.hosts, row, Destination::Archive).await?;
    describe::current(leader, name).await
}
