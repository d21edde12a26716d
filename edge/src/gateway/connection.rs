//! Decides what becomes of a guest's connection: refused, spliced, or read as HTTP.

use std::io;
use std::net::{IpAddr, SocketAddrV4};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use http::header::{CONNECTION, HeaderValue};
use porthole_config::lifecycle::Use;
use porthole_config::log::Protocol;
use porthole_config::policy::{Attempt, Cause, Content, MISSING_HOST_NAME, Outcome, Transport};
use porthole_config::{Host, HostName, Port};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::link::Link;
use super::opening::Opening;
use super::sandbox::Sandbox;
use super::trip::Trip;
use super::{Shared, hello, interception, requests};
use crate::proxy::failure::Failure;
use crate::proxy::limits::Permit;
use crate::proxy::{self, Remote, Socket};

/// For a guest to say which host it wants.
const OPENING_TIMEOUT: Duration = Duration::from_secs(30);
/// For a guest to speak, where that would only get it a better entry in the log, or a better refusal.
const COURTESY: Duration = Duration::from_millis(500);
/// For a server to speak first, where only that lets a protocol other than HTTP and TLS pass.
const GREETING_TIMEOUT: Duration = Duration::from_secs(3);

/// What is known of a guest's connection.
pub(super) struct Connection {
    pub(super) shared: Arc<Shared>,
    pub(super) sandbox: Arc<Sandbox>,
    pub(super) target: SocketAddrV4,
    /// Shared with a tunnel, which outlives the HTTP that opened it.
    pub(super) seat: Option<Arc<Permit>>,
    dialled: Attempt,
    early: Mutex<Early>,
}

/// What was begun before it was known what the guest speaks.
#[derive(Default)]
struct Early {
    trip: Option<Trip>,
    link: Option<Link>,
}

impl Connection {
    pub(super) fn new(shared: Arc<Shared>, sandbox: Arc<Sandbox>, target: SocketAddrV4, port: Port) -> Self {
        let dialled = sandbox.dialled(*target.ip(), Transport::Tcp, port);
        Self { shared, sandbox, target, seat: None, dialled, early: Mutex::default() }
    }

    pub(super) async fn serve(mut self, guest: Socket, seat: Permit) -> io::Result<()> {
        self.seat = Some(Arc::new(seat));
        let (rules, is_web) = (self.sandbox.rules(), self.dialled.port.is_web());
        let (verdict, injections) =
            (rules.evaluator.evaluate(&self.dialled), rules.evaluator.injections(&self.dialled));
        let expects_http =
            is_web || verdict.inspects_http() || injections.iter().any(|injection| injection.plaintext);
        let is_read = |opening: Opening| opening == Opening::Tls || opening.http(expects_http).is_some();

        // On ports 80 and 443 the guest will almost surely speak first, and say which host it wants.
        let head_start = if verdict.passes() { COURTESY } else { OPENING_TIMEOUT };
        let early = if is_web { timeout(head_start, Opening::of(&guest)).await.ok() } else { None };
        let opening = match early {
            Some(opening) if is_read(opening) => opening,
            // Clients open spare connections to the addresses of allowed names, and drop them unused.
            Some(Opening::Closed) | None
                if is_web && !verdict.passes() && self.sandbox.name_at(*self.target.ip()).is_some() =>
            {
                return Ok(());
            }
            _ => {
                let attempt = Attempt { content: Content::ServerFirst, ..self.dialled.clone() };
                let mut trip = self.begin(Protocol::Tcp, attempt);
                let link = match self.shared.internet.connect(&mut trip, false).await {
                    Err(failure) if trip.event.cause.is_none() => return turn_away(guest, failure).await,
                    link => link.ok(),
                };
                let must_see = verdict.passes() && (expects_http || !injections.is_empty());
                let opening =
                    first_words(&guest, link.as_ref(), if must_see { OPENING_TIMEOUT } else { COURTESY })
                        .await;
                if !is_read(opening) {
                    let link = judge_unread(&mut trip, link).await;
                    note_nameless(&mut trip);
                    return splice(guest, link, trip, &[]).await;
                }
                *self.early() = Early { trip: Some(trip), link };
                opening
            }
        };
        drop(rules);
        match opening.http(expects_http) {
            Some(protocol) => requests::serve(guest, protocol, self, None).await,
            None => self.take_tls(guest).await,
        }
    }

    /// Takes the place, in the log, of the connection that it comes by.
    pub(super) fn begin(&self, protocol: Protocol, attempt: Attempt) -> Trip {
        self.early().trip.take().into_iter().for_each(Trip::supersede);
        Trip::begin(&self.sandbox, protocol, attempt)
    }

    /// The refusal for a connection that is past one of its sandbox's limits.
    pub(super) fn over_limit(&self, limit: String) -> Failure {
        self.unread(Protocol::Tcp, self.dialled.clone()).refuse(Cause::Limit, limit)
    }

    /// Where traffic goes that carries this name, if any.
    pub(super) fn aim(&self, name: Option<HostName>) -> Attempt {
        let (evaluator, port) = (&self.sandbox.rules().evaluator, self.dialled.port);
        let real = self.sandbox.real(*self.target.ip());
        let Some(name) = name else {
            return real.map_or(self.dialled.clone(), |address| {
                Attempt::new(Host::Address(address), Transport::Tcp, port)
            });
        };
        let attempt = evaluator.attempt_for(name, real, Transport::Tcp, port);
        // Clients of other ports often say `localhost`, or some name that is only in a certificate.
        let is_beside_the_point =
            !port.is_web() && real.is_none() && evaluator.evaluate(&attempt).cause() == Some(Cause::Host);
        if is_beside_the_point { self.dialled.clone() } else { attempt }
    }

    /// See [`Internet::connect`](super::internet::Internet::connect).
    pub(super) async fn connect(&self, trip: &mut Trip, may_end_at_proxy: bool) -> Result<Link, Failure> {
        let early = self.early().link.take();
        match early.filter(|_| self.dialled.host == trip.attempt.host) {
            Some(link) => trip.judge_at(link.route.peer).map(|()| link),
            None => self.shared.internet.connect(trip, may_end_at_proxy).await,
        }
    }

    async fn take_tls(self, mut guest: Socket) -> io::Result<()> {
        let hello = timeout(OPENING_TIMEOUT, hello::read(&mut guest)).await??;
        let attempt = self.aim(hello.server_name);
        let rules = self.sandbox.rules();
        let verdict = rules.evaluator.evaluate(&attempt);
        let is_read =
            verdict.passes() && (verdict.inspects_http() || !rules.evaluator.injections(&attempt).is_empty());
        if let Some(name) = attempt.host.name().or(attempt.claimed.as_ref()).filter(|_| is_read) {
            return self.intercept(guest, name.clone(), hello.bytes).await;
        }
        let mut trip = self.unread(Protocol::Tls, attempt);
        // The rules by which it was found that nothing needs reading, so that a change since is noticed.
        trip.rules = rules;
        match self.connect(&mut trip, false).await {
            Ok(link) => splice(guest, Some(link), trip, &hello.bytes).await,
            Err(_) if trip.event.cause.is_none() => guest.write_all(&hello::FAILURE).await,
            Err(_) => {
                note_nameless(&mut trip);
                guest.write_all(&hello::REFUSAL).await
            }
        }
    }

    async fn intercept(self, guest: Socket, name: HostName, hello: Vec<u8>) -> io::Result<()> {
        let mint = self.shared.directory.mint.load_full().ok_or(io::ErrorKind::NotConnected)?;
        let acceptor = TlsAcceptor::from(mint.server_config(name.as_str()).map_err(io::Error::other)?);
        match timeout(OPENING_TIMEOUT, interception::accept(acceptor, guest, hello)).await? {
            Ok(guest) => {
                let protocol = proxy::Protocol::negotiated(guest.get_ref().1.alpn_protocol());
                requests::serve(guest, protocol, self, Some(name)).await
            }
            Err(mismatch) => {
                let attempt = self.aim(Some(name.clone()));
                let reason = mismatch.explain(&name, self.sandbox.rules().evaluator.how_to_splice(&attempt));
                self.unread(Protocol::Tls, attempt).refuse(Cause::NotHttp, reason);
                Ok(())
            }
        }
    }

    fn unread(&self, protocol: Protocol, attempt: Attempt) -> Trip {
        self.begin(protocol, Attempt { content: Content::Opaque, ..attempt })
    }

    fn early(&self) -> MutexGuard<'_, Early> {
        self.early.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Says more than that no rule allows an address, where that address was given out for a name.
fn note_nameless(trip: &mut Trip) {
    if let (Host::Address(IpAddr::V4(address)), Some(Cause::Host), Outcome::Denied) =
        (&trip.attempt.host, trip.event.cause, trip.event.verdict)
        && trip.attempt.port.is_web()
        && trip.sandbox.name_at(*address).is_some()
    {
        trip.refuse(Cause::Unsupported, MISSING_HOST_NAME.into());
    }
}

/// Judges a connection that is neither HTTP nor TLS, and returns its link if it passes. Nothing of the guest's
/// has been sent yet, so a server that speaks now has spoken first.
async fn judge_unread(trip: &mut Trip, link: Option<Link>) -> Option<Link> {
    let link = link?;
    let opaque = Attempt { content: Content::Opaque, ..trip.attempt.clone() };
    if !trip.rules.evaluator.evaluate(&opaque).passes()
        && matches!(timeout(GREETING_TIMEOUT, link.socket.peek(&mut [0])).await, Ok(Ok(1..)))
    {
        return Some(link);
    }
    trip.attempt = opaque;
    trip.judge().ok().map(|()| link)
}

/// [`Opening::Other`] also where the server speaks first, or nobody does.
async fn first_words(guest: &Socket, link: Option<&Link>, time_limit: Duration) -> Opening {
    let server_speaks = async {
        match link {
            Some(link) => link.socket.peek(&mut [0]).await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        opening = Opening::of(guest) => opening,
        _ = timeout(time_limit, server_speaks) => Opening::Other,
    }
}

/// With no link, or when anything fails, the guest is reset: a plain close would pass for a whole answer.
async fn splice(
    mut guest: Socket,
    link: Option<Link>,
    mut trip: Trip,
    already_read: &[u8],
) -> io::Result<()> {
    let copy = async {
        let mut link = link?;
        let _tracked = trip.track(link.socket.reset_handle(), Some(guest.reset_handle())).ok()?;
        let far = if trip.event.protocol == Protocol::Tls { Remote::TlsUpstream } else { Remote::Upstream };
        let (activity, upstream) = (Arc::clone(&trip.sandbox.activity), link.socket.reset_handle());
        drop(trip);
        activity.mark(Use::Outbound);
        link.write_all(already_read).await.ok()?;
        proxy::splice(&mut guest, &mut link, far, activity).await.inspect_err(|_| upstream.reset()).ok()
    };
    if copy.await.is_none() {
        guest.reset_handle().reset();
    }
    Ok(())
}

/// Tells a guest that speaks HTTP why, and resets any other.
pub(super) async fn turn_away(guest: Socket, failure: Failure) -> io::Result<()> {
    if timeout(COURTESY, Opening::of(&guest)).await != Ok(Opening::Http) {
        guest.reset_handle().reset();
        return Ok(());
    }
    let answer = |_| {
        let mut response = failure.as_problem();
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        std::future::ready(response)
    };
    Ok(timeout(COURTESY, proxy::serve(guest, proxy::Protocol::Http1, answer)).await?)
}
