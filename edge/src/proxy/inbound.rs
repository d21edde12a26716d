//! Translates between the client's hop and the upstream's: normalises a request, strips hop-by-hop headers in both
//! directions, and completes protocol upgrades.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::uri::Authority;
use http::{Method, Request, Response, StatusCode, Uri, Version};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use porthole_runtime::drain;

use super::body::ObservedBody;
use super::early_response::Linger;
use super::headers::has_any;
use super::upload_guard::UploadGuard;
use super::{Body, interrupt};
use crate::proxy::failure::{Code, Failure, PORTHOLE_ERROR};

static HOP_BY_HOP: [HeaderName; 7] = [
    header::CONNECTION,
    header::TE,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
    HeaderName::from_static("http2-settings"),
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];

/// A request normalised to HTTP/1.1: an origin-form target, one `Host`, one `Cookie`, and none of the client's
/// hop-by-hop headers.
pub(crate) struct InboundRequest {
    pub(crate) head: Parts,
    pub(crate) authority: Authority,
    pub(crate) body: Body,
    pub(crate) upgrade: Option<Upgrade>,
}

/// A client's request to switch protocols, as for a WebSocket.
#[derive(Clone)]
pub(crate) struct Upgrade {
    pub(crate) client: OnUpgrade,
    /// HTTP/2 upgrades with an extended CONNECT and status 200 (RFC 8441), and HTTP/1.1 with GET and status 101.
    pub(crate) is_extended_connect: bool,
}

/// The two ends of an upgrade that the server has accepted.
pub(crate) struct UpgradedStreams {
    pub(crate) client: TokioIo<Upgraded>,
    pub(crate) server: TokioIo<Upgraded>,
    /// Whether the server's `Upgrade` header names WebSocket.
    pub(crate) is_websocket: bool,
}

impl InboundRequest {
    pub(crate) fn new(request: Request<Body>) -> Result<Self, Failure> {
        let (mut head, body) = request.into_parts();
        let authority =
            authority_of(&head).ok_or(Code::BadRequest.because("A request must name exactly one host."))?;
        let requested = take_upgrade(&mut head)?;
        let wants_trailers = has_any(&head.headers, [&header::TE])
            && list_items(&head.headers, &header::TE).any(|item| item.eq_ignore_ascii_case("trailers"));

        strip_hop_by_hop(&mut head.headers);
        if has_any(&head.headers, [&header::CONTENT_LENGTH]) {
            check_content_length(&mut head.headers, &body)?;
        }
        if has_repeats(&head.headers) {
            join_cookies(&mut head.headers);
        }
        // `Connection: host` has removed the header.
        if head.uri.authority().is_some() || !has_any(&head.headers, [&header::HOST]) {
            let host = HeaderValue::from_str(authority.as_str()).expect("an authority is visible ASCII");
            head.headers.insert(header::HOST, host);
        }
        if wants_trailers {
            head.headers.insert(header::TE, HeaderValue::from_static("trailers"));
        }
        if !body.is_end_stream() && requested.is_none() && !head.headers.contains_key(header::CONTENT_LENGTH)
        {
            head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        let upgrade = requested.map(|(protocol, upgrade)| {
            head.headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
            head.headers.insert(header::UPGRADE, protocol);
            upgrade
        });
        if head.uri.authority().is_some() || head.uri.path_and_query().is_none() {
            head.uri = head.uri.path_and_query().cloned().map_or_else(|| Uri::from_static("/"), Uri::from);
        }
        head.version = Version::HTTP_11;
        let linger = || Linger { is_sending: !head.headers.contains_key(header::EXPECT) };
        let body = if body.is_end_stream() { body } else { ObservedBody(body, linger()).boxed_unsync() };
        Ok(Self { head, authority, body, upgrade })
    }
}

fn authority_of(head: &Parts) -> Option<Authority> {
    let mut hosts =
        head.headers.get_all(header::HOST).iter().map(|host| Authority::try_from(host.as_bytes()).ok());
    let authority = match (head.uri.authority(), hosts.next(), hosts.next()) {
        (Some(target), None, _) => target.clone(),
        (None, Some(host), None) => host?,
        (Some(target), Some(host), None) => host.filter(|host| host == target)?,
        _ => return None,
    };
    Some(authority).filter(|authority| !authority.as_str().contains('@'))
}

fn take_upgrade(head: &mut Parts) -> Result<Option<(HeaderValue, Upgrade)>, Failure> {
    let client = head.extensions.remove::<OnUpgrade>();
    if head.method == Method::CONNECT {
        let protocol = head.extensions.remove::<hyper::ext::Protocol>();
        let is_websocket = protocol.is_some_and(|protocol| protocol.as_str() == "websocket");
        let Some(client) = client.filter(|_| is_websocket) else {
            return Err(Code::BadRequest.because("CONNECT is served only for WebSocket over HTTP/2."));
        };
        let mut nonce = [0; 16];
        aws_lc_rs::rand::fill(&mut nonce).expect("the system has randomness");
        let key = HeaderValue::try_from(BASE64_STANDARD.encode(nonce)).expect("base64 is visible ASCII");
        head.headers.insert(header::SEC_WEBSOCKET_KEY, key);
        head.method = Method::GET;
        let upgrade = Upgrade { client, is_extended_connect: true };
        return Ok(Some((HeaderValue::from_static("websocket"), upgrade)));
    }
    let Some(client) = client else { return Ok(None) };
    let is_requested =
        list_items(&head.headers, &header::CONNECTION).any(|item| item.eq_ignore_ascii_case("upgrade"));
    // An upgrade to another version of HTTP, such as `h2c`, would carry further requests past the checks.
    let is_http =
        list_items(&head.headers, &header::UPGRADE).any(|item| item.to_ascii_lowercase().starts_with('h'));
    let is_served = |protocol: &&HeaderValue| is_requested && !is_http && protocol.to_str().is_ok();
    let protocol = head.headers.get(header::UPGRADE).filter(is_served).cloned();
    Ok(protocol.map(|protocol| (protocol, Upgrade { client, is_extended_connect: false })))
}

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    let kind = super::headers::get(headers, &header::CONTENT_TYPE);
    let subtype = kind.and_then(|kind| kind.as_bytes().strip_prefix(b"application/grpc"));
    matches!(subtype, Some([] | [b'+' | b';', ..]))
}

/// The items of a comma-separated header.
fn list_items<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let lists = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim)
}

fn has_repeats(headers: &HeaderMap) -> bool {
    headers.len() > headers.keys_len()
}

fn strip_hop_by_hop(headers: &mut HeaderMap) {
    if !has_any(headers, HOP_BY_HOP.each_ref()) {
        return;
    }
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    let named: Vec<_> =
        list_items(headers, &header::CONNECTION).filter_map(|name| HeaderName::try_from(name).ok()).collect();
    for name in named.iter().chain(&HOP_BY_HOP) {
        headers.remove(name);
    }
}

/// Validates `Content-Length`, which not every protocol library does. A server that expects a body that never comes
/// would read the next request as that body (request smuggling).
fn check_content_length(headers: &mut HeaderMap, body: &Body) -> Result<(), Failure> {
    let read = |value: &HeaderValue| {
        value.to_str().ok().filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()))?.parse::<u64>().ok()
    };
    let mut lengths = headers.get_all(header::CONTENT_LENGTH).iter().map(read).peekable();
    let Some(first) = lengths.next() else { return Ok(()) };
    let (is_repeated, is_agreed) = (lengths.peek().is_some(), lengths.all(|other| other == first));
    let length = first
        .filter(|length| is_agreed && (*length == 0 || !body.is_end_stream()))
        .ok_or(Code::BadRequest.because("Content-Length must be one number, and match the body."))?;
    if is_repeated {
        headers.insert(header::CONTENT_LENGTH, length.into());
    }
    Ok(())
}

/// Joins `Cookie` headers into one. HTTP/2 and HTTP/3 clients send several, and many HTTP/1.1 servers read only the
/// first.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies = || headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes);
    if cookies().nth(1).is_some() {
        let joined = HeaderValue::try_from(Vec::from_iter(cookies()).join(&b"; "[..]));
        headers.insert(header::COOKIE, joined.expect("joined header values are a valid header value"));
    }
}

/// Turns an upstream's response into the client's response. After an upgrade, `serve_upgraded` runs in a new task.
/// `held` is dropped when the body or the upgraded connection ends.
pub(crate) fn relay<F: Future + Send>(
    mut response: Response<Incoming>,
    upgrade: Option<Upgrade>,
    held: impl Send + 'static,
    serve_upgraded: impl FnOnce(UpgradedStreams) -> F + Send + 'static,
) -> Result<Response<Body>, Failure> {
    let held = (held, response.extensions_mut().remove::<Arc<UploadGuard>>());
    let protocol = upgrade.as_ref().and_then(|_| response.headers().get(header::UPGRADE).cloned());
    strip_hop_by_hop(response.headers_mut());
    super::headers::remove(response.headers_mut(), &PORTHOLE_ERROR);
    normalize_content_length(&mut response);
    *response.version_mut() = Version::HTTP_11;

    match (response.status(), upgrade) {
        (StatusCode::SWITCHING_PROTOCOLS, Some(Upgrade { client, is_extended_connect })) => {
            let is_websocket = protocol.iter().any(|name| name.as_bytes().eq_ignore_ascii_case(b"websocket"));
            let (server, held) = (hyper::upgrade::on(&mut response), (held, drain::work()));
            interrupt::spawn(async move {
                if let Ok((client, server)) = tokio::try_join!(client, server) {
                    let (client, server) = (TokioIo::new(client), TokioIo::new(server));
                    serve_upgraded(UpgradedStreams { client, server, is_websocket }).await;
                }
                drop(held);
            });
            if is_extended_connect {
                *response.status_mut() = StatusCode::OK;
                response.headers_mut().remove(header::SEC_WEBSOCKET_ACCEPT);
                response.headers_mut().remove(header::CONTENT_LENGTH);
            } else {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
                response.headers_mut().extend(protocol.map(|protocol| (header::UPGRADE, protocol)));
            }
            Ok(response.map(|_| super::empty()))
        }
        (StatusCode::SWITCHING_PROTOCOLS, None) => {
            Err(Code::UpstreamFailed.because("The server switched protocols without being asked to."))
        }
        // A client that sent CONNECT would take any 2xx status to mean that the WebSocket is open.
        (status, Some(Upgrade { is_extended_connect: true, .. })) if status.is_success() => {
            Err(Code::UpstreamFailed.because("The server did not accept the WebSocket."))
        }
        _ => Ok(response.map(|body| super::body_with_guard(body, held))),
    }
}

/// Removes a repeated `Content-Length`, or one on a 204. HTTP/1.1 clients tolerate both, but HTTP/2 and HTTP/3
/// clients do not.
fn normalize_content_length(response: &mut Response<Incoming>) {
    let (status, headers) = (response.status(), response.headers_mut());
    let is_list = |lengths: &HeaderValue| has_repeats(headers) || lengths.as_bytes().contains(&b',');
    if status == StatusCode::NO_CONTENT {
        headers.remove(header::CONTENT_LENGTH);
    } else if headers.get(header::CONTENT_LENGTH).is_some_and(is_list) {
        let mut lengths = list_items(headers, &header::CONTENT_LENGTH);
        let first =
            lengths.next().filter(|_| lengths.next().is_some()).and_then(|first| first.parse::<u64>().ok());
        drop(lengths);
        if let Some(length) = first {
            headers.insert(header::CONTENT_LENGTH, length.into());
        }
    }
}
