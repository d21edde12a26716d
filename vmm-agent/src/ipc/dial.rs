//! Connects to a port in a sandbox: wakes the sandbox, waits for the port to open, and returns the
//! connection.

use std::io::{self, ErrorKind};
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::Port;
use porthole_config::lifecycle::State;
use porthole_netd::Slot;
use porthole_wire::Role;
use porthole_wire::helper::{Job, PORT as HELPER_PORT, Reply, Request};
use porthole_wire::host::Refusal;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::actor::SandboxHandle;
use crate::error::Context;
use crate::helper;
use crate::lifecycle::{Command, View};
use crate::sandbox::Sandbox;

/// The timeout of a whole dial, including a boot.
const DIAL_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a running guest has to accept or refuse a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_SYN_TIMEOUT: Duration = Duration::from_millis(100);
const FIRST_PORT_POLL: Duration = Duration::from_millis(2);
const MAX_PORT_POLL: Duration = Duration::from_millis(20);

/// The most open ports to list in the refusal for a closed port.
const MAX_SUGGESTED_PORTS: usize = 16;

pub(super) async fn dial(handle: &SandboxHandle, port: Port) -> Result<TcpStream, Refusal> {
    check_port(handle, port)?;
    bounded(handle, wake_and_connect(handle, Some(port))).await
}

/// Like [`dial`], but neither wakes the sandbox nor waits for the port.
pub(super) async fn probe(handle: &SandboxHandle, port: Port) -> Result<TcpStream, Refusal> {
    check_port(handle, port)?;
    let connected =
        async { connect_while_running(handle, Some(port), None).await.unwrap_or(Err(Refusal::Asleep)) };
    bounded(handle, connected).await
}

/// Starts a job in the guest, and returns the helper connection that carries the job's streams.
pub(super) async fn run(handle: &SandboxHandle, job: Job, caller: Role) -> Result<TcpStream, Refusal> {
    // Only control, acting for the operator, may run a program in a quarantined sandbox.
    if caller != Role::Control {
        check_quarantine(handle)?;
    }
    let sandbox = &handle.sandbox;
    if !sandbox.has_helper().await {
        let reason = "this takes Porthole's helper in the guest: see `porthole helper`";
        return Err(Refusal::Conflict(reason.into()));
    }
    let started = async {
        if sandbox.is_external {
            handle.command(Command::Wake).await?;
            let install = async {
                let slot = sandbox.slot().context("the guest has ended")?;
                helper::install_trust(&slot, &*sandbox.host.bundle()?).await
            };
            install.await.map_err(|error| Refusal::Failed(format!("{error}")))?;
        }
        let connection = wake_and_connect(handle, None).await?;
        let slot = sandbox.slot().context("the guest has ended")?;
        Ok(helper::run(&slot, connection, &sandbox.definition().await, job).await?)
    };
    bounded(handle, started).await
}

/// Limits how many calls wait for one sandbox, and for how long.
pub(super) async fn bounded<T>(
    handle: &SandboxHandle,
    work: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    let _permit = handle.dials.waiting.try_acquire().map_err(|_| Refusal::Overloaded)?;
    timeout(DIAL_TIMEOUT, work).await.map_err(|_| Refusal::Timeout)?
}

fn check_port(handle: &SandboxHandle, port: Port) -> Result<(), Refusal> {
    if port.get() == HELPER_PORT {
        return Err(Refusal::PortClosed { open: Vec::new() });
    }
    check_quarantine(handle)
}

fn check_quarantine(handle: &SandboxHandle) -> Result<(), Refusal> {
    if handle.view.borrow().idleness.rules().is_quarantined { Err(Refusal::Quarantined) } else { Ok(()) }
}

/// Wakes the sandbox and connects to `port`, or to the helper if `port` is `None`.
async fn wake_and_connect(handle: &SandboxHandle, port: Option<Port>) -> Result<TcpStream, Refusal> {
    // While a snapshot or migration is copying the guest, try to connect without a wake. A wake would queue behind
    // the copy, and could then undo an earlier pause or stop.
    if let Some(stream) = connect_during_copy(handle, port).await {
        return Ok(stream);
    }
    loop {
        tokio::select! {
            biased;
            woken = handle.command(Command::Wake) => woken?,
            stream = connect_when_copy_starts(handle, port) => return Ok(stream),
        }
        let port_deadline = handle.view.borrow().port_deadline;
        // `None` means that a command queued behind the wake has put the sandbox to sleep again.
        if let Some(connected) = connect_while_running(handle, port, port_deadline).await {
            return connected;
        }
    }
}

/// Connects while a snapshot or migration is copying the guest: the actor replies to no command then, but the
/// guest may still be serving. Never resolves if that connection fails.
async fn connect_when_copy_starts(handle: &SandboxHandle, port: Option<Port>) -> TcpStream {
    let _ = handle.sandbox.guest.serves_during_copy.subscribe().wait_for(|serves| *serves).await;
    match connect_during_copy(handle, port).await {
        Some(stream) => stream,
        None => std::future::pending().await,
    }
}

async fn connect_during_copy(handle: &SandboxHandle, port: Option<Port>) -> Option<TcpStream> {
    let sandbox = &handle.sandbox;
    let slot = sandbox.slot().filter(|_| port.is_some() && *sandbox.guest.serves_during_copy.borrow())?;
    wait_for_port(&slot, handle, port, None).await.ok()
}

/// Returns `None` if the sandbox is not running, or stops running.
async fn connect_while_running(
    handle: &SandboxHandle,
    port: Option<Port>,
    port_deadline: Option<Timestamp>,
) -> Option<Result<TcpStream, Refusal>> {
    let (slot, mut view) = (handle.sandbox.slot()?, handle.view.clone());
    tokio::select! {
        biased;
        _ = view.wait_for(|View { status, .. }| status.state != State::Running) => None,
        connected = wait_for_port(&slot, handle, port, port_deadline) => Some(connected),
    }
}

async fn wait_for_port(
    slot: &Slot,
    handle: &SandboxHandle,
    port: Option<Port>,
    port_deadline: Option<Timestamp>,
) -> Result<TcpStream, Refusal> {
    let mut poll = FIRST_PORT_POLL;
    loop {
        let attempt = async {
            let _permit = handle.dials.connecting.acquire().await;
            connect(slot, &handle.sandbox, port).await
        };
        let outcome = timeout(CONNECT_TIMEOUT, attempt).await.map_err(|_| Refusal::Timeout)?;
        match outcome.map_err(|error| Refusal::Failed(format!("cannot connect to the guest: {error}")))? {
            Some(stream) => return Ok(stream),
            None if port_deadline.is_some_and(|deadline| Timestamp::now() < deadline) => sleep(poll).await,
            None => break,
        }
        poll = MAX_PORT_POLL.min(2 * poll);
    }
    let _permit = handle.dials.connecting.acquire().await;
    let open = if handle.sandbox.has_helper().await { helper::list_ports(slot).await } else { None };
    let open = open.into_iter().flat_map(|(ports, _)| ports).take(MAX_SUGGESTED_PORTS).collect();
    Err(Refusal::PortClosed { open })
}

/// Returns `None` if the port is closed.
async fn connect(slot: &Slot, sandbox: &Sandbox, port: Option<Port>) -> io::Result<Option<TcpStream>> {
    let Some(port) = port else { return slot.connect_to_helper(HELPER_PORT).await.map(Some) };
    match connect_with_retries(slot, port).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
        direct => return direct.map(Some),
    }
    // The server may be listening only on the guest's loopback, which the helper can relay to.
    if !sandbox.has_helper().await {
        return Ok(None);
    }
    let Ok(mut helper) = slot.connect_to_helper(HELPER_PORT).await else { return Ok(None) };
    match (Request::Relay { port: port.get() }).ask(&mut helper).await? {
        Reply::Done => Ok(Some(helper)),
        Reply::Refused | Reply::Listening(_) | Reply::Mounted { .. } => Ok(None),
        Reply::Failed(reason) => Err(io::Error::other(reason)),
    }
}

/// Retries with short timeouts, because a booting guest drops the SYN and the kernel's retransmissions are
/// slow.
async fn connect_with_retries(slot: &Slot, port: Port) -> io::Result<TcpStream> {
    let mut limit = FIRST_SYN_TIMEOUT;
    loop {
        match timeout(limit, slot.connect(port.get())).await {
            Ok(outcome) => return outcome,
            Err(_) => limit += limit / 10,
        }
    }
}
