//! Handles one request for a preview, over any version of HTTP. Each phase may respond, which ends the request:
//!
//! 1. **Parse**: normalise the request, and drop its hop-by-hop headers.
//! 2. **Resolve**: find the sandbox and port from the host name. ACME challenges are served before this lookup.
//! 3. **Respond locally**: redirect to HTTPS, or allow a CORS preflight.
//! 4. **Check**: remove the credentials from the request and verify them. No earlier phase wakes the sandbox.
//! 5. **Session**: exchange a link's token for a cookie.
//! 6. **Forward**: rewrite the request, run the plugins, send the request to the guest, and rewrite the response.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::header::{self, HeaderName, HeaderValue};
use http::request::Parts;
use http::uri::{Authority, Scheme};
use http::{Method, Request, Response, StatusCode};
use porthole_config::lifecycle::ActivityKind;
use porthole_config::preview::{self, HostMode};
use tracing::Instrument;

use super::access::{self, Grant, TokenSource};
use super::address::PreviewAddress;
use super::dial::{self, IfAsleep};
use super::early_hints::HintSender;
use super::headers::cookies::{self, EdgeCookies};
use super::headers::{self, FetchMetadata, SEC_FETCH_MODE};
use super::quic_limits::RestrictedConnection;
use super::state::EdgeState;
use super::telemetry::RequestTelemetry;
use super::visitor_address::VisitorAddress;
use super::{plugins, port_forward, session, websocket};
use crate::proxy::failure::{Code, Failure};
use crate::proxy::plugins::Chain;
use crate::proxy::{self, Body, InboundRequest, Protocol, Remote, Upgrade, UpgradedStreams};

/// How long a page load waits for a wake before the browser is shown the waking page.
const NAVIGATION_TIMEOUT: Duration = Duration::from_millis(1200);
/// Marks a request that neither wakes the sandbox nor keeps it awake.
static HEALTH_CHECK: HeaderName = HeaderName::from_static("x-porthole-health-check");

async fn run_phases(
    state: &EdgeState,
    client: VisitorAddress,
    enters_frame: bool,
    request: Request<Body>,
) -> Result<Response<Body>, Failure> {
    // 1. Parse
    let mut inbound = InboundRequest::new(request)?;
    let InboundRequest { head, authority, .. } = &mut inbound;

    // 2. Resolve
    if let Some(challenge) = state.certificates.challenge_response(head.uri.path()) {
        return Ok(Response::new(proxy::full(challenge)));
    }
    let preview =
        PreviewAddress::resolve(authority, client.is_https, &state.settings.domain, &state.directory);
    let Some(preview) = preview else {
        // Before control's first snapshot, an unknown name may be a custom domain, so the response is 503 and not 404.
        state.directory.verifier()?;
        return Err(Code::SandboxNotFound.because("This is not the address of a preview."));
    };

    // 3. Respond locally
    let local = redirect_to_https(state, &preview, authority, head).or_else(|| preflight(&preview, head));
    if let Some(response) = local {
        return Ok(response);
    }

    // 4. Check
    let mut cookies = cookies::take_edge_cookies(&mut head.headers, preview.is_https);
    cookies.is_framed |= enters_frame;
    if cookies.session.is_none() && !cookies.http_sessions.is_empty() {
        cookies.session = Box::pin(access::pick_token(state, &preview, &cookies.http_sessions)).await;
    }
    let credential = access::take_credential(head, &state.token_headers, cookies.session.take());
    let credential = credential.as_ref();
    let grant = match access::check(state, &preview, credential, head).await {
        Ok(grant) => grant,
        Err(failure) => {
            return session::redirect_to_login(state, &preview, head, credential, &failure).ok_or(failure);
        }
    };
    if let Some(connection) = head.extensions.remove::<RestrictedConnection>() {
        connection.lift_limits();
    }

    // 5. Session
    let verified = credential.zip(grant.authorization().claims.as_ref());
    if let Some((credential, claims)) = verified
        && let Some(response) = session::establish(state, &preview, head, credential, claims)
    {
        return Ok(response);
    }

    // 6. Forward
    let by_cookie = verified.filter(|(credential, _)| credential.source == TokenSource::Cookie).map(|_| {
        let fetch = FetchMetadata(&head.headers);
        (matches!(fetch.site_relation(), Some("same-site" | "cross-site")), fetch.is_top_level())
    });
    let mut response = forward(state, &preview, &grant, client, &cookies, inbound).await?;
    if let Some((is_cross_origin, is_top_level)) = by_cookie {
        headers::response::isolate_cache(response.headers_mut(), is_cross_origin);
        if is_cross_origin && !is_top_level && response.status().is_redirection() {
            // The redirected request needs its `Referer` to be admitted, and a policy such as Django's would strip it.
            response.headers_mut().remove(header::REFERRER_POLICY);
        }
    }
    Ok(response)
}

/// Runs the phases, turns a failure into an error page or a JSON problem, and records the request's telemetry.
pub(super) async fn handle(
    state: Arc<EdgeState>,
    client: VisitorAddress,
    mut request: Request<Body>,
) -> Response<Body> {
    let fetch = FetchMetadata(request.headers());
    let wants_page = fetch.is_navigation();
    let enters_frame = wants_page
        && fetch.is_frame_navigation()
        && fetch.is_from_cross_site_embedder(&state.settings.embed_origins);
    let alt_svc = state.alt_svc.clone().filter(|_| client.is_https);
    let client = client.behind_proxies(&state.settings.trusted_proxies, request.headers());
    let telemetry = RequestTelemetry::start(&state.telemetry, client, &mut request);
    let served = pin!(run_phases(&state, client, enters_frame, request)).instrument(telemetry.span()).await;
    let is_refused = served.as_ref().is_err_and(|failure| failure.code != Code::Waking);
    let mut response = match served {
        Ok(response) => response,
        Err(failure) if wants_page => {
            let mut page = state.error_pages.render(&failure);
            if failure.code == Code::Waking {
                cookies::set_waking(page.headers_mut(), client.is_https);
            }
            page
        }
        Err(failure) => failure.as_problem(),
    };
    telemetry.finish(&mut response, is_refused);
    // Set the cookie on every response, even the waking page: later requests from the frame do not show that another
    // site embeds it.
    if enters_frame {
        cookies::set_framed(response.headers_mut());
    }
    response.headers_mut().extend(alt_svc.map(|alt_svc| (header::ALT_SVC, alt_svc)));
    response
}

/// The response to every request on a connection that admission control has rejected.
pub(super) fn refuse_connection(
    state: &EdgeState,
    failure: &Failure,
    request: &Request<Body>,
) -> Response<Body> {
    let wants_page = FetchMetadata(request.headers()).is_navigation();
    let mut response = if wants_page { state.error_pages.render(failure) } else { failure.as_problem() };
    if request.version() < http::Version::HTTP_2 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// Plain HTTP is served only for previews under `localhost`.
fn redirect_to_https(
    state: &EdgeState,
    preview: &PreviewAddress<'_>,
    authority: &Authority,
    head: &Parts,
) -> Option<Response<Body>> {
    let needs_https = || preview.custom_domain.is_some() || !state.settings.domain.is_localhost();
    (!preview.is_https && needs_https()).then(|| {
        let origin = preview::origin(true, authority.host(), state.settings.https_port());
        session::redirect(StatusCode::PERMANENT_REDIRECT, &format!("{origin}{}", head.uri))
    })
}

/// Allows a CORS preflight from one of the sandbox's own origins. A preflight carries no credentials, so the edge
/// responds itself and does not wake the sandbox.
fn preflight(preview: &PreviewAddress<'_>, head: &Parts) -> Option<Response<Body>> {
    let method =
        head.headers.get(header::ACCESS_CONTROL_REQUEST_METHOD).filter(|_| head.method == Method::OPTIONS)?;
    let origin = head.headers.get(header::ORIGIN)?;
    preview.port_of(origin.to_str().ok()?)?;

    let mut response = session::empty_response(StatusCode::NO_CONTENT);
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, method.clone());
    headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    if let Some(names) = head.headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    Some(response)
}

async fn forward(
    state: &EdgeState,
    preview: &PreviewAddress<'_>,
    grant: &Grant,
    client: VisitorAddress,
    cookies: &EdgeCookies,
    InboundRequest { mut head, body, mut upgrade, .. }: InboundRequest,
) -> Result<Response<Body>, Failure> {
    if let Some(upgrade) = upgrade.take_if(|_| port_forward::is_requested(&head)) {
        return Box::pin(port_forward::open(state, grant, upgrade)).await;
    }
    let fetch = FetchMetadata(&head.headers);
    let caller = fetch.header(header::ORIGIN).and_then(|origin| preview.port_of(origin));
    let is_page_load = fetch.header(&SEC_FETCH_MODE) == Some("navigate");

    // The waking page reloads itself. That reload carries the waking cookie, and waits for the wake without the short
    // timeout.
    let may_show_waking = is_page_load && head.method == Method::GET && !cookies.saw_waking;
    let mode =
        grant.backend().route().ports.get(&preview.port).map(|settings| settings.host).unwrap_or_default();

    headers::request::rewrite(&mut head.headers, preview, mode, client.address);
    let if_asleep = match head.headers.remove(&HEALTH_CHECK) {
        Some(_) => IfAsleep::DoNotWake,
        None if may_show_waking => IfAsleep::WaitUpTo(NAVIGATION_TIMEOUT),
        None => IfAsleep::Wait,
    };
    let chain = plugins::chain(&state.directory.plugins, grant)?;
    let mut request = Request::from_parts(head, body);
    // Plugins see only the final response, so a hint could leak what they would remove.
    if is_page_load && chain.0.is_empty() {
        HintSender::attach(&mut request);
    }
    let mut response = match chain.on_request(request).await {
        Ok(request) => send_to_guest(state, grant, &chain, request, upgrade, if_asleep).await?,
        Err(stop) => plugins::into_response(stop)?,
    };
    let headers = response.headers_mut();
    headers::response::sanitize(headers, cookies.is_framed);
    let caller = caller.filter(|_| mode == HostMode::Localhost);
    headers::response::rewrite_localhost_urls(headers, preview, grant.authorization().ports(), caller);
    if !state.settings.embed_origins.is_empty() {
        headers::response::allow_framing(headers, &state.settings.embed_origins);
    }

    Ok(response)
}

async fn send_to_guest(
    state: &EdgeState,
    grant: &Grant,
    chain: &Chain,
    mut request: Request<Body>,
    upgrade: Option<Upgrade>,
    if_asleep: IfAsleep,
) -> Result<Response<Body>, Failure> {
    // gRPC needs HTTP/2. Everything else is sent as HTTP/1.1, which every server supports.
    let protocol = if proxy::is_grpc(request.headers()) { Protocol::Http2 } else { Protocol::Http1 };
    protocol.adapt_request(&mut request, Scheme::HTTP)?;
    let activity = Arc::clone(grant.backend().activity());
    let in_use = (if_asleep != IfAsleep::DoNotWake).then(|| activity.hold(ActivityKind::Request));
    if in_use.is_some() {
        let activity = Arc::clone(&activity);
        let on_progress = move || activity.mark_and_wake(ActivityKind::Request);
        request = request.map(|body| proxy::body_with_progress(body, on_progress));
    }
    let sent = match dial::send(state, grant, protocol, request, if_asleep).await {
        Ok(sent) => sent,
        Err(failure) => {
            let failure = Box::pin(dial::not_found_if_deleted(state, grant, failure)).await;
            return chain.failure().map_or(Err(failure), plugins::into_response);
        }
    };
    // An upgraded connection may never end, so only its traffic keeps the sandbox awake, and a pause does not wait
    // for it.
    let in_flight =
        (sent.response.status() != StatusCode::SWITCHING_PROTOCOLS).then_some((sent.in_flight, in_use));
    let serve_upgraded = async |UpgradedStreams { client, server, is_websocket }| match is_websocket {
        true => websocket::relay(server, client, activity).await,
        false => proxy::splice(server, client, Remote::Visitor, activity).await,
    };
    let mut response = proxy::relay(sent.response, upgrade, (sent.registration, in_flight), serve_upgraded)?;
    chain.on_response(&mut response).await.map_or_else(plugins::into_response, |()| Ok(response))
}
