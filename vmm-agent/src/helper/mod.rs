//! The host's side of talking to a guest's helper. A guest can stall or lie, so each talk has a deadline.

mod version_1;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use porthole_config::Port;
use porthole_netd::Slot;
use porthole_wire::helper::{Frame, MAX_LISTED_PORTS, PORT, Program, Reply, Request, Trust, VERSIONS};
use porthole_wire::watch::Definition;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

/// A VM that is not up yet swallows the SYN, and the kernel would wait a second to send another.
const KNOCK_TIMEOUT: Duration = Duration::from_millis(100);
const KNOCK_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_KNOCK: Duration = Duration::from_secs(1);
pub(crate) const CLOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LIST_TIMEOUT: Duration = Duration::from_secs(1);
/// A VM that goes on from saved memory may first have to read much of it.
pub(crate) const RENEWAL_TIMEOUT: Duration = Duration::from_secs(30);
/// A guest that does not answer in this time is taken to hang.
const HELLO_TIMEOUT: Duration = Duration::from_secs(15);
/// For a guest that has answered to write out what it has cached.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);

const NO_ANSWER: &str = "the guest's helper did not answer";

/// The connection that keeps a VM's programs frozen, until it is dropped or the clock is set.
pub(crate) struct Frozen(pub(crate) Option<TcpStream>);

/// Waits for as long as the guest takes to boot: the caller sets the deadline.
pub(crate) async fn start(slot: &Slot, definition: &Definition, trust: Trust) -> Result<()> {
    let program = Program { command: definition.spec.command.clone(), env: environment(definition) };
    ask(slot, || Request::Start { hostname: definition.name.to_string(), trust, unix_millis: now(), program })
        .await
        .map(drop)
}

/// A guest that will not have its clock set runs on without. It is quicker where the helper is `waiting`.
pub(crate) async fn set_clock(slot: &Slot, waiting: Option<TcpStream>, limit: Duration) {
    let request = || Request::SetClock { unix_millis: now() };
    let set = async {
        if let Some(mut helper) = waiting
            && request().ask(&mut helper).await.is_ok()
        {
            return;
        }
        let _ = ask(slot, request).await;
    };
    let _ = timeout(limit, set).await;
}

/// For a VM that has come to a new slot.
pub(crate) async fn renew(slot: &Slot, definition: &Definition) -> Result<()> {
    send_renewal(slot, definition, false).await
}

/// For a VM that has just been made from a snapshot.
pub(crate) async fn renew_copy(slot: &Slot, definition: &Definition) -> Result<()> {
    // This comes before the hello, since the programs of version 1 are running already.
    send_renewal(slot, definition, true).await?;
    if greet(slot).await?.version == 1
        && let Err(error) = version_1::replace_boot_id(slot).await
    {
        tracing::warn!(sandbox = %definition.id, "the sandbox keeps its parent's boot_id: {error:#}");
    }
    Ok(())
}

pub(crate) async fn trust(slot: &Slot, trust: Trust) -> Result<()> {
    let install = async { exchange(&mut hello(slot).await?.connection, Request::Trust(trust)).await };
    timeout(RENEWAL_TIMEOUT, install).await.ok().context("no helper answers in the guest")?.map(drop)
}

/// Freezes a VM's programs, and with `sync` flushes its disk. Version 1 cannot freeze them.
pub(crate) async fn freeze(slot: &Slot, sync: bool) -> Result<Frozen> {
    let Greeted { mut connection, version } = greet(slot).await?;
    let freeze = async {
        match version {
            1 if sync => version_1::sync(connection).await.map(|()| None),
            1 => Ok(None),
            _ => exchange(&mut connection, Request::Freeze { sync }).await.map(|_| Some(connection)),
        }
    };
    timeout(if sync { FLUSH_TIMEOUT } else { HELLO_TIMEOUT }, freeze)
        .await
        .ok()
        .context(NO_ANSWER)?
        .map(Frozen)
}

/// The helper then waits on the same connection for a further request.
pub(crate) async fn list_ports(slot: &Slot) -> Option<(Vec<Port>, TcpStream)> {
    let list = async {
        let mut helper = knock(slot).await;
        let Ok(Reply::Listening(ports)) = Request::ListPorts.ask(&mut helper).await else { return None };
        Some((ports.into_iter().filter_map(Port::new).take(MAX_LISTED_PORTS).collect(), helper))
    };
    timeout(LIST_TIMEOUT, list).await.ok()?
}

/// Ends the guest's programs and flushes its disk.
pub(crate) async fn shut_down(slot: &Slot, definition: &Definition) -> Result<()> {
    let Greeted { mut connection, version } = greet(slot).await?;
    let shut_down = async {
        exchange(&mut connection, Request::Shutdown).await?;
        if version == 1 && definition.spec.driver.runs_vm() {
            version_1::finish_shutdown(slot, definition).await?;
        }
        Ok(())
    };
    timeout(FLUSH_TIMEOUT, shut_down).await.ok().context(NO_ANSWER)?
}

pub(crate) fn environment(definition: &Definition) -> BTreeMap<String, String> {
    definition.spec.env.iter().map(|(name, value)| (name.to_string(), value.clone())).collect()
}

async fn send_renewal(slot: &Slot, definition: &Definition, is_copy: bool) -> Result<()> {
    let mut entropy = [0; 32];
    aws_lc_rs::rand::fill(&mut entropy).ok().context("the system has no randomness")?;
    let hostname = definition.name.to_string();
    let renewal = ask(slot, || Request::Renew { hostname, unix_millis: now(), entropy, is_copy });
    timeout(RENEWAL_TIMEOUT, renewal).await.context(NO_ANSWER)?.map(drop)
}

/// A connection that is ready for a request, and the version of the protocol to speak on it.
struct Greeted {
    connection: TcpStream,
    version: u8,
}

async fn greet(slot: &Slot) -> Result<Greeted> {
    timeout(HELLO_TIMEOUT, hello(slot)).await.ok().context(NO_ANSWER)?
}

async fn hello(slot: &Slot) -> Result<Greeted> {
    let mut connection = knock(slot).await;
    connection.write_all(&Frame::Hello(VERSIONS).encode()).await.context(NO_ANSWER)?;
    match Frame::from_guest(&mut connection).await {
        Ok(Frame::Hello(theirs)) => match VERSIONS.shared_with(theirs) {
            Some(version) => Ok(Greeted { connection, version }),
            None => bail!(
                "the guest's helper speaks {theirs} of the protocol, and this host {VERSIONS}: \
                 upgrade the host, or give the guest this release's helper"
            ),
        },
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            Ok(Greeted { connection: knock(slot).await, version: 1 })
        }
        Err(error) => Err(error).context(NO_ANSWER),
        Ok(_) => bail!("the guest's helper did not say which version of the protocol it speaks"),
    }
}

/// The request is made once the helper listens, so that any time in it is fresh.
async fn ask(slot: &Slot, request: impl FnOnce() -> Request) -> Result<Reply> {
    let mut helper = knock(slot).await;
    exchange(&mut helper, request()).await
}

async fn exchange(helper: &mut TcpStream, request: Request) -> Result<Reply> {
    match request.ask(helper).await.context(NO_ANSWER)? {
        Reply::Failed(reason) => Err(anyhow!(reason)),
        reply => Ok(reply),
    }
}

async fn knock(slot: &Slot) -> TcpStream {
    let mut limit = KNOCK_TIMEOUT;
    loop {
        match timeout(limit, slot.connect_to_helper(PORT)).await {
            Ok(Ok(helper)) => return helper,
            Ok(Err(_)) => sleep(KNOCK_PAUSE).await,
            // A guest that is short of CPU may always take longer than the first limit.
            Err(_) => limit = LONGEST_KNOCK.min(limit + limit / 32),
        }
    }
}

fn now() -> u64 {
    Timestamp::now().as_millisecond().unsigned_abs()
}
