//! Takes a request off the hop that it came by, and puts its answer back on that hop.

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

use super::early::Lingering;
use super::upload::UploadGuard;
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

/// A request as HTTP/1.1 would carry it: a path, one `Host`, one `Cookie`, and nothing of the last hop.
pub(crate) struct InboundRequest {
    pub(crate) head: Parts,
    pub(crate) authority: Authority,
    pub(crate) body: Body,
    pub(crate) upgrade: Option<Upgrade>,
}

/// A client's wish to leave HTTP.
pub(crate) struct Upgrade {
    pub(crate) client: OnUpgrade,
    /// HTTP/2 asks with CONNECT and hears 200, where HTTP/1.1 asks with GET and hears 101.
    by_connect: bool,
}

/// The two ends of an upgrade that the server has accepted.
pub(crate) struct UpgradedStreams {
    pub(crate) client: TokioIo<Upgraded>,
    pub(crate) server: TokioIo<Upgraded>,
    /// As the server's answer says.
    pub(crate) is_websocket: bool,
}

impl InboundRequest {
    pub(crate) fn new(request: Request<Body>) -> Result<Self, Failure> {
        let (mut head, body) = request.into_parts();
        let authority =
            authority_of(&head).ok_or(Code::BadRequest.because("A request must name exactly one host."))?;
        let wish = upgrade_wish(&mut head)?;
        let wants_trailers =
            list(&head.headers, &header::TE).any(|item| item.eq_ignore_ascii_case("trailers"));

        strip_hop(&mut head.headers);
        check_length(&mut head.headers, &body)?;
        join_cookies(&mut head.headers);
        head.headers.insert(
            header::HOST,
            HeaderValue::from_str(authority.as_str()).expect("an authority is visible ASCII"),
        );
        if wants_trailers {
            head.headers.insert(header::TE, HeaderValue::from_static("trailers"));
        }
        if !body.is_end_stream() && wish.is_none() && !head.headers.contains_key(header::CONTENT_LENGTH) {
            head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        let upgrade = wish.map(|(protocol, upgrade)| {
            head.headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
            head.headers.insert(header::UPGRADE, protocol);
            upgrade
        });
        head.uri = head.uri.path_and_query().cloned().map_or_else(|| Uri::from_static("/"), Uri::from);
        head.version = Version::HTTP_11;
        let body = match body.is_end_stream() {
            true => body,
            false => Lingering { body, is_coming: !head.headers.contains_key(header::EXPECT) }.boxed_unsync(),
        };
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

fn upgrade_wish(head: &mut Parts) -> Result<Option<(HeaderValue, Upgrade)>, Failure> {
    let client = head.extensions.remove::<OnUpgrade>();
    if head.method == Method::CONNECT {
        let protocol = head.extensions.remove::<hyper::ext::Protocol>();
        let Some(client) =
            client.filter(|_| protocol.is_some_and(|protocol| protocol.as_str() == "websocket"))
        else {
            return Err(Code::BadRequest.because("CONNECT is served only for WebSocket over HTTP/2."));
        };
        let mut nonce = [0; 16];
        aws_lc_rs::rand::fill(&mut nonce).expect("the system has randomness");
        let key = HeaderValue::try_from(BASE64_STANDARD.encode(nonce)).expect("base64 is visible ASCII");
        head.headers.insert(header::SEC_WEBSOCKET_KEY, key);
        head.method = Method::GET;
        return Ok(Some((HeaderValue::from_static("websocket"), Upgrade { client, by_connect: true })));
    }
    let Some(client) = client else { return Ok(None) };
    let is_asked = list(&head.headers, &header::CONNECTION).any(|item| item.eq_ignore_ascii_case("upgrade"));
    // A tunnel of HTTP/2 would carry further requests that nobody checks.
    let is_http =
        list(&head.headers, &header::UPGRADE).any(|item| item.to_ascii_lowercase().starts_with('h'));
    let protocol = head
        .headers
        .get(header::UPGRADE)
        .filter(|value| is_asked && !is_http && value.to_str().is_ok())
        .cloned();
    Ok(protocol.map(|protocol| (protocol, Upgrade { client, by_connect: false })))
}

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    let subtype =
        headers.get(header::CONTENT_TYPE).and_then(|kind| kind.as_bytes().strip_prefix(b"application/grpc"));
    matches!(subtype, Some([] | [b'+' | b';', ..]))
}

/// The items of a comma-separated header.
fn list<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(','))
        .map(str::trim)
}

fn strip_hop(headers: &mut HeaderMap) {
    if !headers.keys().any(|name| HOP_BY_HOP.contains(name)) {
        return;
    }
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    let named: Vec<_> =
        list(headers, &header::CONNECTION).filter_map(|name| HeaderName::try_from(name).ok()).collect();
    for name in named.iter().chain(&HOP_BY_HOP) {
        headers.remove(name);
    }
}

/// Not every protocol's library sees to this. A server that waited for a body which is not sent would take the next
/// request for it.
fn check_length(headers: &mut HeaderMap, body: &Body) -> Result<(), Failure> {
    let read = |value: &HeaderValue| {
        value.to_str().ok().filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()))?.parse::<u64>().ok()
    };
    let mut lengths = headers.get_all(header::CONTENT_LENGTH).iter().map(read).peekable();
    let Some(first) = lengths.next() else { return Ok(()) };
    let (is_repeated, is_agreed) = (lengths.peek().is_some(), lengths.all(|other| other == first));
    let length = first
        .filter(|length| is_agreed && (*length == 0 || !body.is_end_stream()))
        .ok_or(Code::BadRequest.because("Content-Length must be one number, and true."))?;
    if is_repeated {
        headers.insert(header::CONTENT_LENGTH, length.into());
    }
    Ok(())
}

/// HTTP/2 and HTTP/3 split them, and many HTTP/1.1 servers read only the first.
fn join_cookies(headers: &mut HeaderMap) {
    if headers.get_all(header::COOKIE).iter().nth(1).is_some() {
        let joined = headers
            .get_all(header::COOKIE)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect::<Vec<_>>()
            .join(&b"; "[..]);
        headers.insert(header::COOKIE, HeaderValue::try_from(joined).expect("values joined are a value"));
    }
}

/// Turns an upstream's answer into the client's. `held` is dropped when the body or the tunnel ends.
pub(crate) fn relay<F: Future + Send>(
    mut response: Response<Incoming>,
    upgrade: Option<Upgrade>,
    held: impl Send + 'static,
    carry: impl FnOnce(UpgradedStreams) -> F + Send + 'static,
) -> Result<Response<Body>, Failure> {
    let held = (held, response.extensions_mut().remove::<Arc<UploadGuard>>());
    let protocol = upgrade.as_ref().and_then(|_| response.headers().get(header::UPGRADE).cloned());
    strip_hop(response.headers_mut());
    response.headers_mut().remove(PORTHOLE_ERROR);
    settle_length(&mut response);
    *response.version_mut() = Version::HTTP_11;

    match (response.status(), upgrade) {
        (StatusCode::SWITCHING_PROTOCOLS, Some(Upgrade { client, by_connect })) => {
            let is_websocket = protocol
                .as_ref()
                .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"));
            let (server, held) = (hyper::upgrade::on(&mut response), (held, drain::work()));
            interrupt::spawn(async move {
                if let Ok((client, server)) = tokio::try_join!(client, server) {
                    carry(UpgradedStreams {
                        client: TokioIo::new(client),
                        server: TokioIo::new(server),
                        is_websocket,
                    })
                    .await;
                }
                drop(held);
            });
            if by_connect {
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
            Err(Code::UpstreamFailed.because("The server switched protocols unasked."))
        }
        // To CONNECT, any success would mean that the tunnel stands.
        (status, Some(Upgrade { by_connect: true, .. })) if status.is_success() => {
            Err(Code::UpstreamFailed.because("The server did not accept the WebSocket."))
        }
        _ => Ok(response.map(|body| super::body_with_guard(body, held))),
    }
}

/// HTTP/1.1 forgives a length that is said twice, or said of a 204. Later versions do not.
fn settle_length(response: &mut Response<Incoming>) {
    let first_of_several = {
        let mut lengths = list(response.headers(), &header::CONTENT_LENGTH);
        lengths.next().filter(|_| lengths.next().is_some()).and_then(|first| first.parse::<u64>().ok())
    };
    if response.status() == StatusCode::NO_CONTENT {
        response.headers_mut().remove(header::CONTENT_LENGTH);
    } else if let Some(length) = first_of_several {
        response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
    }
}
