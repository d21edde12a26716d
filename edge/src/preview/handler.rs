//! Handles one request for a preview, over any version of HTTP. Each phase may respond, which ends the request:
//!
//! 1. **Parse**: normalise the request, and drop its hop-by-hop headers.
//! 2. **Resolve**: find the sandbox and port from the host name. ACME challenges and the sign-in host are served here.
//! 3. **Respond locally**: redirect to HTTPS, or allow a CORS preflight.
//! 4. **Check**: remove the credentials from the request and verify them. No earlier phase wakes the sandbox.
//! 5. **Session**: exchange a link's token for a cookie.
//! 6. **Forward**: rewrite the request, run the plugins, send the request to the guest, and rewrite the response.

use std::pin::pin;
use std::sync::Arc;

use http::header::{self, HeaderValue};
use http::request::Parts;
use http::uri::Authority;
use http::{Method, Request, Response, StatusCode};
use porthole_config::preview;
use tracing::Instrument;

use super::access;
use super::address::PreviewAddress;
use super::authorization::Authorization;
use super::connection::VisitorConnection;
use super::credentials::{Credential, Credentials, TokenSource};
use super::forward::forward;
use super::headers::{self, FetchMetadata, cookies};
use super::quic_limits::RestrictedConnection;
use super::request_record::RequestRecord;
use super::state::EdgeState;
use super::telemetry::RequestTelemetry;
use super::visitor_address::VisitorAddress;
use super::{cross_site_form, service_worker, session, sign_in};
use crate::proxy::failure::{Code, Failure, PORTHOLE_ERROR};
use crate::proxy::{self, Body, InboundRequest};

/// What the phases have found out, for the response to a failure and for the access log.
#[derive(Default)]
struct RequestContext {
    /// The request's `Origin`, if that is one of the sandbox's own.
    own_origin: Option<HeaderValue>,
    authorization: Option<Arc<Authorization>>,
}

async fn run_phases(
    connection: &VisitorConnection,
    client: VisitorAddress,
    enters_frame: bool,
    request: Request<Body>,
    context: &mut RequestContext,
) -> Result<Response<Body>, Failure> {
    // 1. Parse
    let (state, inbound) = (&*connection.state, InboundRequest::new(request)?);
    let InboundRequest { head, authority, .. } = &inbound;

    // 2. Resolve
    if let Some(challenge) = state.certificates.challenge_response(head.uri.path()) {
        return Ok(Response::new(proxy::full(challenge)));
    }
    if let Some(provider) =
        state.provider.as_ref().filter(|_| client.is_https && sign_in::is_host(state, authority))
    {
        return Box::pin(sign_in::serve(state, provider, head)).await;
    }
    let Some(preview) = connection.resolve(authority, client.is_https) else {
        // Before control's first snapshot, an unknown name may be a custom domain, so the response is 503 and not 404.
        state.directory.verifier()?;
        return Err(Code::SandboxNotFound.because("This is not the address of a preview."));
    };
    let is_own =
        |origin: &&HeaderValue| origin.to_str().is_ok_and(|origin| preview.port_of(origin).is_some());
    context.own_origin = proxy::headers::get(&head.headers, &header::ORIGIN).filter(is_own).cloned();

    // 3. Respond locally
    let local = redirect_to_https(state, &preview, authority, head)
        .or_else(|| preflight(context.own_origin.as_ref()?, head));
    if let Some(response) = local {
        return Ok(response);
    }

    let mut record = RequestRecord::start(&state.directory, &preview, head);
    record.is_extended_connect = inbound.upgrade.as_ref().is_some_and(|upgrade| upgrade.is_extended_connect);
    let outcome = check_and_forward(
        state,
        &preview,
        connection.forwarded_for(client),
        enters_frame,
        inbound,
        &mut record,
    )
    .await;
    context.authorization = record.grant.as_ref().map(|grant| Arc::clone(grant.authorization()));
    record.finish(&outcome);
    outcome
}

async fn check_and_forward(
    state: &EdgeState,
    preview: &PreviewAddress,
    forwarded_for: HeaderValue,
    enters_frame: bool,
    mut inbound: InboundRequest,
    record: &mut RequestRecord<'_>,
) -> Result<Response<Body>, Failure> {
    // 4. Check
    let head = &mut inbound.head;
    let mut cookies = cookies::take_edge_cookies(&mut head.headers, preview.is_https);
    cookies.is_framed |= enters_frame;
    if cookies.session.is_none() && !cookies.http_sessions.is_empty() {
        cookies.session = Box::pin(access::pick_token(state, preview, &cookies.http_sessions)).await;
    }
    let credentials = Credentials::take(head, &state.token_headers, &preview.origin, cookies.session.take());
    let (grant, credential) = match access::check(state, preview, &credentials, head).await {
        Ok((grant, credential)) => (&*record.grant.insert(grant), credential),
        Err(failure) => return Box::pin(refuse(state, preview, &credentials, inbound, failure)).await,
    };
    if let Some(connection) = head.extensions.remove::<RestrictedConnection>() {
        connection.lift_limits();
    }

    // 5. Session
    let (source, verified) =
        (credential.map(|credential| credential.source), credential.zip(grant.authorization().claims()));
    let local = match (credentials.get(TokenSource::Link), verified) {
        (None, _) => None,
        (Some(_), Some((link, claims))) if link.source == TokenSource::Link => {
            Box::pin(session::establish(state, preview, head, &credentials, link, claims)).await
        }
        (Some(_), _) if head.uri.path() == session::PATH => {
            return Err(Code::TokenInvalid.because("The new token is not valid here."));
        }
        (Some(_), _) => session::redirect_without_token(preview, head),
    };
    if let Some(response) = local {
        return Ok(response);
    }

    // 6. Forward
    let (fetch, is_ambient) =
        (FetchMetadata(&head.headers), matches!(source, Some(TokenSource::Cookie | TokenSource::Referer)));
    let is_cross_origin = is_ambient && matches!(fetch.site_relation(), Some("same-site" | "cross-site"));
    let is_cross_origin_subresource = is_cross_origin && !fetch.is_top_level();
    if let Some(target) = cross_site_form::confirmed_target(preview, head) {
        Box::pin(cross_site_form::restore(state, &mut inbound, target, verified.is_some())).await?;
    }
    let mut response = forward(state, preview, grant, source, forwarded_for, &cookies, inbound).await?;
    if is_ambient {
        headers::response::isolate_cache(response.headers_mut(), is_cross_origin);
        if is_cross_origin_subresource && response.status().is_redirection() {
            // The redirected request needs its `Referer` to be admitted, and a policy such as Django's would strip it.
            response.headers_mut().remove(header::REFERRER_POLICY);
        }
    }
    // A link for several ports sets no cookie here, so that its worker is removed and the link is opened in full.
    if let Some((Credential { token, source: TokenSource::Referer }, claims)) = verified
        && claims.ports.len() <= 1
    {
        session::set_cookie(response.headers_mut(), preview, token, claims, cookies.is_framed);
    }
    Ok(response)
}

/// The response to a request that has failed its check, which may lead to a sign-in or ask to confirm a form.
async fn refuse(
    state: &EdgeState,
    preview: &PreviewAddress,
    credentials: &Credentials,
    inbound: InboundRequest,
    failure: Failure,
) -> Result<Response<Body>, Failure> {
    let (head, credential) = (&inbound.head, credentials.first());
    let has_cookie = credential.is_some_and(|credential| credential.source == TokenSource::Cookie);
    let is_form = cross_site_form::is_from_other_site(preview, head);
    match failure.code {
        Code::TokenMissing if is_form => {
            cross_site_form::confirmation_page(state, preview, inbound, false).await
        }
        Code::Forbidden if is_form && has_cookie => {
            cross_site_form::confirmation_page(state, preview, inbound, true).await
        }
        Code::TokenMissing | Code::TokenExpired | Code::TokenInvalid => {
            let response = sign_in::redirect_to_login(state, preview, head, credential, &failure);
            response.or_else(|| service_worker::unregister(head, &failure)).ok_or(failure)
        }
        _ => Err(failure),
    }
}

/// Runs the phases, turns a failure into an error page or a JSON problem, and records the request's telemetry.
pub(super) async fn handle(connection: Arc<VisitorConnection>, mut request: Request<Body>) -> Response<Body> {
    let (state, fetch) = (&connection.state, FetchMetadata(request.headers()));
    let wants_page = fetch.is_navigation();
    let enters_frame = wants_page
        && fetch.is_frame_navigation()
        && fetch.is_from_cross_site_embedder(&state.settings.embed_origins);
    let alt_svc = state.alt_svc.as_ref().filter(|_| connection.peer.is_https);
    let client = connection.peer.behind_proxies(&state.settings.trusted_proxies, request.headers());
    let telemetry = RequestTelemetry::start(&state.telemetry, client, &mut request);
    let mut context = RequestContext::default();
    let served = pin!(run_phases(&connection, client, enters_frame, request, &mut context))
        .instrument(telemetry.span())
        .await;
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
        Err(failure) => {
            let mut problem = failure.as_problem();
            if let Some(origin) = context.own_origin {
                headers::response::allow_reading(problem.headers_mut(), origin);
                problem.headers_mut().insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, PORTHOLE_ERROR.into());
            }
            problem
        }
    };
    telemetry.finish(
        &mut response,
        is_refused,
        context.authorization.as_deref().and_then(Authorization::visitor),
    );
    // Set the cookie on every response, even the waking page: later requests from the frame do not show that another
    // site embeds it.
    if enters_frame {
        cookies::set_framed(response.headers_mut());
    }
    if let Some(alt_svc) = alt_svc {
        response.headers_mut().insert(header::ALT_SVC, alt_svc.clone());
    }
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

/// The response to plain HTTP on the HTTPS port, where the URLs of an app that ignores `X-Forwarded-Proto` lead.
pub(super) fn redirect_on_https_port(request: Request<Body>) -> Response<Body> {
    match InboundRequest::new(request) {
        Ok(InboundRequest { head, authority, .. }) => {
            session::redirect(StatusCode::PERMANENT_REDIRECT, &format!("https://{authority}{}", head.uri))
        }
        Err(failure) => failure.as_problem(),
    }
}

/// Plain HTTP is served only for previews under `localhost`.
fn redirect_to_https(
    state: &EdgeState,
    preview: &PreviewAddress,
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
fn preflight(origin: &HeaderValue, head: &Parts) -> Option<Response<Body>> {
    let method =
        head.headers.get(header::ACCESS_CONTROL_REQUEST_METHOD).filter(|_| head.method == Method::OPTIONS)?;
    let mut response = session::empty_response(StatusCode::NO_CONTENT);
    let headers = response.headers_mut();
    headers::response::allow_reading(headers, origin.clone());
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, method.clone());
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    if let Some(names) = head.headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    Some(response)
}
