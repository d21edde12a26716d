//! The one function that answers a request for a preview, whatever protocol brought it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::header::{self, HeaderName, HeaderValue};
use http::request::Parts;
use http::uri::Scheme;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use porthole_config::lifecycle::Use;
use porthole_config::preview::{self, HostMode};
use tracing::Instrument;

use super::access::{self, Carrier, Grant};
use super::door::IfAsleep;
use super::http3::Stranger;
use super::observation::Observation;
use super::visit::{Client, Fetch, SEC_FETCH_MODE, Site};
use super::{Shared, cookies, door, plugins, session, tcp, to_guest, to_visitor, websocket};
use crate::proxy::failure::{Code, Failure};
use crate::proxy::plugins::Chain;
use crate::proxy::{self, Body, InboundRequest, Protocol, Remote, Upgrade, UpgradedStreams};

/// How long a browser is left looking at nothing before it is told that the sandbox is waking.
const NAVIGATION_TIMEOUT: Duration = Duration::from_millis(1200);
/// Marks a request that neither wakes the sandbox nor keeps it awake.
static HEALTH_CHECK: HeaderName = HeaderName::from_static("x-porthole-health-check");

pub(super) async fn answer(
    shared: Arc<Shared>,
    client: Client,
    mut request: Request<Body>,
) -> Response<Body> {
    let fetch = Fetch(request.headers());
    let wants_page = fetch.is_navigation();
    let enters_frame = wants_page && fetch.is_into_frame() && shared.is_from_embedding_site(fetch);
    let announcement = shared.alt_svc.clone().filter(|_| client.is_https);
    let client = client.behind(&shared.settings.trusted_proxies, request.headers());
    let observation = Observation::begin(&shared.telemetry, client, &mut request);
    let served = pin!(serve(&shared, client, enters_frame, request)).instrument(observation.span()).await;
    let is_refused = served.as_ref().is_err_and(|failure| failure.code != Code::Waking);
    let mut response = match served {
        Ok(response) => response,
        Err(failure) if wants_page => shared.pages.show(&failure),
        Err(failure) => failure.as_problem(),
    };
    observation.end(&mut response, is_refused);
    // On every answer, the waking page too: later requests in the frame do not show where it stands.
    if enters_frame {
        response.headers_mut().append(header::SET_COOKIE, cookies::framed());
    }
    response.headers_mut().extend(announcement.map(|announcement| (header::ALT_SVC, announcement)));
    response
}

/// For each request on a connection for which there is no room.
pub(super) fn refuse_connection(
    shared: &Shared,
    failure: &Failure,
    request: &Request<Body>,
) -> Response<Body> {
    let mut response = if Fetch(request.headers()).is_navigation() {
        shared.pages.show(failure)
    } else {
        failure.as_problem()
    };
    if request.version() < http::Version::HTTP_2 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// The phases of a request: name, preflight, check, session, forward.
async fn serve(
    shared: &Shared,
    client: Client,
    enters_frame: bool,
    request: Request<Body>,
) -> Result<Response<Body>, Failure> {
    let mut inbound = InboundRequest::new(request)?;
    let InboundRequest { head, authority, .. } = &mut inbound;

    if let Some(answer) = shared.certificates.challenge_at(head.uri.path()) {
        return Ok(Response::new(proxy::full(answer)));
    }
    let Some(site) = Site::named(authority, client.is_https, shared) else {
        // Until control has been heard from, it may be a customer's name.
        shared.directory.verifier()?;
        return Err(Code::SandboxNotFound.because("This is not the address of a preview."));
    };
    if !site.is_https && (site.custom_name.is_some() || !shared.settings.domain.is_localhost()) {
        let origin = preview::origin(true, authority.host(), shared.settings.https_port());
        return Ok(session::redirect(StatusCode::PERMANENT_REDIRECT, &format!("{origin}{}", head.uri)));
    }
    if let Some(granted) = preflight(&site, head) {
        return Ok(granted);
    }

    let mut cookies = cookies::take_own(&mut head.headers);
    cookies.is_framed |= enters_frame;
    let credential = access::take_credential(head, &shared.token_headers, cookies.session.take());
    let grant = match access::check(shared, &site, credential.as_ref(), head).await {
        Ok(grant) => grant,
        Err(failure) => {
            return session::log_in(shared, &site, head, credential.as_ref(), &failure).ok_or(failure);
        }
    };
    if let Some(stranger) = head.extensions.remove::<Stranger>() {
        stranger.welcome();
    }

    let used = credential.as_ref().zip(grant.pass().claims.as_ref());
    if let Some(opened) =
        used.and_then(|(credential, claims)| session::open(shared, &site, head, credential, claims))
    {
        return Ok(opened);
    }
    let by_cookie = used.filter(|(credential, _)| credential.carrier == Carrier::Cookie).map(|_| {
        let fetch = Fetch(&head.headers);
        (matches!(fetch.relation(), Some("same-site" | "cross-site")), fetch.is_top_level())
    });
    let mut response = forward(shared, &site, &grant, client, &cookies, inbound).await?;
    if let Some((is_from_elsewhere, is_top_level)) = by_cookie {
        to_visitor::keep_from_siblings(response.headers_mut(), is_from_elsewhere);
        if is_from_elsewhere && !is_top_level && response.status().is_redirection() {
            // The next hop is let in by its `Referer` too, and Django's redirects would strip that.
            response.headers_mut().remove(header::REFERRER_POLICY);
        }
    }
    Ok(response)
}

/// A preflight has no credentials, so the edge grants the sandbox's own origins itself, without a wake.
fn preflight(site: &Site<'_>, head: &Parts) -> Option<Response<Body>> {
    let method =
        head.headers.get(header::ACCESS_CONTROL_REQUEST_METHOD).filter(|_| head.method == Method::OPTIONS)?;
    let origin = head.headers.get(header::ORIGIN)?;
    site.port_of(origin.to_str().ok()?)?;

    let mut response = session::bodiless(StatusCode::NO_CONTENT);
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
    shared: &Shared,
    site: &Site<'_>,
    grant: &Grant,
    client: Client,
    cookies: &cookies::Own,
    InboundRequest { mut head, body, mut upgrade, .. }: InboundRequest,
) -> Result<Response<Body>, Failure> {
    if let Some(upgrade) = upgrade.take_if(|_| tcp::is_asked(&head)) {
        return Box::pin(tcp::open(shared, grant, upgrade)).await;
    }
    let fetch = Fetch(&head.headers);
    let caller = fetch.header(header::ORIGIN).and_then(|origin| site.port_of(origin));

    // The waking page reloads itself, and that request is held like any other.
    let may_show_waking = head.method == Method::GET
        && fetch.header(&SEC_FETCH_MODE) == Some("navigate")
        && !cookies.saw_waking;
    let mode = grant.door().route().ports.get(&site.port).map(|settings| settings.host).unwrap_or_default();

    to_guest::rewrite(&mut head.headers, site, mode, client.address);
    let if_asleep = match head.headers.remove(&HEALTH_CHECK) {
        Some(_) => IfAsleep::LetItSleep,
        None if may_show_waking => IfAsleep::WaitUpTo(NAVIGATION_TIMEOUT),
        None => IfAsleep::Wait,
    };
    let chain = plugins::chain(&shared.directory.kit, grant)?;
    let mut response = match chain.on_request(Request::from_parts(head, body)).await {
        Ok(request) => exchange(shared, grant, &chain, request, upgrade, if_asleep).await?,
        Err(stop) => plugins::settle(stop)?,
    };
    let headers: &mut HeaderMap = response.headers_mut();
    to_visitor::confine(headers, cookies.is_framed);
    to_visitor::leave_localhost(
        headers,
        site,
        grant.pass().ports(),
        caller.filter(|_| mode == HostMode::Localhost),
    );
    if !shared.settings.embed_origins.is_empty() {
        to_visitor::allow_framing(headers, &shared.settings.embed_origins);
    }

    Ok(response)
}

async fn exchange(
    shared: &Shared,
    grant: &Grant,
    chain: &Chain,
    mut request: Request<Body>,
    upgrade: Option<Upgrade>,
    if_asleep: IfAsleep,
) -> Result<Response<Body>, Failure> {
    // gRPC cannot do without HTTP/2. All else goes as HTTP/1.1, which every server speaks.
    let protocol = if proxy::is_grpc(request.headers()) { Protocol::Http2 } else { Protocol::Http1 };
    protocol.adapt_request(&mut request, Scheme::HTTP)?;
    let activity = Arc::clone(grant.door().activity());
    let in_use = (if_asleep != IfAsleep::LetItSleep).then(|| activity.hold(Use::Request));
    if in_use.is_some() {
        let activity = Arc::clone(&activity);
        request =
            request.map(|body| proxy::body_with_progress(body, move || activity.mark_and_wake(Use::Request)));
    }
    let answer = match door::send(shared, grant, protocol, request, if_asleep).await {
        Ok(answer) => answer,
        Err(failure) => {
            let failure = Box::pin(door::unless_deleted(shared, grant, failure)).await;
            return chain.failure().map_or(Err(failure), plugins::settle);
        }
    };
    // A tunnel may never end, so only its data counts.
    let under_way =
        (answer.response.status() != StatusCode::SWITCHING_PROTOCOLS).then_some((answer.under_way, in_use));
    let carry = async |UpgradedStreams { client, server, is_websocket }| match is_websocket {
        true => websocket::carry(server, client, activity).await,
        false => proxy::splice(server, client, Remote::Visitor, activity).await,
    };
    let mut response = proxy::relay(answer.response, upgrade, (answer.entry, under_way), carry)?;
    chain.on_response(&mut response).await.map_or_else(plugins::settle, |()| Ok(response))
}
