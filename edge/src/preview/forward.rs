//! Forwards an admitted request: rewrites it, runs the port's plugins, calls the guest, and rewrites the response.

use std::time::Duration;

use http::header::ORIGIN;
use http::{HeaderName, HeaderValue, Method, Request, Response};

use super::access::Grant;
use super::address::PreviewAddress;
use super::authorization::Basis;
use super::credentials::TokenSource;
use super::dial::IfAsleep;
use super::early_hints::HintSender;
use super::guest_call::GuestCall;
use super::headers::cookies::EdgeCookies;
use super::headers::request::AppHost;
use super::headers::{self, FetchMetadata, SEC_FETCH_MODE};
use super::state::EdgeState;
use super::{host_learning, plugins, port_forward};
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Body, InboundRequest};

/// How long a page load waits for a wake before the browser is shown the waking page.
const NAVIGATION_TIMEOUT: Duration = Duration::from_millis(1200);
/// Marks a request that neither wakes the sandbox nor keeps it awake.
static HEALTH_CHECK: HeaderName = HeaderName::from_static("x-porthole-health-check");

/// `source` is where the token that admitted the request came from.
pub(super) async fn forward(
    state: &EdgeState,
    preview: &PreviewAddress,
    grant: &Grant,
    source: Option<TokenSource>,
    forwarded_for: HeaderValue,
    cookies: &EdgeCookies,
    InboundRequest { mut head, body, mut upgrade, .. }: InboundRequest,
) -> Result<Response<Body>, Failure> {
    if let Some(upgrade) = upgrade.take_if(|_| port_forward::is_requested(&head)) {
        return Box::pin(port_forward::open(state, grant, upgrade)).await;
    }
    let is_public_path = matches!(grant.authorization().basis, Basis::PublicPath(_));
    if is_public_path && upgrade.is_some() {
        // Many servers accept a WebSocket on any path.
        return Err(Code::TokenMissing.because("A WebSocket needs a token, even on a public path."));
    }
    let fetch = FetchMetadata(&head.headers);
    let caller = fetch.header(&ORIGIN).and_then(|origin| preview.port_of(origin));
    let is_page_load = fetch.header(&SEC_FETCH_MODE) == Some("navigate");
    // Some browsers send no fetch metadata for a WebSocket, or over plain HTTP.
    let is_browser = || {
        fetch.site_relation().is_some()
            || fetch.initiator().is_some_and(|origin| preview.port_of(origin).is_some())
    };
    let is_from_page = source != Some(TokenSource::Header) && is_browser() && !fetch.is_navigation();
    // The waking page reloads itself. That reload carries the waking cookie, and waits for the wake without the short
    // timeout.
    let may_show_waking = is_page_load && head.method == Method::GET && !cookies.saw_waking;
    let if_asleep = match proxy::headers::remove(&mut head.headers, &HEALTH_CHECK) {
        Some(_) => IfAsleep::DoNotWake,
        None if may_show_waking => IfAsleep::WaitUpTo(NAVIGATION_TIMEOUT),
        None => IfAsleep::Wait,
    };

    let route = grant.backend().route();
    let settings = route.ports.get(&preview.port);
    let mut host = AppHost::of(settings);
    let may_learn =
        if_asleep != IfAsleep::DoNotWake && !settings.is_some_and(|settings| settings.is_host_set());
    headers::request::rewrite(&mut head.headers, preview, host, forwarded_for);
    if is_public_path {
        headers::request::remove_path_overrides(&mut head.headers);
    }
    let chain = plugins::chain(&state.directory.plugins, grant)?;
    let mut request = Request::from_parts(head, body);
    // Plugins see only the final response, so a hint could leak what they would remove.
    if is_page_load && chain.0.is_empty() {
        HintSender::attach(&mut request);
    }

    let call = GuestCall { state, grant, if_asleep, is_from_page };
    let mut response = match chain.on_request(request).await {
        Ok(request) => {
            let sent = match may_learn && host_learning::applies_to(&request, host) {
                true => Box::pin(host_learning::send(&call, preview, &mut host, request, upgrade)).await,
                false => call.send(request, upgrade).await,
            };
            match sent {
                Ok(mut response) => chain
                    .on_response(&mut response)
                    .await
                    .map_or_else(plugins::into_response, |()| Ok(response))?,
                Err(failure) => chain.failure().map_or(Err(failure), plugins::into_response)?,
            }
        }
        Err(stop) => plugins::into_response(stop)?,
    };

    let headers = response.headers_mut();
    headers::response::sanitize(headers, cookies.is_framed);
    headers::response::rewrite_redirects(headers, preview, grant.authorization().ports());
    if let Some(caller) = caller.filter(|caller| *caller != preview.port) {
        headers::response::adapt_cors(headers, preview, caller);
    }
    if host == AppHost::PublicHttp && preview.is_https {
        headers::response::upgrade_insecure_requests(headers);
    }
    if !state.settings.embed_origins.is_empty() {
        headers::response::allow_framing(headers, &state.settings.embed_origins);
    }
    Ok(response)
}
