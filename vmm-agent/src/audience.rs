//! Tells the other roles what happens to sandboxes. A role that is away catches up when it returns.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use porthole_config::SandboxId;
use porthole_wire::Role;
use porthole_wire::channel::{Closed, Sender};
use porthole_wire::host::FromHost;
use porthole_wire::watch::Report;
use tokio::sync::{Mutex, oneshot};
use tokio::time::timeout;

use crate::guest::Guest;
use crate::owner::Sandbox;

/// How long another role may hold up a sandbox before it is hung up on.
const PATIENCE: Duration = Duration::from_secs(3);
/// Changes of state that are kept for control while it is away. Past this, the oldest go.
const MAX_MISSED: usize = 65_536;

/// Each lock is held while sending, so that no old news overtakes newer.
#[derive(Default)]
pub(crate) struct Audience {
    reports: Mutex<Reports>,
    control: Link,
    edge: Link,
    gateway: Link,
    awake: Mutex<HashSet<SandboxId>>,
    next_tag: AtomicU64,
    quiescing: Mutex<HashMap<u64, (Role, oneshot::Sender<()>)>>,
}

/// The way back along control's watch stream.
#[derive(Default)]
struct Reports {
    control: Option<Sender<Report>>,
    missed: VecDeque<Report>,
}

/// A role's connection to the host's socket.
#[derive(Default)]
struct Link(Mutex<Option<Sender<FromHost>>>);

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
        }
        Ok(())
    }

    pub(crate) async fn report(&self, report: Report) {
        let mut reports = self.reports.lock().await;
        if let Some(control) = &reports.control {
            if matches!(timeout(PATIENCE, control.send(report.clone())).await, Ok(Ok(()))) {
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

    pub(crate) async fn role_is_back(&self, role: Role, newcomer: &Sender<FromHost>) {
        let Some((_, link)) = self.links().into_iter().find(|(other, _)| *other == role) else { return };
        let mut current = link.0.lock().await;
        current.replace(newcomer.clone()).inspect(Sender::hang_up);
        let awake = self.awake.lock().await.clone();
        for sandbox in awake {
            send(&mut current, FromHost::Awake { sandbox }, Vec::new()).await;
        }
    }

    /// Nothing waits for a role's word once it has gone.
    pub(crate) async fn role_has_left(&self, role: Role) {
        self.quiescing.lock().await.retain(|_, (asked, _)| *asked != role);
    }

    /// Gives the gateway the sockets of a sandbox's slot, or tells it that there is none.
    pub(crate) async fn pass_sockets(&self, guest: &Guest) {
        let (mut gateway, sandbox) = (self.gateway.0.lock().await, guest.id.clone());
        match guest.slot().map(|slot| slot.sockets()) {
            Some(Ok(sockets)) => _ = send(&mut gateway, FromHost::Wired { sandbox }, sockets).await,
            Some(Err(_)) => _ = gateway.take().inspect(Sender::hang_up),
            None => _ = send(&mut gateway, FromHost::Unwired { sandbox }, Vec::new()).await,
        }
    }

    pub(crate) async fn guest_is_awake(&self, sandbox: &SandboxId) {
        self.awake.lock().await.insert(sandbox.clone());
        self.tell_all(|| FromHost::Awake { sandbox: sandbox.clone() }).await;
    }

    pub(crate) async fn guest_has_ended(&self, sandbox: &SandboxId) {
        self.awake.lock().await.remove(sandbox);
        self.tell_all(|| FromHost::Unwired { sandbox: sandbox.clone() }).await;
    }

    /// Returns when every role has reported the sandbox's use, and will send it nothing more without waking it.
    pub(crate) async fn quiesce(&self, sandbox: &SandboxId) {
        self.awake.lock().await.remove(sandbox);
        let quiesce = async |(role, link): (Role, &Link)| {
            let (tag, (quiet, is_quiet)) =
                (self.next_tag.fetch_add(1, Ordering::Relaxed), oneshot::channel());
            self.quiescing.lock().await.insert(tag, (role, quiet));
            let asked = send(
                &mut *link.0.lock().await,
                FromHost::Quiesce { tag, sandbox: sandbox.clone() },
                Vec::new(),
            )
            .await;
            if asked && timeout(PATIENCE, is_quiet).await.is_err() {
                link.0.lock().await.take().inspect(Sender::hang_up);
            }
            self.quiescing.lock().await.remove(&tag);
        };
        let [control, edge, gateway] = self.links();
        tokio::join!(quiesce(control), quiesce(edge), quiesce(gateway));
    }

    pub(crate) async fn role_is_quiet(&self, role: Role, tag: u64) {
        let mut quiescing = self.quiescing.lock().await;
        if quiescing.get(&tag).is_some_and(|(asked, _)| *asked == role) {
            quiescing.remove(&tag);
        }
    }

    async fn tell_all(&self, message: impl Fn() -> FromHost) {
        for (_, link) in self.links() {
            send(&mut *link.0.lock().await, message(), Vec::new()).await;
        }
    }

    fn links(&self) -> [(Role, &Link); 3] {
        [(Role::Control, &self.control), (Role::Edge, &self.edge), (Role::Gateway, &self.gateway)]
    }
}

/// Hangs up on a role that does not take it, which is how that learns that it has missed something.
async fn send(role: &mut Option<Sender<FromHost>>, message: FromHost, descriptors: Vec<OwnedFd>) -> bool {
    let Some(sender) = role else { return false };
    if !matches!(timeout(PATIENCE, sender.send_with(message, descriptors)).await, Ok(Ok(()))) {
        sender.hang_up();
        *role = None;
    }
    role.is_some()
}
