//! The actor of a sandbox: one task that feeds events to the lifecycle state machine and executes its
//! effects.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use porthole_config::lifecycle::{ActivityKind, State, Status};
use porthole_runtime::{drain, metrics};
use porthole_wire::host::{ActivityKinds, Refusal};
use porthole_wire::migration::MigrationSide;
use porthole_wire::watch::Report;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use crate::error::{Error, ErrorKind, Result};
use crate::lifecycle::{Action, Command, Effect, Event, Lifecycle, View};
use crate::migration::{self, archiving};
use crate::resources::cpu::CpuSampler;
use crate::sandbox::{Location, Sandbox, actions};

const QUEUED_EVENTS: usize = 64;
/// The time of last use is written to disk only when it has advanced by this much.
const USE_PRECISION: Duration = Duration::from_millis(200);
/// Deadlines are wall-clock times, and the clock may be changed while the actor sleeps.
const MAX_SLEEP: Duration = Duration::from_secs(60);
const MAX_WAITING_DIALS: usize = 1024;
/// Each connection attempt costs the host a descriptor for as long as the guest chooses to stall.
const MAX_CONNECTING_DIALS: usize = 32;

type ReplyTo = oneshot::Sender<Result<(), Refusal>>;

/// Sends commands to a sandbox's actor, and reads the state that the actor publishes.
#[derive(Clone)]
pub(crate) struct SandboxHandle {
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) view: watch::Receiver<View>,
    pub(crate) dials: Arc<DialLimits>,
    events: mpsc::Sender<Event<ReplyTo>>,
    /// The bits of the [`ActivityKinds`] that the actor will record before it handles its next event.
    activity: Arc<AtomicU8>,
}

/// Bounds the dials to one sandbox.
pub(crate) struct DialLimits {
    pub(crate) waiting: Semaphore,
    pub(crate) connecting: Semaphore,
}

impl SandboxHandle {
    pub(crate) async fn spawn(sandbox: Sandbox, status: Status) -> Self {
        let lifecycle = Lifecycle::new(status, sandbox.saved_idleness().await, Timestamp::now());
        let (sandbox, activity) = (Arc::new(sandbox), Arc::default());
        let ((events, inbox), (published, view)) =
            (mpsc::channel(QUEUED_EVENTS), watch::channel(lifecycle.view()));
        // An undecided migration goes first in the queue, so that no command can start the guest meanwhile.
        if let Location::Migrating(migration_id) = sandbox.location.borrow().clone() {
            let _ = events.try_send(Event::Command(Command::Migrate(migration_id), oneshot::channel().0));
        }
        let actor = Actor {
            sandbox: Arc::clone(&sandbox),
            activity: Arc::clone(&activity),
            saved_use: Timestamp::MIN,
            cpu: CpuSampler::default(),
            lifecycle,
            published,
        };
        tokio::spawn(actor.run(inbox));
        let dials = DialLimits {
            waiting: Semaphore::new(MAX_WAITING_DIALS),
            connecting: Semaphore::new(MAX_CONNECTING_DIALS),
        };
        Self { sandbox, view, dials: Arc::new(dials), events, activity }
    }

    pub(crate) async fn command(&self, command: Command) -> Result<(), Refusal> {
        self.request(|reply_to| Event::Command(command, reply_to)).await
    }

    /// Sends an event that has a reply, and waits for the reply.
    pub(crate) async fn request(&self, event: impl FnOnce(ReplyTo) -> Event<ReplyTo>) -> Result<(), Refusal> {
        let (reply_to, reply) = oneshot::channel();
        self.send(event(reply_to)).await;
        reply.await.map_err(|_| Refusal::NoSandbox)?
    }

    pub(crate) async fn send(&self, event: Event<ReplyTo>) {
        let _ = self.events.send(event).await;
    }

    /// Never blocks, so that a busy actor does not delay the activity reports of other sandboxes.
    pub(crate) fn record_activity(&self, ActivityKinds(activity): ActivityKinds) {
        self.activity.fetch_or(activity, Ordering::SeqCst);
        let _ = self.events.try_send(Event::Tick);
    }

    /// Whether this is the only handle and the inbox is empty, so that no command can be on its way.
    pub(crate) fn is_unused(&self) -> bool {
        self.events.strong_count() == 1 && self.events.capacity() == QUEUED_EVENTS
    }

    /// Drops the last handle, and waits for the actor to exit.
    pub(crate) async fn shut_down(self) -> Arc<Sandbox> {
        let Self { sandbox, mut view, events, .. } = self;
        drop(events);
        while view.changed().await.is_ok() {}
        sandbox
    }

    pub(crate) fn state(&self) -> State {
        self.view.borrow().status.state
    }

    pub(crate) fn status_report(&self) -> Report {
        Report::Status {
            id: self.sandbox.guest.id.clone(),
            status: self.view.borrow().status.clone(),
            at: Timestamp::now(),
        }
    }
}

struct Actor {
    sandbox: Arc<Sandbox>,
    lifecycle: Lifecycle<ReplyTo>,
    published: watch::Sender<View>,
    activity: Arc<AtomicU8>,
    cpu: CpuSampler,
    saved_use: Timestamp,
}

type PendingEvent = Pin<Box<dyn Future<Output = Event<ReplyTo>> + Send>>;

impl Actor {
    async fn run(mut self, mut inbox: mpsc::Receiver<Event<ReplyTo>>) {
        if self.state() == State::Running {
            self.sandbox.host.notifier.notify_awake(&self.sandbox.guest.id).await;
        }
        // Resolves when the running action ends or, between actions, when the guest exits.
        let mut next = self.watch_for_exit();
        while !self.lifecycle.is_deleted() {
            let (event, has_resolved) = tokio::select! {
                biased;
                event = &mut next => (event, true),
                event = inbox.recv() => match event {
                    Some(event) => (event, false),
                    None => return,
                },
                () = sleep_for(self.time_to_next_tick()) => (Event::Tick, false),
            };
            match self.handle(event).await {
                Some(action) => next = self.spawn_action(action),
                None if has_resolved => next = self.watch_for_exit(),
                None => {}
            }
        }
    }

    async fn handle(&mut self, event: Event<ReplyTo>) -> Option<Action> {
        let (now, is_lease) = (Timestamp::now(), matches!(event, Event::Lease { .. }));
        self.collect_activity(now);
        if matches!(event, Event::Command(..)) {
            self.sandbox.command_received.notify_waiters();
        }
        if matches!(event, Event::Finished(_)) && self.state() == State::Starting {
            self.lifecycle.note_launch(self.sandbox.saved_status().await);
        }
        let effects = self.lifecycle.handle(event, now);
        let (sandbox, status) = (&self.sandbox, self.lifecycle.status());
        let (id, notifier) = (&sandbox.guest.id, &sandbox.host.notifier);

        // Publish and report before replying, so that the caller's next request sees the new status.
        let before = self.published.send_replace(self.lifecycle.view()).status;
        let reached = effects.iter().filter_map(|effect| match effect {
            Effect::Reached(status) => Some(status),
            _ => None,
        });
        // `Resuming` is over at once unless a hook does the work, and reporting it would only slow the wake.
        let has_changed = before != *status;
        let should_report = has_changed && (status.state != State::Resuming || sandbox.is_external);
        for status in Vec::from_iter(reached.chain(should_report.then_some(status)).cloned()) {
            notifier.report(Report::Status { id: id.clone(), status, at: now }).await;
        }
        if status.state == State::Running && before.state != State::Running {
            notifier.notify_awake(id).await;
        }
        if is_lease {
            sandbox.update_record(|record| record.leases = self.lifecycle.idleness().leases().into()).await;
        }
        let is_settled = status.state.is_settled() && !self.lifecycle.is_deleted();
        // Save a settled state before replying. `Running` is saved lazily by `persist` instead: a visitor may be
        // waiting, and a restarted host can detect a running guest.
        if has_changed && is_settled && status.state != State::Running {
            sandbox.update_record(|record| record.status = status.clone()).await;
        }

        let mut next = None;
        for effect in effects {
            match effect {
                Effect::Reply(reply_to, reply) => drop(reply_to.send(reply)),
                Effect::Reached(_) => {}
                Effect::Perform(action) => next = Some(action),
                Effect::Expire(cause) => {
                    let sleep = self.lifecycle.idleness().rules().sleep;
                    notifier.report(Report::Expired { id: id.clone(), cause, sleep }).await;
                }
            }
        }
        if is_settled {
            self.persist(has_changed).await;
        }
        next
    }

    fn collect_activity(&mut self, now: Timestamp) {
        self.lifecycle.record_activity(ActivityKinds(self.activity.swap(0, Ordering::SeqCst)), now);
        match self.busy_cpu() {
            Some(percent) if self.cpu.exceeds(percent, &self.sandbox.guest.cgroup) => {
                self.lifecycle.record_activity(ActivityKind::Cpu.into(), now)
            }
            Some(_) => {}
            None => self.cpu = CpuSampler::default(),
        }
    }

    /// The CPU percentage that counts as use, or `None` if CPU use is not being measured.
    fn busy_cpu(&self) -> Option<u16> {
        Some(self.lifecycle.idleness().rules().sleep.busy_cpu)
            .filter(|percent| *percent > 0 && self.state() == State::Running && !self.sandbox.is_external)
    }

    fn time_to_next_tick(&self) -> Option<Duration> {
        let left = self.lifecycle.next_deadline().map(|deadline| deadline.duration_since(Timestamp::now()));
        let timer = left.map(|left| left.try_into().unwrap_or_default());
        timer.into_iter().chain(self.busy_cpu().map(|_| self.cpu.next_sample())).min()
    }

    /// Saves the time of last use and the status, for a restarted host.
    async fn persist(&mut self, has_changed: bool) {
        let idleness = self.lifecycle.idleness();
        if idleness.rules().sleep.has_idle_timers()
            && idleness.since() > self.saved_use + USE_PRECISION
            && self.sandbox.save_last_use(idleness.since()).is_ok()
        {
            self.saved_use = idleness.since();
        }
        if has_changed {
            self.sandbox.update_record_lazily(|record| record.status = self.lifecycle.status().clone()).await;
        }
    }

    fn state(&self) -> State {
        self.lifecycle.status().state
    }

    fn spawn_action(&self, action: Action) -> PendingEvent {
        let sandbox = Arc::clone(&self.sandbox);
        let task = tokio::spawn(drain::as_work(async move {
            let side = sandbox.definition().await.migration.map(|migration| migration.side);
            let is_destination = side == Some(MigrationSide::Destination);
            let is_migration = matches!(action, Action::Migrate(..));
            match execute_with_metrics(&sandbox, action).await {
                Ok(()) if is_migration => {
                    let idleness =
                        if is_destination { Some(sandbox.saved_idleness().await.into()) } else { None };
                    Event::Migrated(sandbox.saved_status().await, idleness)
                }
                outcome => Event::Finished(outcome.map_err(Refusal::from)),
            }
        }));
        Box::pin(async { task.await.unwrap_or_else(|panic| Event::Finished(Err(Error::from(panic).into()))) })
    }

    fn watch_for_exit(&self) -> PendingEvent {
        let sandbox = Arc::clone(&self.sandbox);
        let has_processes = match self.state() {
            _ if sandbox.is_external => false,
            State::Hibernated => sandbox.guest.cgroup.is_populated(),
            state => matches!(state, State::Running | State::Paused),
        };
        Box::pin(async move {
            if has_processes {
                match sandbox.guest.wait_for_exit().await {
                    Ok(exit) => {
                        tracing::info!(sandbox = %sandbox.guest.id, ?exit, "the guest has ended by itself");
                        return Event::Exited(exit);
                    }
                    Err(error) => {
                        tracing::warn!(sandbox = %sandbox.guest.id, %error, "cannot watch the sandbox's cgroup")
                    }
                }
            }
            std::future::pending().await
        })
    }
}

async fn execute(sandbox: &Sandbox, action: Action) -> Result<()> {
    let definition = sandbox.definition().await;
    match action {
        Action::Migrate(migration_id, before) => {
            return migration::run(sandbox, &migration_id, before, &definition).await;
        }
        Action::Start | Action::Restore | Action::Stop => archiving::fetch_if_archived(sandbox).await?,
        _ => {}
    }
    actions::perform(sandbox, action, &definition).await
}

async fn execute_with_metrics(sandbox: &Sandbox, action: Action) -> Result<()> {
    let began = Instant::now();
    let wakes_from = [Action::Resume, Action::Restore, Action::Start].iter().position(|wake| *wake == action);
    let outcome = execute(sandbox, action).await;
    match (&outcome, wakes_from) {
        (Ok(()), Some(state)) => metrics::WAKES.time(state, began.elapsed()),
        (Ok(()), None) => {}
        // A successful migration ends with this refusal on its source.
        (Err(error), _) if error.kind == ErrorKind::Refused(Refusal::NoSandbox) => {}
        (Err(_), _) => metrics::FAILED_ACTIONS.add(0, 1),
    }
    outcome
}

async fn sleep_for(length: Option<Duration>) {
    match length {
        Some(length) => tokio::time::sleep(length.min(MAX_SLEEP)).await,
        None => std::future::pending().await,
    }
}
