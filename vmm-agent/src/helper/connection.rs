//! Connects to a guest's helper, negotiates the protocol version, and exchanges requests.

use std::io::ErrorKind;
use std::time::Duration;

use jiff::Timestamp;
use porthole_netd::Slot;
use porthole_wire::helper::{Frame, PORT, Reply, Request, VERSIONS};
use porthole_wire::watch::Definition;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::error::{Context, Result, bail};

/// A booting VM drops the SYN, and the kernel would wait a second to retransmit it.
const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_millis(100);
const RECONNECT_DELAY: Duration = Duration::from_millis(2);
const MAX_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The wait for the helper to answer [`Request::Renew`], which resets a restored VM's clock, host name and randomness.
/// The wait is long because the VM may first have to page in much of its memory.
pub(crate) const RENEWAL_TIMEOUT: Duration = Duration::from_secs(30);
/// A guest that does not respond within this time is considered hung.
pub(super) const HELLO_TIMEOUT: Duration = Duration::from_secs(15);
pub(super) const NO_RESPONSE: &str = "the guest's helper did not answer";

pub(super) async fn send_renewal(slot: &Slot, definition: &Definition, is_copy: bool) -> Result<()> {
    let (hostname, entropy) = (definition.name.to_string(), entropy()?);
    let renewal = call(slot, || Request::Renew { hostname, unix_millis: now(), entropy, is_copy });
    timeout(RENEWAL_TIMEOUT, renewal).await.context(NO_RESPONSE)?.map(drop)
}

/// A connection that is ready for a request, and its negotiated protocol version.
pub(super) struct Negotiated {
    pub(super) connection: TcpStream,
    pub(super) version: u8,
}

pub(super) async fn handshake(slot: &Slot) -> Result<Negotiated> {
    timeout(HELLO_TIMEOUT, handshake_without_timeout(slot)).await.ok().context(NO_RESPONSE)?
}

pub(super) async fn handshake_without_timeout(slot: &Slot) -> Result<Negotiated> {
    negotiate(slot, connect(slot).await).await
}

pub(super) async fn negotiate(slot: &Slot, mut connection: TcpStream) -> Result<Negotiated> {
    connection.write_all(&Frame::Hello(VERSIONS).encode()).await.context(NO_RESPONSE)?;
    match Frame::from_guest(&mut connection).await {
        Ok(Frame::Hello(theirs)) => match VERSIONS.shared_with(theirs) {
            Some(version) => Ok(Negotiated { connection, version }),
            None => bail!(
                "the guest's helper speaks {theirs} of the protocol, and this host {VERSIONS}: \
                 upgrade the host, or give the guest this release's helper"
            ),
        },
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            Ok(Negotiated { connection: connect(slot).await, version: 1 })
        }
        Err(error) => Err(error).context(NO_RESPONSE),
        Ok(_) => bail!("the guest's helper did not say which version of the protocol it speaks"),
    }
}

/// Builds the request only once connected, so that a timestamp in it is current.
pub(super) async fn call(slot: &Slot, request: impl FnOnce() -> Request) -> Result<Reply> {
    let mut helper = connect(slot).await;
    exchange(&mut helper, request()).await
}

pub(super) async fn exchange(helper: &mut TcpStream, request: Request) -> Result<Reply> {
    match request.ask(helper).await.context(NO_RESPONSE)? {
        Reply::Failed(reason) => bail!("{reason}"),
        reply => Ok(reply),
    }
}

/// Retries until the helper accepts. The caller sets the timeout.
pub(super) async fn connect(slot: &Slot) -> TcpStream {
    let mut limit = FIRST_CONNECT_TIMEOUT;
    loop {
        match timeout(limit, slot.connect_to_helper(PORT)).await {
            Ok(Ok(helper)) => return helper,
            Ok(Err(_)) => sleep(RECONNECT_DELAY).await,
            // Raise the timeout, since a guest that is short of CPU may never respond within the initial one.
            Err(_) => limit = MAX_CONNECT_TIMEOUT.min(limit + limit / 32),
        }
    }
}

pub(super) fn entropy() -> Result<[u8; 32]> {
    let mut bytes = [0; 32];
    aws_lc_rs::rand::fill(&mut bytes).ok().context("the system has no randomness").map(|()| bytes)
}

pub(super) fn now() -> u64 {
    Timestamp::now().as_millisecond().unsigned_abs()
}
