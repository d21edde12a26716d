//! The host's side of talking to a guest's helper. A guest can stall or lie, so each talk has a deadline.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use porthole_config::Port;
use porthole_guest::{MAX_LISTED_PORTS, PORT, Program, Reply, Request, Trust};
use porthole_netd::Slot;
use porthole_wire::watch::Definition;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

/// A VM that is not up yet swallows the SYN, and the kernel would wait a second to send another.
const KNOCK_TIMEOUT: Duration = Duration::from_millis(100);
const KNOCK_PAUSE: Duration = Duration::from_millis(2);
const CLOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LIST_TIMEOUT: Duration = Duration::from_secs(1);
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(30);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// Waits for as long as the guest takes to boot: the caller sets the deadline.
pub(crate) async fn start(slot: &Slot, definition: &Definition, trust: Trust) -> Result<()> {
    let program = Program { command: definition.spec.command.clone(), env: environment(definition) };
    ask(slot, || Request::Start { hostname: definition.name.to_string(), trust, unix_millis: now(), program })
        .await
        .map(drop)
}

/// A guest that will not have its clock set runs on without. It is quicker where the helper is `waiting`.
pub(crate) async fn set_clock(slot: &Slot, waiting: Option<TcpStream>) {
    let request = || Request::SetClock { unix_millis: now() };
    let set = async {
        if let Some(mut helper) = waiting
            && request().ask(&mut helper).await.is_ok()
        {
            return;
        }
        let _ = ask(slot, request).await;
    };
    let _ = timeout(CLOCK_TIMEOUT, set).await;
}

pub(crate) async fn renew(slot: &Slot, definition: &Definition) -> Result<()> {
    let mut entropy = [0; 32];
    aws_lc_rs::rand::fill(&mut entropy).ok().context("the system has no randomness")?;
    let renewal =
        ask(slot, || Request::Renew { hostname: definition.name.to_string(), unix_millis: now(), entropy });
    timeout(RENEWAL_TIMEOUT, renewal).await.context("the guest's helper did not answer")?.map(drop)
}

pub(crate) async fn trust(slot: &Slot, trust: Trust) -> Result<()> {
    timeout(RENEWAL_TIMEOUT, ask(slot, || Request::Trust(trust)))
        .await
        .ok()
        .context("no helper answers in the guest")?
        .map(drop)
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

/// A guest gets the chance to flush its disk, but no say.
pub(crate) async fn shut_down(slot: &Slot) {
    let _ = timeout(SHUTDOWN_TIMEOUT, ask(slot, || Request::Shutdown)).await;
}

pub(crate) fn environment(definition: &Definition) -> BTreeMap<String, String> {
    definition.spec.env.iter().map(|(name, value)| (name.to_string(), value.clone())).collect()
}

/// The request is made once the helper listens, so that any time in it is fresh.
async fn ask(slot: &Slot, request: impl FnOnce() -> Request) -> Result<Reply> {
    let mut helper = knock(slot).await;
    match request().ask(&mut helper).await.context("the guest's helper did not answer")? {
        Reply::Failed(reason) => Err(anyhow!(reason)),
        reply => Ok(reply),
    }
}

async fn knock(slot: &Slot) -> TcpStream {
    loop {
        match timeout(KNOCK_TIMEOUT, slot.connect_to_helper(PORT)).await {
            Ok(Ok(helper)) => return helper,
            _ => sleep(KNOCK_PAUSE).await,
        }
    }
}

fn now() -> u64 {
    Timestamp::now().as_millisecond().unsigned_abs()
}
