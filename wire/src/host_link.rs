//! A role's standing connection to the host, which carries any number of calls at once.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use porthole_config::SandboxId;
use tokio::net::TcpStream;
use tokio::sync::{oneshot, watch};

use crate::Role;
use crate::channel::{self, Sender};
use crate::host::{FromHost, Refusal, Request, ToHost};

/// Long enough for a host that died to be started again.
const ABSENCE_TOLERATED: Duration = Duration::from_secs(3);
/// Above the host's own deadlines, so that this one passes only when the host hangs.
const CALL_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Clone)]
pub struct HostLink {
    session: watch::Receiver<Option<Arc<Session>>>,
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

type Outcome = Result<Vec<OwnedFd>, Refusal>;

struct Session {
    sender: Sender<ToHost>,
    next_tag: AtomicU64,
    /// `None` once the session is over.
    waiting: Mutex<Option<HashMap<u64, oneshot::Sender<Outcome>>>>,
}

impl HostLink {
    /// Connects in the background, and again whenever the host has been away.
    pub fn spawn(mut notify: impl FnMut(Notice) + Send + 'static) -> Self {
        let (current, session) = watch::channel(None);
        tokio::spawn(async move {
            loop {
                let (sender, mut receiver) = channel::connect(Role::Host).await;
                let waiting = Mutex::new(Some(HashMap::new()));
                let session = Arc::new(Session { sender, next_tag: AtomicU64::new(0), waiting });
                current.send_replace(Some(Arc::clone(&session)));
                while let Some((message, descriptors)) = receiver.receive().await {
                    if let Some(notice) = session.dispatch(message, descriptors) {
                        notify(notice);
                    }
                }
                current.send_replace(None);
                session.waiting().take();
                notify(Notice::Lost);
                channel::pause_before_reconnecting().await;
            }
        });
        Self { session }
    }

    pub async fn call(&self, sandbox: &SandboxId, request: Request) -> Result<Vec<OwnedFd>, Refusal> {
        let session = self.session().await.ok_or(Refusal::HostUnavailable)?;
        let tag = session.next_tag.fetch_add(1, Ordering::Relaxed);
        let (reply, outcome) = oneshot::channel();
        session.waiting().as_mut().ok_or(Refusal::HostUnavailable)?.insert(tag, reply);
        let exchange = async {
            let call = ToHost::Call { tag, sandbox: sandbox.clone(), request };
            session.sender.send(call).await.map_err(|_| Refusal::HostUnavailable)?;
            outcome.await.map_err(|_| Refusal::HostUnavailable)?
        };
        tokio::time::timeout(CALL_TIMEOUT, exchange).await.map_err(|_| Refusal::Timeout)?
    }

    /// Makes a call that passes back a connection.
    pub async fn dial(&self, sandbox: &SandboxId, request: Request) -> Result<TcpStream, Refusal> {
        let descriptor = self.call(sandbox, request).await?.pop().ok_or(Refusal::HostUnavailable)?;
        TcpStream::from_std(descriptor.into()).map_err(|error| Refusal::Failed(error.to_string()))
    }

    async fn session(&self) -> Option<Arc<Session>> {
        let mut session = self.session.clone();
        let connected = tokio::time::timeout(ABSENCE_TOLERATED, session.wait_for(Option::is_some));
        connected.await.ok()?.ok()?.clone()
    }
}

impl Session {
    fn dispatch(&self, message: FromHost, descriptors: Vec<OwnedFd>) -> Option<Notice> {
        match message {
            FromHost::Reply { tag, result } => {
                let caller = self.waiting().as_mut()?.remove(&tag)?;
                let _ = caller.send(result.map(|()| descriptors));
                None
            }
            FromHost::Quiesce { tag, sandbox } => {
                let (quiet, dropped) = oneshot::channel();
                let sender = self.sender.clone();
                tokio::spawn(async move {
                    let _ = dropped.await;
                    let _ = sender.send(ToHost::Quiet { tag }).await;
                });
                Some(Notice::Quiesce { sandbox, quiet })
            }
            FromHost::Wired { sandbox } => Some(Notice::Wired { sandbox, sockets: descriptors }),
            FromHost::Unwired { sandbox } => Some(Notice::Unwired { sandbox }),
        }
    }

    fn waiting(&self) -> std::sync::MutexGuard<'_, Option<HashMap<u64, oneshot::Sender<Outcome>>>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
