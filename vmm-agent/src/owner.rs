//! The one task that owns a sandbox: it feeds the state machine and carries out what that decides.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use porthole_config::sandbox::{State, Status};
use porthole_wire::host::Refusal;
use porthole_wire::watch::Report;
use tokio::sync::{mpsc, oneshot, watch};

use crate::dial::Dials;
use crate::guest::Guest;
use crate::lifecycle::{Ask, Effect, Event, Lifecycle};

const QUEUED_ASKS: usize = 64;

type Asker = oneshot::Sender<Result<(), Refusal>>;

/// The way to a sandbox's owner.
#[derive(Clone)]
pub(crate) struct Sandbox {
    pub(crate) guest: Arc<Guest>,
    pub(crate) outlook: watch::Receiver<Outlook>,
    pub(crate) dials: Arc<Dials>,
    asks: mpsc::Sender<(Ask, Asker)>,
}

/// What the owner has last decided.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Outlook {
    pub(crate) status: Status,
    pub(crate) patient_until: Option<Instant>,
}

impl Sandbox {
    pub(crate) fn spawn_owner(guest: Guest, status: Status) -> Self {
        let guest = Arc::new(guest);
        let (asks, asked) = mpsc::channel(QUEUED_ASKS);
        let (published, outlook) = watch::channel(Outlook { status: status.clone(), patient_until: None });
        tokio::spawn(own(Arc::clone(&guest), Lifecycle::new(status), asked, published));
        Self { guest, outlook, dials: Arc::default(), asks }
    }

    pub(crate) async fn ask(&self, ask: Ask) -> Result<(), Refusal> {
        let (asker, answer) = oneshot::channel();
        self.asks.send((ask, asker)).await.map_err(|_| Refusal::NoSandbox)?;
        answer.await.map_err(|_| Refusal::NoSandbox)?
    }

    pub(crate) fn report(&self) -> Report {
        Report::Status { id: self.guest.id.clone(), status: self.outlook.borrow().status.clone() }
    }
}

async fn own(
    guest: Arc<Guest>,
    mut lifecycle: Lifecycle<Asker>,
    mut asked: mpsc::Receiver<(Ask, Asker)>,
    published: watch::Sender<Outlook>,
) {
    // The action under way or, between actions, the wait for the guest to vanish.
    let mut next: Pin<Box<dyn Future<Output = Event<Asker>> + Send>> =
        Box::pin(vanishing(&guest, lifecycle.status().state));
    while !lifecycle.is_deleted() {
        let (event, mut is_idle) = tokio::select! {
            event = &mut next => (event, true),
            ask = asked.recv() => match ask {
                Some((ask, asker)) => (Event::Asked(ask, asker), false),
                None => return,
            },
        };
        let effects = lifecycle.handle(event, Instant::now());

        // Reported before anyone is answered, so that what they ask control next is already true.
        let outlook =
            Outlook { status: lifecycle.status().clone(), patient_until: lifecycle.patient_until() };
        if *published.borrow() != outlook {
            published.send_replace(outlook);
            guest
                .site
                .audience
                .report(Report::Status { id: guest.id.clone(), status: lifecycle.status().clone() })
                .await;
        }
        for effect in effects {
            match effect {
                Effect::Answer(asker, answer) => drop(asker.send(answer)),
                Effect::Perform(action) => {
                    let guest = &guest;
                    next = Box::pin(async move {
                        Event::Finished(guest.perform(action).await.map_err(|error| format!("{error:#}")))
                    });
                    is_idle = false;
                }
            }
        }
        if is_idle && !lifecycle.is_deleted() {
            guest.remember(lifecycle.status()).await;
            next = Box::pin(vanishing(&guest, lifecycle.status().state));
        }
    }
}

async fn vanishing(guest: &Guest, state: State) -> Event<Asker> {
    if matches!(state, State::Running | State::Paused) {
        match guest.cgroup.emptied().await {
            Ok(()) => return Event::Vanished,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Event::Vanished,
            Err(error) => tracing::warn!(sandbox = %guest.id, %error, "cannot watch the sandbox's cgroup"),
        }
    }
    std::future::pending().await
}
