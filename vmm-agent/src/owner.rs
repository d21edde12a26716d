//! The one task that owns a sandbox: it feeds the state machine and carries out what that decides.

use std::io::ErrorKind;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use porthole_config::lifecycle::{State, Status, Use};
use porthole_runtime::{drain, metrics};
use porthole_wire::host::{Refusal, Uses};
use porthole_wire::migration::MigrationSide;
use porthole_wire::watch::Report;
use tokio::sync::{mpsc, oneshot, watch};

use crate::cpu::CpuMeter;
use crate::dial::Dials;
use crate::guest::{Fate, Guest};
use crate::lifecycle::{Action, Ask, Effect, Event, Idleness, Lifecycle};

const QUEUED_EVENTS: usize = 64;
/// Of the last use, as it is kept for a restart.
const USE_PRECISION: Duration = Duration::from_millis(200);
/// Timers go by the wall clock, which may be set while the task sleeps.
const LONGEST_NAP: Duration = Duration::from_secs(60);

type Asker = oneshot::Sender<Result<(), Refusal>>;

/// The way to a sandbox's owner.
#[derive(Clone)]
pub(crate) struct Sandbox {
    pub(crate) guest: Arc<Guest>,
    pub(crate) outlook: watch::Receiver<Outlook>,
    pub(crate) dials: Arc<Dials>,
    events: mpsc::Sender<Event<Asker>>,
    /// The [`Uses`] that the owner will take in before its next event.
    uses: Arc<AtomicU8>,
}

/// What the owner has last decided.
#[derive(Debug, Clone)]
pub(crate) struct Outlook {
    pub(crate) status: Status,
    pub(crate) idleness: Idleness,
    pub(crate) patient_until: Option<Timestamp>,
    pub(crate) alarm: Option<Timestamp>,
}

impl Sandbox {
    pub(crate) async fn spawn_owner(guest: Guest, status: Status) -> Self {
        let lifecycle = Lifecycle::new(status, guest.recall_idleness().await, Timestamp::now());
        let (guest, uses) = (Arc::new(guest), Arc::default());
        let ((events, inbox), (published, outlook)) =
            (mpsc::channel(QUEUED_EVENTS), watch::channel(Outlook::of(&lifecycle)));
        // Before anything else can be asked of it.
        if let Fate::Undecided(migration_id) = guest.fate.borrow().clone() {
            let _ = events.try_send(Event::Asked(Ask::Travel(migration_id), oneshot::channel().0));
        }
        let owner = Owner {
            guest: Arc::clone(&guest),
            uses: Arc::clone(&uses),
            remembered_use: Timestamp::MIN,
            cpu: CpuMeter::default(),
            lifecycle,
            published,
        };
        tokio::spawn(owner.run(inbox));
        Self { guest, outlook, dials: Arc::default(), events, uses }
    }

    pub(crate) async fn ask(&self, ask: Ask) -> Result<(), Refusal> {
        self.put(|asker| Event::Asked(ask, asker)).await
    }

    /// Tells an event that has an answer.
    pub(crate) async fn put(&self, event: impl FnOnce(Asker) -> Event<Asker>) -> Result<(), Refusal> {
        let (asker, answer) = oneshot::channel();
        self.tell(event(asker)).await;
        answer.await.map_err(|_| Refusal::NoSandbox)?
    }

    pub(crate) async fn tell(&self, event: Event<Asker>) {
        let _ = self.events.send(event).await;
    }

    /// Never waits, so that one busy owner holds up no report of the others.
    pub(crate) fn note(&self, Uses(uses): Uses) {
        self.uses.fetch_or(uses, Ordering::SeqCst);
        let _ = self.events.try_send(Event::Tick);
    }

    /// Whether this is the only way to it, so that nobody can be asking anything.
    pub(crate) fn is_unattended(&self) -> bool {
        self.events.strong_count() == 1 && self.events.capacity() == QUEUED_EVENTS
    }

    /// For the last way to it. Returns when its owner has ended.
    pub(crate) async fn dismiss(self) -> Arc<Guest> {
        let Self { guest, mut outlook, events, .. } = self;
        drop(events);
        while outlook.changed().await.is_ok() {}
        guest
    }

    pub(crate) fn state(&self) -> State {
        self.outlook.borrow().status.state
    }

    pub(crate) fn report(&self) -> Report {
        Report::Status {
            id: self.guest.id.clone(),
            status: self.outlook.borrow().status.clone(),
            at: Timestamp::now(),
        }
    }
}

impl Outlook {
    fn of(lifecycle: &Lifecycle<Asker>) -> Self {
        Self {
            status: lifecycle.status().clone(),
            idleness: lifecycle.idleness().clone(),
            patient_until: lifecycle.patient_until(),
            alarm: lifecycle.alarm(),
        }
    }
}

struct Owner {
    guest: Arc<Guest>,
    lifecycle: Lifecycle<Asker>,
    published: watch::Sender<Outlook>,
    uses: Arc<AtomicU8>,
    cpu: CpuMeter,
    remembered_use: Timestamp,
}

type Next = Pin<Box<dyn Future<Output = Event<Asker>> + Send>>;

impl Owner {
    async fn run(mut self, mut inbox: mpsc::Receiver<Event<Asker>>) {
        if self.state() == State::Running {
            self.guest.site.audience.guest_is_awake(&self.guest.id).await;
        }
        // The action under way or, between actions, the wait for the guest to vanish.
        let mut next = self.vanishing();
        while !self.lifecycle.is_deleted() {
            let (event, is_spent) = tokio::select! {
                biased;
                event = &mut next => (event, true),
                event = inbox.recv() => match event {
                    Some(event) => (event, false),
                    None => return,
                },
                () = nap(self.alarm()) => (Event::Tick, false),
            };
            match self.handle(event).await {
                Some(action) => next = self.performing(action),
                None if is_spent => next = self.vanishing(),
                None => {}
            }
        }
    }

    async fn handle(&mut self, event: Event<Asker>) -> Option<Action> {
        let (now, is_lease) = (Timestamp::now(), matches!(event, Event::Leased { .. }));
        self.take_in_uses(now);
        if matches!(event, Event::Asked(..)) {
            self.guest.is_wanted.notify_waiters();
        }
        if matches!(event, Event::Finished(_)) && self.state() == State::Starting {
            self.lifecycle.set_limits(self.guest.recall_status().await.limits);
        }
        let effects = self.lifecycle.handle(event, now);
        let (guest, status) = (&self.guest, self.lifecycle.status());

        // All this comes before any answer, so that what the asker does next finds it true.
        let before = self.published.send_replace(Outlook::of(&self.lifecycle)).status;
        let passed = effects.iter().filter_map(|effect| match effect {
            Effect::Passed(status) => Some(status),
            _ => None,
        });
        // Any but a hook's resume is over at once, and storing that it has begun would only slow it.
        let is_news = before != *status && (status.state != State::Resuming || guest.is_external);
        for status in Vec::from_iter(passed.chain(is_news.then_some(status)).cloned()) {
            guest.site.audience.report(Report::Status { id: guest.id.clone(), status, at: now }).await;
        }
        if status.state == State::Running && before.state != State::Running {
            guest.site.audience.guest_is_awake(&guest.id).await;
        }
        if is_lease {
            guest.amend(|record| record.leases = self.lifecycle.idleness().leases().into()).await;
        }
        // Only a wake has a visitor waiting, and can do without being on disk first.
        if before != *status
            && status.state.is_settled()
            && status.state != State::Running
            && !self.lifecycle.is_deleted()
        {
            guest.amend(|record| record.status = status.clone()).await;
        }

        let mut next = None;
        for effect in effects {
            match effect {
                Effect::Answer(asker, answer) => drop(asker.send(answer)),
                Effect::Passed(_) => {}
                Effect::Perform(action) => next = Some(action),
                Effect::Expire(cause) => {
                    let sleep = self.lifecycle.idleness().rules().sleep;
                    guest.site.audience.report(Report::Expired { id: guest.id.clone(), cause, sleep }).await;
                }
            }
        }
        if status.state.is_settled() && !self.lifecycle.is_deleted() {
            self.remember(before != *status).await;
        }
        next
    }

    fn take_in_uses(&mut self, now: Timestamp) {
        self.lifecycle.note(Uses(self.uses.swap(0, Ordering::SeqCst)), now);
        match self.busy_cpu() {
            Some(percent) if self.cpu.exceeds(percent, &self.guest.cgroup) => {
                self.lifecycle.note(Use::Cpu.into(), now)
            }
            Some(_) => {}
            None => self.cpu = CpuMeter::default(),
        }
    }

    /// `None` where computing does not count.
    fn busy_cpu(&self) -> Option<u16> {
        Some(self.lifecycle.idleness().rules().sleep.busy_cpu)
            .filter(|percent| *percent > 0 && self.state() == State::Running && !self.guest.is_external)
    }

    fn alarm(&self) -> Option<Duration> {
        let timer = self
            .lifecycle
            .alarm()
            .map(|alarm| alarm.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        timer.into_iter().chain(self.busy_cpu().map(|_| self.cpu.next_reading())).min()
    }

    async fn remember(&mut self, has_changed: bool) {
        let idleness = self.lifecycle.idleness();
        if idleness.rules().sleep.has_idle_timers()
            && idleness.since() > self.remembered_use + USE_PRECISION
            && self.guest.remember_use(idleness.since()).is_ok()
        {
            self.remembered_use = idleness.since();
        }
        if has_changed {
            self.guest.amend_soon(|record| record.status = self.lifecycle.status().clone()).await;
        }
    }

    fn state(&self) -> State {
        self.lifecycle.status().state
    }

    fn performing(&self, action: Action) -> Next {
        let guest = Arc::clone(&self.guest);
        let task = tokio::spawn(drain::as_work(async move {
            let is_arrival = guest
                .definition()
                .await
                .migration
                .is_some_and(|migration| migration.side == MigrationSide::Arrival);
            let is_travel = matches!(action, Action::Travel(..));
            match metered(&guest, action).await {
                Ok(()) if is_travel => {
                    let idleness = if is_arrival { Some(guest.recall_idleness().await.into()) } else { None };
                    Event::Travelled(guest.recall_status().await, idleness)
                }
                outcome => Event::Finished(outcome.map_err(refusal)),
            }
        }));
        Box::pin(async { task.await.unwrap_or_else(|panic| Event::Finished(Err(refusal(panic.into())))) })
    }

    fn vanishing(&self) -> Next {
        let guest = Arc::clone(&self.guest);
        let has_processes = match self.state() {
            _ if guest.is_external => false,
            State::Hibernated => guest.cgroup.is_populated(),
            state => matches!(state, State::Running | State::Paused),
        };
        Box::pin(async move {
            if has_processes {
                match guest.cgroup.emptied().await {
                    Ok(()) => return Event::Vanished,
                    Err(error) if error.kind() == ErrorKind::NotFound => return Event::Vanished,
                    Err(error) => {
                        tracing::warn!(sandbox = %guest.id, %error, "cannot watch the sandbox's cgroup")
                    }
                }
            }
            std::future::pending().await
        })
    }
}

async fn metered(guest: &Guest, action: Action) -> anyhow::Result<()> {
    let (began, wakes_from) = (
        Instant::now(),
        [Action::Resume, Action::Restore, Action::Start].iter().position(|wake| *wake == action),
    );
    let outcome = guest.perform(action).await;
    match (&outcome, wakes_from) {
        (Ok(()), Some(state)) => metrics::WAKES.time(state, began.elapsed()),
        (Ok(()), None) => {}
        (Err(error), _) if error.downcast_ref() == Some(&Refusal::NoSandbox) => {}
        (Err(_), _) => metrics::FAILED_ACTIONS.add(0, 1),
    }
    outcome
}

async fn nap(length: Option<Duration>) {
    match length {
        Some(length) => tokio::time::sleep(length.min(LONGEST_NAP)).await,
        None => std::future::pending().await,
    }
}

pub(crate) fn refusal(error: anyhow::Error) -> Refusal {
    let is_disk_full = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
        .any(|error| error.kind() == ErrorKind::StorageFull);
    error.downcast().unwrap_or_else(|error| match is_disk_full {
        true => Refusal::DiskFull(format!("{error:#}")),
        false => Refusal::Failed(format!("{error:#}")),
    })
}
