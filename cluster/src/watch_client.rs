//! A role's end of the watch stream: it finds control, obeys it, and notices when that has gone quiet.

use std::collections::HashSet;
use std::error::Error;
use std::time::Duration;

use porthole_config::SandboxId;
use porthole_runtime::channel::{Receiver, Sender};
use porthole_runtime::{channel, drain, metrics, predecessors};
use porthole_wire::watch::{Hello, Report, Subject, Update};
use porthole_wire::{Role, Version};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::{Membership, Protocol};

const METERING_PAUSE: Duration = Duration::from_secs(1);
/// In a cluster, a control that is well says something every two seconds.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(15);
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(60);
const SEARCH_PAUSE: Duration = Duration::from_millis(200);

type Stream<C> = (Sender<Report>, Receiver<Update<C>>);

/// What a role has been told and has not put in force. Control confirms no change that is about any of it.
#[derive(Clone, Default)]
pub struct Outstanding(watch::Sender<HashSet<Subject>>);

impl Outstanding {
    pub fn set(&self, subject: Subject, is_outstanding: bool) {
        self.0
            .send_if_modified(|all| if is_outstanding { all.insert(subject) } else { all.remove(&subject) });
    }

    pub fn retain(&self, is_kept: impl Fn(&Subject) -> bool) {
        self.0.send_modify(|all| all.retain(is_kept));
    }
}

pub trait Follower {
    type Change: DeserializeOwned;
    /// Whether a retiring process goes on beside its successor. One that does not says itself when it leaves.
    const OVERLAPS: bool = true;

    /// Returns once the update is in force, but for what is [`Follower::outstanding`]. An error makes control send
    /// everything again.
    fn apply(
        &mut self,
        update: Update<Self::Change>,
        reports: &Sender<Report>,
    ) -> impl Future<Output = Result<(), Box<dyn Error + Send + Sync>>>;

    fn outstanding(&self) -> Outstanding {
        Outstanding::default()
    }

    fn control_has_left(&mut self) {}

    /// For [`Hello::known`].
    fn known(&self) -> Vec<SandboxId> {
        Vec::new()
    }

    /// What it has been told may have been revoked since. The next update is a snapshot, if there is one.
    fn distrust(&mut self) {}

    /// The machine has been removed from its cluster.
    fn dismiss(&mut self) -> impl Future<Output = ()> {
        async { self.distrust() }
    }
}

/// Follows control for ever, across its restarts and from one to the next. Calls `ready` when the first snapshot
/// is in force.
pub async fn follow<F: Follower>(follower: F, membership: Option<&Membership>, ready: impl FnOnce()) -> ! {
    let mut following = Following { follower, membership, ready: Some(ready), trusted_until: None };
    let (mut is_here, mut has_warned) = (true, false);
    while !membership.is_some_and(Membership::is_dismissed) {
        let Some(stream) = before(following.trusted_until, find_control(membership, is_here)).await else {
            following.distrust();
            continue;
        };
        if let Some(stream) = stream {
            following.converse(stream).await;
            following.follower.control_has_left();
            tracing::debug!("control is away; serving from what was last known");
        }
        if !has_warned
            && membership.and_then(Membership::identity).is_some_and(|own| crate::mtls::has_expired(&own))
        {
            has_warned = true;
            tracing::error!(
                "this role's certificate has expired; unless this machine's control takes office, make a token with \
                 `porthole host invite` and `porthole join` again"
            );
        }
        // This machine's own control comes first, since it may be the only one that this role knows.
        is_here = !is_here;
        if membership.is_some() && is_here {
            before(following.trusted_until, sleep(SEARCH_PAUSE)).await;
        }
        channel::pause_before_reconnecting().await;
    }
    tracing::error!("this machine has been removed from its cluster, and serves nothing any more");
    membership.iter().for_each(|membership| membership.distrust());
    following.follower.dismiss().await;
    std::future::pending().await
}

struct Following<'a, F, R> {
    follower: F,
    membership: Option<&'a Membership>,
    ready: Option<R>,
    /// `None` where there is no bound, or nothing left to distrust.
    trusted_until: Option<Instant>,
}

impl<F: Follower, R: FnOnce()> Following<'_, F, R> {
    async fn converse(&mut self, (reports, mut updates): Stream<F::Change>) {
        if let Some(Membership { settings, role, .. }) = self.membership {
            let address = match role {
                Role::Control => settings.control(),
                Role::Tunnel => settings.tunnel(),
                _ => None,
            };
            // A replaced process has the settings of before the reload.
            let address = address.filter(|_| !drain::is_draining());
            let _ = reports
                .send(Report::Hello(Hello { pid: std::process::id(), address, known: self.follower.known() }))
                .await;
        }
        if F::OVERLAPS && drain::is_draining() {
            let _ = reports.send(Report::Draining).await;
        }
        tokio::select! {
            _ = self.obey(&reports, &mut updates) => {}
            never = keep_informing(&reports, !F::OVERLAPS) => never,
        }
    }

    async fn obey(
        &mut self,
        reports: &Sender<Report>,
        updates: &mut Receiver<Update<F::Change>>,
    ) -> Option<()> {
        let (mut time_limit, shared) = (SNAPSHOT_TIMEOUT, self.follower.outstanding());
        let (mut outstanding, mut predecessors) = (shared.0.subscribe(), predecessors::running());
        let is_v2 = reports.version() >= Version::V2;
        // Control must have both before the first acknowledgement, and it has them by the bias below.
        outstanding.mark_changed();
        predecessors.mark_changed();
        loop {
            let next = timeout(self.membership.map_or(Duration::MAX, |_| time_limit), updates.receive());
            let (update, _) = tokio::select! {
                biased;
                Ok(()) = predecessors.changed(), if is_v2 => {
                    let pids = predecessors.borrow_and_update().clone();
                    reports.send(Report::Predecessors(pids)).await.ok()?;
                    continue;
                }
                Ok(()) = outstanding.changed(), if is_v2 => {
                    reports.send(report_of(&mut outstanding)).await.ok()?;
                    continue;
                }
                next = before(self.trusted_until, next) => next?.ok()??,
            };
            time_limit = HEARTBEAT_TIMEOUT;
            if let Some(membership) = self.membership {
                self.trusted_until =
                    membership.settings.max_silence.duration().map(|bound| Instant::now() + bound);
                if let Some(Err(error)) = update
                    .membership_update
                    .clone()
                    .map(|membership_update| membership.adopt(membership_update))
                {
                    tracing::warn!(%error, "cannot keep this role's certificate");
                }
                if membership.is_dismissed() {
                    return None;
                }
            }
            let revision = update.revision;
            if let Err(error) = self.follower.apply(update, reports).await {
                tracing::error!(error, "cannot apply a change from control");
                sleep(Duration::from_secs(1)).await;
                return None;
            }
            if is_v2 && outstanding.has_changed().ok()? {
                reports.send(report_of(&mut outstanding)).await.ok()?;
            }
            // In version 1 an acknowledgement covers everything.
            if is_v2 || outstanding.borrow().is_empty() {
                reports.send(Report::Active { revision }).await.ok()?;
            }
            self.ready.take().into_iter().for_each(|ready| ready());
        }
    }

    fn distrust(&mut self) {
        tracing::warn!(
            "control has been silent for [cluster] max_silence; refusing everything until it is back"
        );
        self.trusted_until = None;
        self.membership.iter().for_each(|membership| membership.distrust());
        self.follower.distrust();
    }
}

fn report_of(outstanding: &mut watch::Receiver<HashSet<Subject>>) -> Report {
    Report::Outstanding(outstanding.borrow_and_update().iter().cloned().collect())
}

/// Outside a cluster, it waits for as long as control is away.
async fn find_control<C>(membership: Option<&Membership>, is_here: bool) -> Option<Stream<C>> {
    match membership {
        None => Some(channel::connect(Role::Control).await),
        Some(membership) if is_here && membership.role != Role::Control => {
            channel::try_to_connect(Role::Control).await.ok()
        }
        Some(_) if is_here => None,
        Some(membership) => {
            let (stream, version) = membership.connect_to_control(Protocol::Watch).await.ok()?;
            channel::over(stream, version, channel::MAX_FROM_LISTENER).ok()
        }
    }
}

/// `None` once the deadline has passed, however soon the work would be done.
async fn before<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Option<T> {
    let Some(deadline) = deadline else { return Some(work.await) };
    tokio::select! {
        biased;
        () = sleep_until(deadline) => None,
        done = work => Some(done),
    }
}

async fn keep_informing(reports: &Sender<Report>, mut is_announced: bool) -> ! {
    loop {
        tokio::select! {
            () = drain::draining(), if !is_announced => {
                is_announced = true;
                let _ = reports.send(Report::Draining).await;
            }
            () = sleep(METERING_PAUSE) => {}
        }
        if let readings @ [_, ..] = &metrics::take()[..] {
            let _ = reports.send(Report::Metrics(readings.into())).await;
        }
    }
}
