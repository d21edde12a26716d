//! Control's part in a transit: it begins one, and decides it. The rules are those of [`porthole_wire::migration`].

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use porthole_api::model::EventKind;
use porthole_config::lifecycle::{Cause, Sleep, State, Status};
use porthole_config::sandbox::Driver;
use porthole_config::{Name, SandboxId};
use porthole_wire::Role;
use porthole_wire::host::{Refusal, Request};
use porthole_wire::migration::{ArchiveRecord, MigrationId};
use porthole_wire::watch::GatewayChange;
use tokio::sync::broadcast;

use crate::error::{Error, Result};
use crate::feeds::unconfirmed;
use crate::news::News;
use crate::service::Service;
use crate::store::{Journey, SandboxRow, Tx};
use crate::{placement, random};

const POLL: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const QUEUED_SETBACKS: usize = 1024;

/// Why transits were called off, for whoever waits for one.
pub(crate) struct Setbacks(broadcast::Sender<(MigrationId, Refusal)>);

impl Default for Setbacks {
    fn default() -> Self {
        Self(broadcast::Sender::new(QUEUED_SETBACKS))
    }
}

impl Setbacks {
    pub(crate) fn announce(&self, setback: (MigrationId, Refusal)) {
        let _ = self.0.send(setback);
    }
}

pub(crate) enum Destination {
    /// Any that fits, unless one is named.
    Host(Option<Name>),
    Archive,
}

/// Returns when the sandbox is there and at rest, or is where it was.
pub(crate) async fn send(service: &Arc<Service>, row: SandboxRow, destination: Destination) -> Result<()> {
    match (&row.host, destination) {
        (None, Destination::Host(_)) if row.is_quarantined => Err(in_quarantine(&row)),
        (None, Destination::Host(named)) => placement::house(service, row, named).await.map(drop),
        (None, Destination::Archive) => Ok(()),
        (Some(host), Destination::Host(Some(named))) if *host == named && row.journey.is_none() => Ok(()),
        (Some(_), destination) => travel(service, row, destination).await,
    }
}

/// The sandbox, once no transit of it is under way.
pub(crate) async fn at_rest(service: &Arc<Service>, mut row: SandboxRow) -> Result<SandboxRow> {
    while row.journey.is_some() {
        row = look_again(service, row.id).await?;
    }
    Ok(row)
}

async fn look_again(service: &Arc<Service>, id: SandboxId) -> Result<SandboxRow> {
    tokio::time::sleep(POLL).await;
    Ok(service.transact(move |tx| tx.sandbox_with_id(&id)).await?.ok_or(Refusal::NoSandbox)?)
}

async fn travel(service: &Arc<Service>, before: SandboxRow, destination: Destination) -> Result<()> {
    let (id, was_in_memory) = (before.id, matches!(before.status.state, State::Running | State::Paused));
    service.await_clearing(&id).await?;
    let (mut setbacks, shared) = (service.setbacks.0.subscribe(), Arc::clone(service));
    let begun = service.commit({
        let id = id.clone();
        move |tx, news| {
            begin(&shared, tx, news, tx.sandbox_with_id(&id)?.ok_or(Refusal::NoSandbox)?, destination)
        }
    });
    let ((migration_id, source), _) = begun.await?;
    let row = loop {
        let row = look_again(service, id.clone()).await?;
        let is_decided = row.journey.as_ref().is_none_or(|journey| journey.migration_id != migration_id);
        let is_away = row.host.as_ref().is_some_and(|host| !service.feeds.is_ready(host, [Role::Host]));
        if is_decided && (row.status.state != State::Moving || is_away) {
            break row;
        }
    };
    service.await_clearing(&id).await?;
    let setback = std::iter::from_fn(|| setbacks.try_recv().ok()).find(|(theirs, _)| *theirs == migration_id);
    match (setback, row.status) {
        (Some((_, reason)), _) => Err(Error::MigrationFailed(source, reason)),
        (None, Status { failure: Some(failure), state: State::Failed | State::Hibernated, .. })
            if row.host.is_some() && was_in_memory =>
        {
            Err(Refusal::Failed(format!("the sandbox has moved, but is not running: {failure}")).into())
        }
        _ => Ok(()),
    }
}

/// The host's word counts only if it went by the rules as they stand.
pub(crate) async fn archive_idle(service: Arc<Service>, host: Name, id: SandboxId, sleep: Sleep) {
    let shared = Arc::clone(&service);
    let begin = move |tx: &Tx<'_>, news: &mut News| {
        let is_fit =
            |row: &SandboxRow| row.sleep == sleep && row.spec.driver.runs_vm() && row.journey.is_none();
        tx.sandbox_on(&host, &id)?
            .filter(is_fit)
            .map(|row| begin(&shared, tx, news, row, Destination::Archive))
            .transpose()
    };
    if let Err(error) = service.commit(begin).await {
        tracing::warn!(%error, "cannot archive a sandbox whose time is up");
    }
}

/// Returns the ticket, and the host that the sandbox is on.
fn begin(
    service: &Service,
    tx: &Tx<'_>,
    news: &mut News,
    mut row: SandboxRow,
    to: Destination,
) -> Result<(MigrationId, Name)> {
    let refuse = |reason: &str| Err(Error::Conflict(format!("the sandbox `{}` {reason}", row.name.name)));
    let source = match (&row.host, row.spec.driver, &to) {
        _ if row.is_quarantined => return Err(in_quarantine(&row)),
        (_, Driver::Process, _) => return refuse("is a process, which cannot leave its host"),
        (_, Driver::External, Destination::Archive) => {
            return refuse("is external, so its platform has its memory");
        }
        (Some(host), ..) if row.journey.is_none() => host.clone(),
        _ => return refuse("is being moved already"),
    };
    if !placement::is_up(service, &source) {
        return Err(Refusal::HostUnavailable.into());
    }
    let barred = [tx.hosts_clearing(&row.id)?, vec![source.clone()]].concat();
    let destination = match to {
        Destination::Host(named) => Some(placement::choose(service, &row, named.as_ref(), &barred)?),
        Destination::Archive => None,
    };
    let migration_id = random::id();
    row.journey = Some(Journey { migration_id: migration_id.clone(), destination });
    tx.set_whereabouts(&row)?;
    news.govern(tx, &row).map(|()| (migration_id, source))
}

/// The source has let go.
pub(crate) async fn conclude(
    service: Arc<Service>,
    source: Name,
    id: SandboxId,
    migration_id: MigrationId,
    last_use: Timestamp,
    is_encrypted: bool,
) {
    let readiness = check_readiness(&service, &source, &id, &migration_id).await;
    let host = source.clone();
    let decide = move |tx: &Tx<'_>, news: &mut News| {
        let Some(mut row) = tx.sandbox_on(&source, &id)?.filter(|row| is_on(row, &migration_id)) else {
            return Ok(());
        };
        let quarantine =
            row.is_quarantined.then(|| Refusal::Conflict("it has been put in quarantine".into()));
        if let Some(reason) = readiness.err().or(quarantine) {
            return call_off(tx, news, row, reason);
        }
        news.departed.push(row.clone());
        let (destination, outdated) = (
            row.destination().cloned(),
            row.archive_record.take().map(|archive_record| archive_record.migration_id),
        );
        let archive_record = ArchiveRecord { migration_id, last_use, wakes: row.status.wakes, is_encrypted };
        (row.archive_record, row.host, row.journey) =
            (destination.is_none().then_some(archive_record), destination, None);
        tx.set_whereabouts(&row)?;
        news.see_off(tx, &id, &source, outdated)?;
        if row.host.is_some() {
            tx.note_event(&row, EventKind::Moved, Cause::Order)?;
        } else {
            let is_due =
                row.sleep.archive_after.duration().is_some_and(|wait| last_use + wait <= Timestamp::now());
            let cause = if is_due { Cause::Idleness } else { Cause::Order };
            let status = Status { state: State::Archived, cause, ..row.status.clone() };
            tx.set_status(&mut row, status, Timestamp::now())?;
        }
        news.govern(tx, &row).and_then(|()| news.reroute(tx, &row))
    };
    act_on_word(&service, &host, decide).await;
}

/// One of the two hosts has failed at its part.
pub(crate) async fn strand(
    service: Arc<Service>,
    host: Name,
    id: SandboxId,
    migration_id: MigrationId,
    reason: Refusal,
) {
    let speaker = host.clone();
    let call_off = move |tx: &Tx<'_>, news: &mut News| {
        let is_theirs = |row: &SandboxRow| {
            is_on(row, &migration_id) && [row.host.as_ref(), row.destination()].contains(&Some(&host))
        };
        tx.sandbox_with_id(&id)?.filter(is_theirs).map_or(Ok(()), |row| call_off(tx, news, row, reason))
    };
    act_on_word(&service, &speaker, call_off).await;
}

/// Has the gateway hand in what it keeps of the sandbox, and asks the destination whether it has all the rest.
async fn check_readiness(
    service: &Arc<Service>,
    source: &Name,
    id: &SandboxId,
    migration_id: &MigrationId,
) -> Result<(), Refusal> {
    let away = || Refusal::Failed("a role that the move needs is away".into());
    // The gateway's answer comes before its acknowledgement, and is stored by then.
    if !unconfirmed(service.feeds.tell(source, &[GatewayChange::ExportGatewayState(id.clone())]))
        .await
        .is_empty()
    {
        return Err(away());
    }
    let wanted = id.clone();
    let row = service.transact(move |tx| tx.sandbox_with_id(&wanted)).await.map_err(|_| away())?;
    let Some(destination) = row.as_ref().and_then(SandboxRow::destination) else { return Ok(()) };
    for role in [Role::Host, Role::Gateway, Role::Tunnel] {
        service
            .feeds
            .of(destination, role)
            .ok_or_else(away)?
            .is_soon_ready()
            .await
            .then_some(())
            .ok_or_else(away)?;
    }
    service.hosts.link(destination).call(id, Request::ConfirmReceived(migration_id.clone())).await.map(drop)
}

/// A host says its word again whenever it has had a snapshot, so after a failure it is given one.
async fn act_on_word(
    service: &Arc<Service>,
    host: &Name,
    work: impl FnOnce(&Tx<'_>, &mut News) -> Result<()> + Send + 'static,
) {
    if let Err(error) = service.commit(work).await {
        tracing::warn!(%error, "cannot decide a move; its hosts wait");
        tokio::time::sleep(RETRY_PAUSE).await;
        service.feeds.of(host, Role::Host).iter().for_each(|feed| feed.hang_up());
    }
}

/// For a host that is to get no further sandboxes.
pub(crate) fn call_off_arrivals(tx: &Tx<'_>, news: &mut News, host: &Name) -> Result<()> {
    let mut arriving = tx.sandboxes_in_migration()?.into_iter().filter(|row| row.destination() == Some(host));
    arriving.try_for_each(|row| {
        call_off(tx, news, row, Refusal::Conflict(format!("the host `{host}` is draining")))
    })
}

/// Nothing changes hands by this: each sandbox stays with the host that has it.
pub(crate) fn call_off_stalled(service: &Service, tx: &Tx<'_>, news: &mut News) -> Result<()> {
    for row in tx.sandboxes_in_migration()? {
        let is_lost = |host: &&Name| service.feeds.of(host, Role::Host).is_none_or(|feed| feed.is_lost());
        if let Some(host) = row.host.iter().chain(row.destination()).find(is_lost) {
            let reason = Refusal::Failed(format!("the host `{host}` is away"));
            call_off(tx, news, row, reason)?;
        }
    }
    Ok(())
}

pub(crate) fn call_off(tx: &Tx<'_>, news: &mut News, mut row: SandboxRow, reason: Refusal) -> Result<()> {
    let Some(Journey { migration_id, destination }) = row.journey.take() else { return Ok(()) };
    tracing::warn!(sandbox = %row.name.name, %reason, "a move has been called off");
    news.setbacks.push((migration_id, reason));
    tx.set_whereabouts(&row)?;
    destination.iter().try_for_each(|host| news.see_off(tx, &row.id, host, None))?;
    news.govern(tx, &row)
}

fn in_quarantine(row: &SandboxRow) -> Error {
    Error::Conflict(format!(
        "the sandbox `{}` is in quarantine, which keeps it as it is: release it first",
        row.name.name
    ))
}

fn is_on(row: &SandboxRow, migration_id: &MigrationId) -> bool {
    row.journey.as_ref().is_some_and(|journey| journey.migration_id == *migration_id)
}
