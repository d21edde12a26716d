//! The one way into a sandbox: wake it, wait for the port, and return a connection.

use std::io::{self, ErrorKind};
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use porthole_config::Port;
use porthole_config::lifecycle::State;
use porthole_netd::Slot;
use porthole_wire::helper::{Job, Reply, Request};
use porthole_wire::host::Refusal;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::guest::Guest;
use crate::helper;
use crate::lifecycle::Ask;
use crate::owner::{Outlook, Sandbox};

/// From the request to the connection, a boot included.
const DIAL_TIMEOUT: Duration = Duration::from_secs(120);
/// For a running guest to accept or refuse.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_KNOCK_TIMEOUT: Duration = Duration::from_millis(100);
const FIRST_PORT_POLL: Duration = Duration::from_millis(2);
const LONGEST_PORT_POLL: Duration = Duration::from_millis(20);

/// Of the open ports that a visitor to a closed one is told.
const MAX_SUGGESTED_PORTS: usize = 16;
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

pub(crate) async fn dial(sandbox: &Sandbox, port: Port) -> Result<TcpStream, Refusal> {
    check_visit(sandbox, port)?;
    hold(sandbox, keep_waking(sandbox, Some(port))).await
}

/// Neither wakes the sandbox nor waits for the port.
pub(crate) async fn probe(sandbox: &Sandbox, port: Port) -> Result<TcpStream, Refusal> {
    check_visit(sandbox, port)?;
    let connected = async { while_running(sandbox, Some(port), None).await.unwrap_or(Err(Refusal::Asleep)) };
    hold(sandbox, connected).await
}

/// Returns a connection to the helper, on which the job has begun.
pub(crate) async fn run(sandbox: &Sandbox, job: Job, despite_quarantine: bool) -> Result<TcpStream, Refusal> {
    if !despite_quarantine {
        check_quarantine(sandbox)?;
    }
    let guest = &sandbox.guest;
    if !guest.has_helper().await {
        return Err(Refusal::Conflict(
            "this takes Porthole's helper in the guest: see `porthole helper`".into(),
        ));
    }
    let started = async {
        if guest.is_external {
            sandbox.ask(Ask::Wake).await?;
            let furnish = async {
                helper::trust(&*guest.slot().context("the guest has ended")?, guest.site.bundle()?).await
            };
            furnish.await.map_err(|error| Refusal::Failed(format!("{error:#}")))?;
        }
        let mut helper = keep_waking(sandbox, None).await?;
        let env = helper::environment(&sandbox.guest.definition().await);
        match (Request::Exec { job, env }).ask(&mut helper).await {
            Ok(Reply::Done) => Ok(helper),
            Ok(Reply::Failed(reason)) => Err(Refusal::Failed(reason)),
            _ => Err(Refusal::Failed("the guest's helper did not answer".into())),
        }
    };
    hold(sandbox, started).await
}

/// Bounds what waits for a sandbox, in number and in time.
pub(crate) async fn hold<T>(
    sandbox: &Sandbox,
    work: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    let _held = sandbox.dials.held.try_acquire().map_err(|_| Refusal::Overloaded)?;
    timeout(DIAL_TIMEOUT, work).await.map_err(|_| Refusal::Timeout)?
}

fn check_visit(sandbox: &Sandbox, port: Port) -> Result<(), Refusal> {
    if port.get() == porthole_wire::helper::PORT {
        return Err(Refusal::PortClosed { open: Vec::new() });
    }
    check_quarantine(sandbox)
}

fn check_quarantine(sandbox: &Sandbox) -> Result<(), Refusal> {
    if sandbox.outlook.borrow().idleness.rules().is_quarantined { Err(Refusal::Quarantined) } else { Ok(()) }
}

/// Without a port, it is the helper that is wanted.
async fn keep_waking(sandbox: &Sandbox, port: Option<Port>) -> Result<TcpStream, Refusal> {
    // An ask would wait behind the snapshot, and might then undo an order that came before it.
    if let Some(stream) = despite_snapshot(sandbox, port).await {
        return Ok(stream);
    }
    loop {
        tokio::select! {
            biased;
            woken = sandbox.ask(Ask::Wake) => woken?,
            stream = during_snapshot(sandbox, port) => return Ok(stream),
        }
        let patient_until = sandbox.outlook.borrow().patient_until;
        // Otherwise an ask that was queued behind this one has put the sandbox to sleep again.
        if let Some(connected) = while_running(sandbox, port, patient_until).await {
            return connected;
        }
    }
}

/// The owner answers nobody while it makes a copy, but the guest may. Whoever fails here waits for the owner.
async fn during_snapshot(sandbox: &Sandbox, port: Option<Port>) -> TcpStream {
    let _ = sandbox.guest.serves_while_copied.subscribe().wait_for(|serves| *serves).await;
    match despite_snapshot(sandbox, port).await {
        Some(stream) => stream,
        None => std::future::pending().await,
    }
}

async fn despite_snapshot(sandbox: &Sandbox, port: Option<Port>) -> Option<TcpStream> {
    let slot =
        sandbox.guest.slot().filter(|_| port.is_some() && *sandbox.guest.serves_while_copied.borrow())?;
    wait_for_port(&slot, sandbox, port, None).await.ok()
}

/// `None` if the sandbox is not running, or ceases to.
async fn while_running(
    sandbox: &Sandbox,
    port: Option<Port>,
    patient_until: Option<Timestamp>,
) -> Option<Result<TcpStream, Refusal>> {
    let (slot, mut outlook) = (sandbox.guest.slot()?, sandbox.outlook.clone());
    tokio::select! {
        biased;
        _ = outlook.wait_for(|Outlook { status, .. }| status.state != State::Running) => None,
        connected = wait_for_port(&slot, sandbox, port, patient_until) => Some(connected),
    }
}

async fn wait_for_port(
    slot: &Slot,
    sandbox: &Sandbox,
    port: Option<Port>,
    patient_until: Option<Timestamp>,
) -> Result<TcpStream, Refusal> {
    let mut poll = FIRST_PORT_POLL;
    loop {
        let knock = async {
            let _turn = sandbox.dials.connecting.acquire().await;
            connect(slot, &sandbox.guest, port).await
        };
        let outcome = timeout(CONNECT_TIMEOUT, knock).await.map_err(|_| Refusal::Timeout)?;
        match outcome.map_err(|error| Refusal::Failed(format!("cannot connect to the guest: {error}")))? {
            Some(stream) => return Ok(stream),
            None if patient_until.is_some_and(|deadline| Timestamp::now() < deadline) => sleep(poll).await,
            None => break,
        }
        poll = LONGEST_PORT_POLL.min(2 * poll);
    }
    let _turn = sandbox.dials.connecting.acquire().await;
    let open = if sandbox.guest.has_helper().await { helper::list_ports(slot).await } else { None };
    Err(Refusal::PortClosed {
        open: open.into_iter().flat_map(|(ports, _)| ports).take(MAX_SUGGESTED_PORTS).collect(),
    })
}

/// `None` if the port is closed.
async fn connect(slot: &Slot, guest: &Guest, port: Option<Port>) -> io::Result<Option<TcpStream>> {
    let Some(port) = port else {
        return slot.connect_to_helper(porthole_wire::helper::PORT).await.map(Some);
    };
    match knock_until_heard(slot, port).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
        direct => return direct.map(Some),
    }
    // The server may listen on loopback only.
    let helper = if guest.has_helper().await {
        slot.connect_to_helper(porthole_wire::helper::PORT).await.ok()
    } else {
        None
    };
    let Some(mut helper) = helper else { return Ok(None) };
    match (Request::Relay { port: port.get() }).ask(&mut helper).await? {
        Reply::Done => Ok(Some(helper)),
        Reply::Refused | Reply::Listening(_) => Ok(None),
        Reply::Failed(reason) => Err(io::Error::other(reason)),
    }
}

/// A guest that is still coming up swallows the SYN, and the kernel would wait ever longer to send another.
async fn knock_until_heard(slot: &Slot, port: Port) -> io::Result<TcpStream> {
    let mut time_limit = FIRST_KNOCK_TIMEOUT;
    loop {
        match timeout(time_limit, slot.connect(port.get())).await {
            Ok(heard) => return heard,
            Err(_) => time_limit += time_limit / 10,
        }
    }
}
