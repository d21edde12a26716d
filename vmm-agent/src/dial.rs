//! The one way into a sandbox: wake it, wait for the port, and return a connection.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use porthole_config::Port;
use porthole_config::sandbox::State;
use porthole_guest::{MAX_LISTED_PORTS, Reply, Request};
use porthole_netd::Slot;
use porthole_wire::host::Refusal;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::lifecycle::Ask;
use crate::owner::Sandbox;

/// From the request to the connection, a boot included.
const DIAL_TIMEOUT: Duration = Duration::from_secs(120);
/// For a running guest to accept or refuse.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const PORT_POLL: Duration = Duration::from_millis(20);

const MAX_HELD: usize = 1024;
/// Each costs the host a descriptor for as long as the guest cares to stall.
const MAX_CONNECTING: usize = 32;

/// Bounds one sandbox's dials.
pub(crate) struct Dials {
    held: Semaphore,
    connecting: Semaphore,
}

impl Default for Dials {
    fn default() -> Self {
        Self { held: Semaphore::new(MAX_HELD), connecting: Semaphore::new(MAX_CONNECTING) }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Target {
    Port(Port),
    Helper,
}

pub(crate) async fn dial(sandbox: &Sandbox, target: Target) -> Result<TcpStream, Refusal> {
    if matches!(target, Target::Port(port) if port.get() == porthole_guest::PORT) {
        return Err(Refusal::PortClosed { open: Vec::new() });
    }
    let _held = sandbox.dials.held.try_acquire().map_err(|_| Refusal::Overloaded)?;
    let attempts = async {
        let mut outlook = sandbox.outlook.clone();
        loop {
            // The operator may still look into one that is running.
            let needs_no_wake =
                matches!(target, Target::Helper) && outlook.borrow().status.state == State::Running;
            if !needs_no_wake && sandbox.guest.is_quarantined().await {
                return Err(Refusal::Quarantined);
            }
            sandbox.ask(Ask::Wake).await?;
            let patient_until = outlook.borrow().patient_until;
            let Some(slot) = sandbox.guest.slot() else { continue };
            tokio::select! {
                biased;
                // An ask that was queued behind this one has put the sandbox to sleep again.
                _ = outlook.wait_for(|outlook| outlook.status.state != State::Running) => {}
                connected = wait_for_port(&slot, &sandbox.dials, target, patient_until) => return connected,
            }
        }
    };
    timeout(DIAL_TIMEOUT, attempts).await.map_err(|_| Refusal::Timeout)?
}

async fn wait_for_port(
    slot: &Slot,
    dials: &Dials,
    target: Target,
    patient_until: Option<Instant>,
) -> Result<TcpStream, Refusal> {
    loop {
        let knock = async {
            let _turn = dials.connecting.acquire().await;
            connect(slot, target).await
        };
        let outcome = timeout(CONNECT_TIMEOUT, knock).await.map_err(|_| Refusal::Timeout)?;
        match outcome.map_err(|error| Refusal::Failed(format!("cannot connect to the guest: {error}")))? {
            Knock::Answered(stream) => return Ok(stream),
            Knock::Closed { .. } if patient_until.is_some_and(|deadline| Instant::now() < deadline) => {
                sleep(PORT_POLL).await
            }
            Knock::Closed { open } => {
                return Err(Refusal::PortClosed {
                    open: open.into_iter().filter_map(Port::new).take(MAX_LISTED_PORTS).collect(),
                });
            }
        }
    }
}

enum Knock {
    Answered(TcpStream),
    Closed { open: Vec<u16> },
}

async fn connect(slot: &Slot, target: Target) -> io::Result<Knock> {
    let Target::Port(port) = target else {
        return slot.connect(porthole_guest::PORT).await.map(Knock::Answered);
    };
    match slot.connect(port.get()).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
        direct => return direct.map(Knock::Answered),
    }
    // The server may listen on loopback only.
    let mut helper = slot.connect(porthole_guest::PORT).await?;
    match (Request::Relay { port: port.get() }).ask(&mut helper).await? {
        Reply::Done => Ok(Knock::Answered(helper)),
        Reply::PortClosed { open } => Ok(Knock::Closed { open }),
        Reply::Failed(reason) => Err(io::Error::other(reason)),
    }
}
