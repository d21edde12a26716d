//! Tells the other roles what happens to sandboxes. A role that is away catches up when it returns.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use porthole_config::SandboxId;
use porthole_runtime::channel::{Closed, Sender};
use porthole_runtime::drain;
use porthole_wire::Role;
use porthole_wire::host::{FromHost, MIGRATION_DRAIN_TIMEOUT};
use porthole_wire::watch::Report;
use tokio::sync::{Mutex, oneshot};
use tokio::time::timeout;

use crate::guest::Guest;
use crate::owner::Sandbox;

/// How long another role may hold up a sandbox before it is hung up on.
const TIMEOUT: Duration = Duration::from_secs(3);
/// For how long a retiring host goes on taking calls, in the hope of a moment with none.
const LULL_TIMEOUT: Duration = Duration::from_secs(120);
/// Changes of state that are kept for control while it is away. Past this, the oldest go.
const MAX_MISSED: usize = 65_536;

/// Each lock is held while sending, so that no old news overtakes newer.
#[derive(Default)]
pub(crate) struct Audience {
    reports: Mutex<Reports>,
    /// After a reload, a role has more than one.
    links: Mutex<Vec<Arc<Link>>>,
    is_dismissed: AtomicBool,
    awake: Mutex<HashSet<SandboxId>>,
    next_tag: AtomicU64,
}

/// The way back along control's watch stream.
#[derive(Default)]
struct Reports {
    control: Option<Sender<Report>>,
    missed: VecDeque<Report>,
}

/// A role's connection to the host's socket.
pub(crate) struct Link {
    role: Role,
    sender: Mutex<Option<Sender<FromHost>>>,
    quiescing: Mutex<HashMap<u64, oneshot::Sender<()>>>,
    /// A role on another machine hears only of the sandboxes that it has named.
    interests: Option<Mutex<HashSet<SandboxId>>>,
}

impl Audience {
    pub(crate) async fn control_is_back(
        &self,
        control: &Sender<Report>,
        sandboxes: Vec<Sandbox>,
    ) -> Result<(), Closed> {
        let mut reports = self.reports.lock().await;
        reports.control = Some(control.clone());
        while let Some(missed) = reports.missed.pop_front() {
            control.send(missed).await?;
        }
        for sandbox in sandboxes {
            control.send(sandbox.report()).await?;
            let word = sandbox.guest.word.borrow().clone();
            if let Some(word) = word {
                control.send(word).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn report(&self, report: Report) {
        let mut reports = self.reports.lock().await;
        if let Some(control) = &reports.control {
            if matches!(timeout(TIMEOUT, control.send(report.clone())).await, Ok(Ok(()))) {
                return;
            }
            control.hang_up();
            reports.control = None;
        }
        if matches!(&report, Report::Status { status, .. } if status.state.is_settled()) {
            if reports.missed.len() >= MAX_MISSED {
                reports.missed.pop_front();
            }
            reports.missed.push_back(report);
        }
    }

    pub(crate) async fn join(&self, role: Role, is_remote: bool, sender: Sender<FromHost>) -> Arc<Link> {
        let (sender, interests) = (Mutex::new(Some(sender)), is_remote.then(Mutex::default));
        let link = Arc::new(Link { role, sender, quiescing: Mutex::default(), interests });
        let mut sender = link.sender.lock().await;
        self.links.lock().await.push(Arc::clone(&link));
        let awake = if is_remote { HashSet::new() } else { self.awake.lock().await.clone() };
        for sandbox in awake {
            send(&mut sender, FromHost::Awake { sandbox }, Vec::new()).await;
        }
        Arc::clone(&link)
    }

    /// For before a role's call is begun, or its use is noted.
    pub(crate) async fn note_interest(&self, link: &Link, sandbox: &SandboxId) {
        if let Some(interests) = &link.interests
            && interests.lock().await.insert(sandbox.clone())
        {
            let mut sender = link.sender.lock().await;
            if self.awake.lock().await.contains(sandbox) {
                send(&mut sender, FromHost::Awake { sandbox: sandbox.clone() }, Vec::new()).await;
            }
        }
    }

    /// For a sandbox that this host no longer has in memory.
    pub(crate) async fn forget(&self, sandbox: &SandboxId) {
        for link in self.links().await {
            if let Some(interests) = &link.interests {
                interests.lock().await.remove(sandbox);
            }
        }
    }

    /// Nothing waits for a role's word once it has gone.
    pub(crate) async fn leave(&self, link: &Arc<Link>) {
        self.links.lock().await.retain(|other| !Arc::ptr_eq(other, link));
        link.sender.lock().await.take();
        link.quiescing.lock().await.clear();
    }

    /// Finishes the calls that have begun, and leaves the others to the next host.
    pub(crate) async fn dismiss(&self) {
        let _ = timeout(LULL_TIMEOUT, drain::idle()).await;
        self.is_dismissed.store(true, Ordering::SeqCst);
        drain::idle().await;
        self.report(Report::Draining).await;
        tell(self.links().await, || FromHost::Leaving).await;
        drain::idle().await;
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        self.is_dismissed.load(Ordering::SeqCst)
    }

    /// Gives the gateway the sockets of a sandbox's slot, or tells it that there is none.
    pub(crate) async fn pass_sockets(&self, guest: &Guest) {
        for link in self.links().await {
            link.pass_sockets(guest).await;
        }
    }

    pub(crate) async fn guest_is_awake(&self, sandbox: &SandboxId) {
        self.awake.lock().await.insert(sandbox.clone());
        tell(self.concerned_with(sandbox).await, || FromHost::Awake { sandbox: sandbox.clone() }).await;
    }

    pub(crate) async fn guest_has_ended(&self, sandbox: &SandboxId) {
        self.awake.lock().await.remove(sandbox);
        tell(self.concerned_with(sandbox).await, || FromHost::Unwired { sandbox: sandbox.clone() }).await;
    }

    /// Returns when every role has reported the sandbox's use, and will send it nothing more without waking it.
    pub(crate) async fn quiesce(&self, sandbox: &SandboxId) {
        self.quiet_down(sandbox, false).await;
    }

    /// The same, with more time for the requests that are under way, since they cannot go on afterwards.
    pub(crate) async fn quiesce_for_parting(&self, sandbox: &SandboxId) {
        self.quiet_down(sandbox, true).await;
    }

    async fn quiet_down(&self, sandbox: &SandboxId, is_migrating: bool) {
        self.awake.lock().await.remove(sandbox);
        let tag = self.next_tag.fetch_add(1, Ordering::Relaxed);
        join_all(
            self.concerned_with(sandbox).await.iter().map(|link| link.quiesce(tag, sandbox, is_migrating)),
        )
        .await;
    }

    async fn concerned_with(&self, sandbox: &SandboxId) -> Vec<Arc<Link>> {
        let mut concerned = Vec::new();
        for link in self.links().await {
            let is_concerned = match &link.interests {
                Some(interests) => interests.lock().await.contains(sandbox),
                None => true,
            };
            concerned.extend(is_concerned.then_some(link));
        }
        concerned
    }

    async fn links(&self) -> Vec<Arc<Link>> {
        self.links.lock().await.clone()
    }
}

impl Link {
    pub(crate) async fn pass_sockets(&self, guest: &Guest) {
        if self.role != Role::Gateway {
            return;
        }
        let (mut gateway, sandbox) = (self.sender.lock().await, guest.id.clone());
        match guest.slot().map(|slot| slot.sockets()) {
            Some(Ok(sockets)) => _ = send(&mut gateway, FromHost::Wired { sandbox }, sockets).await,
            Some(Err(_)) => _ = gateway.take().inspect(Sender::hang_up),
            None => _ = send(&mut gateway, FromHost::Unwired { sandbox }, Vec::new()).await,
        }
    }

    pub(crate) async fn is_quiet(&self, tag: u64) {
        self.quiescing.lock().await.remove(&tag);
    }

    async fn quiesce(&self, tag: u64, sandbox: &SandboxId, is_migrating: bool) {
        let (quiet, is_quiet) = oneshot::channel();
        self.quiescing.lock().await.insert(tag, quiet);
        let message = FromHost::Quiesce { tag, sandbox: sandbox.clone(), is_migrating };
        let time_limit = if is_migrating { TIMEOUT + MIGRATION_DRAIN_TIMEOUT } else { TIMEOUT };
        let is_asked = send(&mut *self.sender.lock().await, message, Vec::new()).await;
        if is_asked && timeout(time_limit, is_quiet).await.is_err() {
            self.sender.lock().await.take().inspect(Sender::hang_up);
        }
        self.is_quiet(tag).await;
    }
}

async fn tell(links: Vec<Arc<Link>>, message: impl Fn() -> FromHost) {
    for link in links {
        send(&mut *link.sender.lock().await, message(), Vec::new()).await;
    }
}

/// Hangs up on a role that does not take it, which is how that learns that it has missed something.
async fn send(role: &mut Option<Sender<FromHost>>, message: FromHost, descriptors: Vec<OwnedFd>) -> bool {
    let Some(sender) = role else { return false };
    if !matches!(timeout(TIMEOUT, sender.send_with(message, descriptors)).await, Ok(Ok(()))) {
        sender.hang_up();
        *role = None;
    }
    role.is_some()
}
