//! A role's end of the watch stream. It connects to control, applies and acknowledges each update, and reconnects when
//! control fails or falls silent.

use std::collections::HashSet;
use std::error::Error;
use std::time::Duration;

use porthole_config::SandboxId;
use porthole_runtime::channel::{Receiver, Sender};
use porthole_runtime::{channel, drain, metrics, predecessors};
use porthole_wire::watch::{Hello, OutstandingItem, Position, Report, Update};
use porthole_wire::{Role, Version};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::mtls::has_expired;
use crate::{Membership, Protocol};

const METRICS_INTERVAL: Duration = Duration::from_secs(1);
/// In a cluster, a healthy control sends an update at least every two seconds.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(15);
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(60);
const SEARCH_BACKOFF: Duration = Duration::from_millis(200);

type Stream<C> = (Sender<Report>, Receiver<Update<C>>);

/// The subjects that a role has received but not yet applied. Control does not confirm a change to any of them to its
/// API caller.
#[derive(Clone, Default)]
pub struct Outstanding(watch::Sender<HashSet<OutstandingItem>>);

impl Outstanding {
    pub fn set(&self, subject: OutstandingItem, is_outstanding: bool) {
        self.0
            .send_if_modified(|all| if is_outstanding { all.insert(subject) } else { all.remove(&subject) });
    }

    pub fn retain(&self, is_kept: impl Fn(&OutstandingItem) -> bool) {
        self.0.send_modify(|all| all.retain(is_kept));
    }
}

/// What a role does with its watch stream.
pub trait Follower {
    type Change: DeserializeOwned;
    /// Whether a draining process keeps serving alongside its successor. If so, the client sends [`Report::Draining`]
    /// when draining starts. If not, the role sends that report itself.
    const SERVES_WHILE_DRAINING: bool = true;

    /// Applies an update, and returns once it is in effect, except for the subjects in [`Follower::outstanding`]. An
    /// error restarts the stream, so that control sends a new snapshot.
    fn apply(
        &mut self,
        update: Update<Self::Change>,
        reports: &Sender<Report>,
    ) -> impl Future<Output = Result<(), Box<dyn Error + Send + Sync>>>;

    fn outstanding(&self) -> Outstanding {
        Outstanding::default()
    }

    /// Called when the stream has ended.
    fn on_disconnect(&mut self) {}

    /// The sandboxes to list in [`Hello::known`].
    fn known(&self) -> Vec<SandboxId> {
        Vec::new()
    }

    /// Called when control has been silent for `max_silence`. The role must stop serving from its state, which may miss
    /// revocations. The next update will be a snapshot.
    fn mark_stale(&mut self) {}

    /// Called when the machine has been removed from its cluster.
    fn on_removed(&mut self) -> impl Future<Output = ()> {
        async { self.mark_stale() }
    }
}

/// Runs the watch stream for ever, across restarts of control and changes of leader. Calls `ready` once the first
/// snapshot has been applied.
pub async fn follow<F: Follower>(follower: F, membership: Option<&Membership>, ready: impl FnOnce()) -> ! {
    let mut client =
        WatchClient { follower, membership, ready: Some(ready), trusted_until: None, position: None };
    let (mut is_local, mut has_warned) = (true, false);
    while !membership.is_some_and(Membership::is_removed) {
        let Some(stream) = until_deadline(client.trusted_until, connect(membership, is_local)).await else {
            client.mark_stale();
            continue;
        };
        if let Some(stream) = stream {
            client.run_stream(stream).await;
            client.follower.on_disconnect();
            tracing::debug!("control is unreachable; serving from the last known state");
        }
        if !has_warned && membership.and_then(Membership::identity).is_some_and(|own| has_expired(&own)) {
            has_warned = true;
            tracing::error!(
                "this role's certificate has expired; unless this machine's control becomes the leader, make a token with \
                 `porthole host invite` and `porthole join` again"
            );
        }
        // Alternate between the local control and the other machines' controls. The local control comes first, because
        // the role may know no other yet.
        is_local = !is_local;
        if membership.is_some() && is_local {
            until_deadline(client.trusted_until, sleep(SEARCH_BACKOFF)).await;
        }
        channel::reconnect_backoff().await;
    }
    tracing::error!("this machine has been removed from its cluster, and serves nothing any more");
    membership.iter().for_each(|membership| membership.mark_stale());
    client.follower.on_removed().await;
    std::future::pending().await
}

struct WatchClient<'a, F, R> {
    follower: F,
    membership: Option<&'a Membership>,
    ready: Option<R>,
    /// When the role's state becomes stale unless control sends an update. `None` if `max_silence` sets no limit, or
    /// the state is already stale.
    trusted_until: Option<Instant>,
    /// From where the next stream can resume.
    position: Option<Position>,
}

impl<F: Follower, R: FnOnce()> WatchClient<'_, F, R> {
    async fn run_stream(&mut self, (reports, mut updates): Stream<F::Change>) {
        if let Some(membership @ Membership { settings, role, .. }) = self.membership {
            let address = match role {
                Role::Control => settings.control(),
                Role::Tunnel => settings.tunnel(),
                _ => None,
            };
            // A draining process advertises no address, because its settings predate the reload.
            let address = address.filter(|_| !drain::is_draining());
            // A snapshot is another chance to apply what the role could not.
            let lacks_any = self.follower.outstanding().0.borrow().iter().any(OutstandingItem::is_unapplied);
            let (position, members) = (self.position.filter(|_| !lacks_any), membership.members_digest());
            let hello =
                Hello { pid: std::process::id(), address, known: self.follower.known(), position, members };
            let _ = reports.send(Report::Hello(hello)).await;
        }
        if F::SERVES_WHILE_DRAINING && drain::is_draining() {
            let _ = reports.send(Report::Draining).await;
        }
        tokio::select! {
            _ = self.apply_updates(&reports, &mut updates) => {}
            never = report_metrics_and_draining(&reports, !F::SERVES_WHILE_DRAINING) => never,
        }
    }

    async fn apply_updates(
        &mut self,
        reports: &Sender<Report>,
        updates: &mut Receiver<Update<F::Change>>,
    ) -> Option<()> {
        let (mut receive_timeout, shared) = (SNAPSHOT_TIMEOUT, self.follower.outstanding());
        let (mut outstanding, mut predecessors) = (shared.0.subscribe(), predecessors::running());
        let is_v2 = reports.version() >= Version::V2;
        // Control needs the `Outstanding` and `Predecessors` reports before the first acknowledgement, to know what it
        // must still wait for. Marking both as changed makes the biased `select!` below send them first.
        outstanding.mark_changed();
        predecessors.mark_changed();
        loop {
            let next = timeout(self.membership.map_or(Duration::MAX, |_| receive_timeout), updates.receive());
            let (update, _) = tokio::select! {
                biased;
                Ok(()) = predecessors.changed(), if is_v2 => {
                    let pids = predecessors.borrow_and_update().clone();
                    reports.send(Report::Predecessors(pids)).await.ok()?;
                    continue;
                }
                Ok(()) = outstanding.changed(), if is_v2 => {
                    reports.send(outstanding_report(&mut outstanding)).await.ok()?;
                    continue;
                }
                next = until_deadline(self.trusted_until, next) => next?.ok()??,
            };
            receive_timeout = HEARTBEAT_TIMEOUT;
            if let Some(membership) = self.membership {
                self.trusted_until =
                    membership.settings.max_silence.duration().map(|bound| Instant::now() + bound);
                let adopted = update.membership_update.clone().map(|update| membership.adopt(update));
                if let Some(Err(error)) = adopted {
                    tracing::warn!(%error, "cannot store this role's certificate");
                }
                if membership.is_removed() {
                    return None;
                }
            }
            let (revision, before) = (update.revision, self.position.take());
            let position = update.position.or(before.filter(|_| !update.is_snapshot));
            if let Err(error) = self.follower.apply(update, reports).await {
                tracing::error!(error, "cannot apply a change from control");
                sleep(Duration::from_secs(1)).await;
                return None;
            }
            self.position = position;
            if is_v2 && outstanding.has_changed().ok()? {
                reports.send(outstanding_report(&mut outstanding)).await.ok()?;
            }
            // Version 1 cannot report outstanding subjects, so its acknowledgement must wait until there are none.
            if is_v2 || outstanding.borrow().is_empty() {
                reports.send(Report::Applied { revision }).await.ok()?;
            }
            self.ready.take().into_iter().for_each(|ready| ready());
        }
    }

    fn mark_stale(&mut self) {
        tracing::warn!(
            "control has been silent for [cluster] max_silence; refusing everything until it is back"
        );
        (self.trusted_until, self.position) = (None, None);
        self.membership.iter().for_each(|membership| membership.mark_stale());
        self.follower.mark_stale();
    }
}

fn outstanding_report(outstanding: &mut watch::Receiver<HashSet<OutstandingItem>>) -> Report {
    Report::Outstanding(outstanding.borrow_and_update().iter().cloned().collect())
}

/// Connects to the local control, or to the leader on any machine. Outside a cluster, this retries until control
/// listens; in a cluster it makes one attempt.
async fn connect<C>(membership: Option<&Membership>, is_local: bool) -> Option<Stream<C>> {
    match membership {
        None => Some(channel::connect(Role::Control).await),
        Some(membership) if is_local && membership.role != Role::Control => {
            channel::try_connect(Role::Control).await.ok()
        }
        Some(_) if is_local => None,
        Some(membership) => {
            let (stream, version) = membership.connect_to_control(Protocol::Watch).await.ok()?;
            channel::over(stream, version, channel::MAX_FROM_LISTENER).ok()
        }
    }
}

/// Like `timeout_at` with an optional deadline, except that an expired deadline wins even if `work` is ready.
async fn until_deadline<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Option<T> {
    let Some(deadline) = deadline else { return Some(work.await) };
    tokio::select! {
        biased;
        () = sleep_until(deadline) => None,
        done = work => Some(done),
    }
}

/// Reports metrics periodically, and the start of draining unless `is_announced` is already set.
async fn report_metrics_and_draining(reports: &Sender<Report>, mut is_announced: bool) -> ! {
    loop {
        tokio::select! {
            () = drain::draining(), if !is_announced => {
                is_announced = true;
                let _ = reports.send(Report::Draining).await;
            }
            () = sleep(METRICS_INTERVAL) => {}
        }
        if let readings @ [_, ..] = &metrics::take()[..] {
            let _ = reports.send(Report::Metrics(readings.into())).await;
        }
    }
}
