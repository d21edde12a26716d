//! Sniffs the protocol of a guest's TCP connection, and then refuses it, splices it, or serves it as HTTP.

mod client_hello;
mod interception;
mod sniff;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::{CONNECTION, HeaderValue};
use porthole_config::lifecycle::ActivityKind;
use porthole_config::log::Protocol;
use porthole_config::policy::{Attempt, Cause, Content, MISSING_HOST_NAME, Outcome};
use porthole_config::{Host, HostName};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use self::sniff::Sniffed;
use super::connection::GuestConnection;
use super::egress_attempt::EgressAttempt;
use super::upstream::UpstreamStream;
use super::{logins, requests};
use crate::proxy::failure::Failure;
use crate::proxy::limits::Permit;
use crate::proxy::{self, Remote, Socket};

/// How long to wait for the guest's first bytes or TLS handshake, when the verdict depends on them.
const SNIFF_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for the guest's first bytes, when they would only improve the log entry or the error.
const SHORT_SNIFF_TIMEOUT: Duration = Duration::from_millis(500);
/// How long to wait for a server's greeting, when the policy allows a protocol other than HTTP and TLS only
/// if the server speaks first.
const GREETING_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) async fn serve(mut connection: GuestConnection, guest: Socket, permit: Permit) -> io::Result<()> {
    connection.permit = Some(Arc::new(permit));
    if connection.sandbox.rules().evaluator.login(&connection.by_address).is_some() {
        return Box::pin(logins::serve(connection, guest)).await;
    }
    let GuestConnection { shared, sandbox, target, by_address, .. } = &connection;
    let (rules, is_web) = (sandbox.rules(), by_address.port.is_web());
    let (verdict, injections) =
        (rules.evaluator.evaluate(by_address), rules.evaluator.injections(by_address));
    let may_connect = match verdict.outcome {
        Outcome::Allowed | Outcome::Audited => true,
        Outcome::Asked | Outcome::Denied => false,
    };
    let expects_http =
        is_web || verdict.inspects_http() || injections.iter().any(|injection| injection.plaintext);
    let is_tls_or_http = |sniffed: Sniffed| sniffed == Sniffed::Tls || sniffed.http(expects_http).is_some();

    // On ports 80 and 443 the guest almost always speaks first and names its host, so wait before dialling.
    let wait = if may_connect { SHORT_SNIFF_TIMEOUT } else { SNIFF_TIMEOUT };
    let early = if is_web { timeout(wait, Sniffed::peek(&guest)).await.ok() } else { None };
    let sniffed = match early {
        Some(sniffed) if is_tls_or_http(sniffed) => sniffed,
        // Clients open spare connections to the addresses of allowed names and drop them unused. Log no denial.
        Some(Sniffed::Closed) | None if is_web && !may_connect && sandbox.name_at(*target.ip()).is_some() => {
            return Ok(());
        }
        // In some protocols the server speaks first, so dial before sniffing any longer.
        _ => {
            let attempt = Attempt { content: Content::ServerFirst, ..by_address.clone() };
            let mut egress = connection.begin(Protocol::Tcp, attempt);
            let mut upstream = match shared.dialer.connect(&mut egress, false).await {
                Err(failure) if egress.event.cause.is_none() => return reject(guest, failure).await,
                upstream => upstream.ok(),
            };
            let must_sniff = (may_connect || verdict.outcome == Outcome::Asked)
                && (expects_http || !injections.is_empty());
            let wait = if must_sniff { SNIFF_TIMEOUT } else { SHORT_SNIFF_TIMEOUT };
            let sniffed = sniff_unless_server_speaks(&guest, upstream.as_ref(), wait).await;
            if !is_tls_or_http(sniffed) {
                if egress.event.cause == Some(Cause::Ask) && sniffed != Sniffed::Closed {
                    upstream = connection.connect_if_approved(&guest, &mut egress).await.ok();
                }
                let upstream = evaluate_opaque(&mut egress, upstream).await;
                explain_missing_host_name(&mut egress);
                return splice(guest, upstream, egress, &[]).await;
            }
            connection.keep_preconnect(egress, upstream);
            sniffed
        }
    };
    drop(rules);
    match sniffed.http(expects_http) {
        Some(protocol) => requests::serve(guest, protocol, connection, None).await,
        None => serve_tls(connection, guest).await,
    }
}

/// Reads the SNI, and then intercepts, splices or refuses the connection.
async fn serve_tls(connection: GuestConnection, mut guest: Socket) -> io::Result<()> {
    let hello = timeout(SNIFF_TIMEOUT, client_hello::read(&mut guest)).await??;
    let attempt = connection.attempt_for(hello.server_name);
    let rules = connection.sandbox.rules();
    let verdict = rules.evaluator.evaluate(&attempt);
    let intercepts = match verdict.outcome {
        Outcome::Allowed | Outcome::Audited | Outcome::Asked => {
            verdict.inspects_http() || !rules.evaluator.injections(&attempt).is_empty()
        }
        // `connect_if_approved` below evaluates the attempt again, and logs the denial.
        Outcome::Denied => false,
    };
    if let Some(name) = attempt.host.name().or(attempt.claimed.as_ref()).filter(|_| intercepts) {
        return intercept(connection, guest, name.clone(), hello.bytes).await;
    }
    let mut egress = connection.begin_opaque(Protocol::Tls, attempt);
    // Start from the rules that decided against interception, so that `recheck` notices any later change.
    egress.rules = rules;
    match connection.connect_if_approved(&guest, &mut egress).await {
        Ok(upstream) => splice(guest, Some(upstream), egress, &hello.bytes).await,
        Err(_) if egress.event.cause.is_none() => guest.write_all(&client_hello::INTERNAL_ERROR_ALERT).await,
        Err(_) => {
            explain_missing_host_name(&mut egress);
            guest.write_all(&client_hello::ACCESS_DENIED_ALERT).await
        }
    }
}

async fn intercept(
    connection: GuestConnection,
    guest: Socket,
    name: HostName,
    hello: Vec<u8>,
) -> io::Result<()> {
    let issuer = connection.shared.issuer.load_full().ok_or(io::ErrorKind::NotConnected)?;
    let acceptor = TlsAcceptor::from(issuer.server_config(name.as_str()).map_err(io::Error::other)?);
    match timeout(SNIFF_TIMEOUT, interception::accept(acceptor, guest, hello)).await? {
        Ok(guest) => {
            let protocol = proxy::Protocol::negotiated(guest.get_ref().1.alpn_protocol());
            requests::serve(guest, protocol, connection, Some(name)).await
        }
        Err(error) => {
            let attempt = connection.attempt_for(Some(name.clone()));
            let reason = error.explain(&name, connection.sandbox.rules().evaluator.how_to_splice(&attempt));
            connection.begin_opaque(Protocol::Tls, attempt).refuse(Cause::NotHttp, reason);
            Ok(())
        }
    }
}

/// Gives a better reason than "no rule allows this host" when the denied address came from the DNS answer for
/// an allowed name: the traffic did not name that host.
fn explain_missing_host_name(egress: &mut EgressAttempt) {
    if let (Host::Address(IpAddr::V4(address)), Some(Cause::Host), Outcome::Denied) =
        (&egress.attempt.host, egress.event.cause, egress.event.verdict)
        && egress.attempt.port.is_web()
        && egress.sandbox.name_at(*address).is_some()
    {
        egress.refuse(Cause::Unsupported, MISSING_HOST_NAME);
    }
}

/// Evaluates a connection that is neither HTTP nor TLS, and returns `upstream` if the connection is allowed.
/// No guest bytes have been forwarded yet, so any bytes from the server prove that the server speaks first.
async fn evaluate_opaque(
    egress: &mut EgressAttempt,
    upstream: Option<UpstreamStream>,
) -> Option<UpstreamStream> {
    let upstream = upstream?;
    let opaque = Attempt { content: Content::Opaque, ..egress.attempt.clone() };
    let needs_greeting = match egress.rules.evaluator.evaluate(&opaque).outcome {
        Outcome::Allowed | Outcome::Audited => false,
        Outcome::Asked | Outcome::Denied => true,
    };
    if needs_greeting
        && matches!(timeout(GREETING_TIMEOUT, upstream.socket.peek(&mut [0])).await, Ok(Ok(1..)))
    {
        return Some(upstream);
    }
    egress.attempt = opaque;
    egress.evaluate().ok().map(|()| upstream)
}

/// Sniffs the guest's protocol. Returns [`Sniffed::Other`] if the server speaks first, or if nobody speaks in
/// time.
async fn sniff_unless_server_speaks(
    guest: &Socket,
    upstream: Option<&UpstreamStream>,
    wait: Duration,
) -> Sniffed {
    let server_speaks = async {
        match upstream {
            Some(upstream) => upstream.socket.peek(&mut [0]).await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        sniffed = Sniffed::peek(guest) => sniffed,
        _ = timeout(wait, server_speaks) => Sniffed::Other,
    }
}

/// Copies bytes in both directions. Without an upstream, or on any error, the guest's connection is reset,
/// since the guest could take a normal close for a complete response.
async fn splice(
    mut guest: Socket,
    upstream: Option<UpstreamStream>,
    mut egress: EgressAttempt,
    already_read: &[u8],
) -> io::Result<()> {
    let copy = async {
        let mut upstream = upstream?;
        let _tracked = egress.track(upstream.socket.reset_handle(), Some(guest.reset_handle())).ok()?;
        let remote =
            if egress.event.protocol == Protocol::Tls { Remote::TlsUpstream } else { Remote::Upstream };
        let activity = Arc::clone(&egress.sandbox.activity);
        drop(egress);
        activity.mark(ActivityKind::Outbound);
        upstream.write_all(already_read).await.ok()?;
        let spliced = proxy::splice(&mut guest, &mut upstream, remote, activity).await;
        spliced.inspect_err(|_| upstream.socket.reset_handle().reset()).ok()
    };
    if copy.await.is_none() {
        guest.reset_handle().reset();
    }
    Ok(())
}

/// Sends `failure` as a response if the guest speaks HTTP, and otherwise resets the connection.
pub(super) async fn reject(guest: Socket, failure: Failure) -> io::Result<()> {
    if timeout(SHORT_SNIFF_TIMEOUT, Sniffed::peek(&guest)).await != Ok(Sniffed::Http) {
        guest.reset_handle().reset();
        return Ok(());
    }
    let respond = |_| {
        let mut response = failure.as_problem();
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        std::future::ready(response)
    };
    Ok(timeout(SHORT_SNIFF_TIMEOUT, proxy::serve(guest, proxy::Protocol::Http1, respond)).await?)
}
