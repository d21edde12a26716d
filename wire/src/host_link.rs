//! A role's standing connection to the host, which carries any number of calls at once.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use porthole_config::SandboxId;
use tokio::net::TcpStream;
use tokio::sync::{oneshot, watch};

use crate::Role;
use crate::channel::{self, Closed, Sender};
use crate::host::{Answer, FromHost, Refusal, Request, ToHost};
use crate::pulse::{Pulse, Pulses};

/// Long enough for a host that died to be started again.
const ABSENCE_TOLERATED: Duration = Duration::from_secs(3);
/// Above the host's own deadlines, so that this one passes only when the host hangs.
const CALL_TIMEOUT: Duration = Duration::from_secs(900);
/// How late the host may hear of a use, and so how late a timer may run out.
const REPORT_PAUSE: Duration = Duration::from_millis(250);

/// It reaches the host once [`HostLink::connect`] has been called.
#[derive(Clone, Default)]
pub struct HostLink {
    session: watch::Sender<Option<Arc<Session>>>,
    pub(crate) pulses: Arc<Pulses>,
}

/// What the host says unasked. Notices are handled in order with the replies to calls.
pub enum Notice {
    /// The host waits, though not for long, until `quiet` is dropped.
    Quiesce {
        sandbox: SandboxId,
        quiet: oneshot::Sender<()>,
    },
    Wired {
        sandbox: SandboxId,
        sockets: Vec<OwnedFd>,
    },
    Unwired {
        sandbox: SandboxId,
    },
    /// Notices may have been missed. Every slot is announced again when the host is back.
    Lost,
}

type Outcome = Result<(Answer, Vec<OwnedFd>), Refusal>;

struct Session {
    sender: Sender<ToHost>,
    next_tag: AtomicU64,
    /// `None` once the session is over.
    waiting: Mutex<Option<HashMap<u64, oneshot::Sender<Outcome>>>>,
    /// Whether the calls that are left may be put to the next host.
    is_handed_on: AtomicBool,
    /// Held from taking news to sending it, so that nothing overtakes it.
    reporting: tokio::sync::Mutex<()>,
}

impl HostLink {
    /// Connects in the background, and again whenever the host has been away.
    pub fn connect(&self, mut notify: impl FnMut(Notice) + Send + 'static) {
        let Self { session: current, pulses } = self.clone();
        tokio::spawn(async move {
            loop {
                let (sender, mut receiver) = channel::connect(Role::Host).await;
                let session = Arc::new(Session {
                    sender,
                    next_tag: AtomicU64::new(0),
                    waiting: Mutex::new(Some(HashMap::new())),
                    is_handed_on: AtomicBool::new(false),
                    reporting: Default::default(),
                });
                current.send_replace(Some(Arc::clone(&session)));
                let listen = async {
                    while let Some((message, descriptors)) = receiver.receive().await {
                        session.dispatch(message, descriptors, &pulses).into_iter().for_each(&mut notify);
                    }
                };
                tokio::select! {
                    () = listen => {}
                    never = session.keep_reporting(&pulses) => never,
                }
                current.send_replace(None);
                session.waiting().take();
                pulses.doubt_all();
                notify(Notice::Lost);
                channel::pause_before_reconnecting().await;
            }
        });
    }

    /// It takes a lock that all sandboxes share, so keep the result.
    pub fn pulse(&self, sandbox: &SandboxId) -> Arc<Pulse> {
        self.pulses.of(sandbox, self)
    }

    pub async fn call(&self, sandbox: &SandboxId, request: Request) -> Result<Answer, Refusal> {
        self.exchange(sandbox, request).await.map(|(answer, _)| answer)
    }

    /// Makes a call that passes back a connection.
    pub async fn dial(&self, sandbox: &SandboxId, request: Request) -> Result<TcpStream, Refusal> {
        let descriptor = self.exchange(sandbox, request).await?.1.pop().ok_or(Refusal::HostUnavailable)?;
        TcpStream::from_std(descriptor.into()).map_err(|error| Refusal::Failed(error.to_string()))
    }

    async fn exchange(&self, sandbox: &SandboxId, request: Request) -> Outcome {
        let exchange = async {
            loop {
                let session = self.session().await.ok_or(Refusal::HostUnavailable)?;
                match session.call(sandbox.clone(), request.clone()).await {
                    None if session.is_handed_on.load(Ordering::SeqCst) => {}
                    outcome => return outcome.unwrap_or(Err(Refusal::HostUnavailable)),
                }
            }
        };
        tokio::time::timeout(CALL_TIMEOUT, exchange).await.map_err(|_| Refusal::Timeout)?
    }

    async fn session(&self) -> Option<Arc<Session>> {
        let mut session = self.session.subscribe();
        let connected = tokio::time::timeout(ABSENCE_TOLERATED, session.wait_for(Option::is_some));
        connected.await.ok()?.ok()?.clone()
    }
}

impl Session {
    /// `None` if the session ends first.
    async fn call(&self, sandbox: SandboxId, request: Request) -> Option<Outcome> {
        let (tag, (reply, outcome)) = (self.next_tag.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.waiting().as_mut()?.insert(tag, reply);
        // If this fails, the host's last words are still to be read.
        let _ = self.sender.send(ToHost::Call { tag, sandbox, request }).await;
        outcome.await.ok()
    }

    fn dispatch(
        self: &Arc<Self>,
        message: FromHost,
        descriptors: Vec<OwnedFd>,
        pulses: &Arc<Pulses>,
    ) -> Option<Notice> {
        match message {
            FromHost::Reply { tag, result } => {
                let caller = self.waiting().as_mut()?.remove(&tag)?;
                let _ = caller.send(result.map(|answer| (answer, descriptors)));
                None
            }
            FromHost::Quiesce { tag, sandbox } => {
                pulses.set_asleep(&sandbox, true);
                let ((quiet, dropped), session, pulses) =
                    (oneshot::channel(), Arc::clone(self), Arc::clone(pulses));
                tokio::spawn(async move {
                    let _ = dropped.await;
                    session.report(&pulses).await?;
                    session.sender.send(ToHost::Quiet { tag }).await
                });
                Some(Notice::Quiesce { sandbox, quiet })
            }
            FromHost::Awake { sandbox } => {
                pulses.set_asleep(&sandbox, false);
                None
            }
            FromHost::Leaving => {
                self.is_handed_on.store(true, Ordering::SeqCst);
                None
            }
            FromHost::Wired { sandbox } => Some(Notice::Wired { sandbox, sockets: descriptors }),
            FromHost::Unwired { sandbox } => {
                pulses.set_asleep(&sandbox, true);
                Some(Notice::Unwired { sandbox })
            }
        }
    }

    async fn keep_reporting(&self, pulses: &Pulses) -> ! {
        loop {
            let _ = self.report(pulses).await;
            tokio::time::sleep(REPORT_PAUSE).await;
            pulses.has_news.notified().await;
        }
    }

    async fn report(&self, pulses: &Pulses) -> Result<(), Closed> {
        let _reporting = self.reporting.lock().await;
        let news = pulses.take_news();
        if news.is_empty() { Ok(()) } else { self.sender.send(ToHost::Used(news)).await }
    }

    fn waiting(&self) -> std::sync::MutexGuard<'_, Option<HashMap<u64, oneshot::Sender<Outcome>>>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
