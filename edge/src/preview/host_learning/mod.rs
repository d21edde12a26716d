//! Learns which host name the app on a port needs. Some apps refuse any name but localhost, and others build URLs from
//! the name, so they need the preview's.
//!
//! A port starts with localhost. When a page names localhost, the request is sent again under the preview's name, and
//! that name is kept if the page follows it. When the app refuses that name, the request is sent again for localhost.

mod page_text;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use http::header::{LOCATION, SERVER, SET_COOKIE};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri};
use porthole_config::preview::HostReason;
use porthole_wire::watch::Report;
use tokio::time::timeout;

use self::page_text::PageText;
use super::address::PreviewAddress;
use super::dial::IfAsleep;
use super::guest_call::GuestCall;
use super::headers::FetchMetadata;
use super::headers::request::{AppHost, localhost, switch_host};
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Body, Replay, Upgrade};

/// The visitor gets the first response if the second takes longer.
const RESEND_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_TOKEN_BYTES: usize = 16;

/// Whether the response to this request could name a host, or be a refusal of a learned name.
pub(super) fn applies_to(request: &Request<Body>, host: AppHost) -> bool {
    is_page_load(request) || (host != AppHost::Localhost && proxy::is_retryable(request))
}

fn is_page_load(request: &Request<Body>) -> bool {
    matches!(*request.method(), Method::GET | Method::POST)
        && FetchMetadata(request.headers()).is_navigation()
}

/// Sends a request that has been rewritten for `host`, and updates `host` to the name that the response is for.
pub(super) async fn send(
    call: &GuestCall<'_>,
    preview: &PreviewAddress,
    host: &mut AppHost,
    request: Request<Body>,
    upgrade: Option<Upgrade>,
) -> Result<Response<Body>, Failure> {
    let (is_page, is_retryable, path) =
        (is_page_load(&request), proxy::is_retryable(&request), request.uri().path().to_owned());
    let (is_root, has_token) = (request.uri() == "/", may_hold_token(request.uri()));
    let (request, replay) = Replay::record(request);
    let first = call.send(request, upgrade.clone()).await;
    let learner = Learner { call, preview, host: *host, replay, upgrade };

    // Some servers refuse a WebSocket by closing the connection.
    let is_refused = match &first {
        Ok(response) => is_refusal(response),
        Err(failure) => failure.code == Code::UpstreamFailed && learner.upgrade.is_some(),
    };
    if is_refused && is_retryable && *host != AppHost::Localhost {
        let second = proxy::try_replacement(async {
            learner.resend(AppHost::Localhost).await.filter(|second| !is_refusal(second))
        });
        let Some(second) = second.await else { return first };
        if is_page {
            learner.learn(HostReason::RefusesPublic);
        }
        *host = AppHost::Localhost;
        return Ok(second);
    }

    let mut first = first?;
    // A POST, or a link that may work only once, is sent again only if all that it did was to begin a sign-in.
    let begins_sign_in = begins_sign_in(&first);
    let should_check =
        is_page && PageText::can_read(&first) && (is_retryable && !has_token || begins_sign_in);
    let Some(_permit) = should_check
        .then(|| call.grant.backend().checked_pages.begin(learner.page_key(&path, &first)))
        .flatten()
    else {
        return Ok(first);
    };
    let text = PageText::read(&mut first).await;
    if *host != AppHost::Localhost {
        if let Some(learned) = learner.public_host_in(&text).filter(|learned| learned != host) {
            *host = learned;
            learner.learn_public(learned);
        }
    } else if let localhost = &localhost(preview.port)["http://".len()..]
        && text.count(localhost) > 0
        && let cookies = set_cookies(&first)
        && let Some((second, second_text)) =
            proxy::try_replacement(learner.try_public(first.status(), cookies, &text)).await
    {
        let learned = learner.public_host_in(&second_text).unwrap_or(AppHost::Public);
        learner.learn_public(learned);
        // If the page has changed in other ways too, the first request has had an effect, which the visitor must see.
        if is_root
            || begins_sign_in
            || text.length_without(localhost) == second_text.length_without(preview.host())
        {
            (first, *host) = (second, learned);
        }
    }
    Ok(first)
}

struct Learner<'a> {
    call: &'a GuestCall<'a>,
    preview: &'a PreviewAddress,
    /// The name under which the request was first sent.
    host: AppHost,
    replay: Replay,
    upgrade: Option<Upgrade>,
}

impl Learner<'_> {
    async fn resend(&self, host: AppHost) -> Option<Response<Body>> {
        let mut request = self.replay.request()?;
        switch_host(request.headers_mut(), self.preview, self.host, host);
        let call = GuestCall { if_asleep: IfAsleep::Wait, ..*self.call };
        timeout(RESEND_TIMEOUT, call.send(request, self.upgrade.clone())).await.ok()?.ok()
    }

    /// The response under the preview's name, if it names the preview more often than the first response did.
    async fn try_public(
        &self,
        status: StatusCode,
        cookies: Vec<HeaderValue>,
        first: &PageText,
    ) -> Option<(Response<Body>, PageText)> {
        let mut second = self.resend(AppHost::Public).await?;
        if is_refusal(&second) {
            self.learn(HostReason::RefusesPublic);
        }
        if second.status() != status {
            return None;
        }
        let text = PageText::read(&mut second).await;
        if text.count(self.preview.host()) <= first.count(self.preview.host()) {
            return None;
        }
        // The app may set a cookie only once. Where it sets one twice, the later wins.
        let all = [cookies, set_cookies(&second)].concat();
        second.headers_mut().remove(SET_COOKIE);
        second.headers_mut().extend(all.into_iter().map(|cookie| (SET_COOKIE, cookie)));
        Some((second, text))
    }

    /// Tells by the scheme of the page's own URLs whether the app heeds `X-Forwarded-Proto`.
    fn public_host_in(&self, text: &PageText) -> Option<AppHost> {
        let has = |scheme| text.count(&format!("{scheme}://{}", self.preview.host())) > 0;
        match (has("https"), has("http")) {
            (true, false) => Some(AppHost::Public),
            (false, true) if self.preview.is_https => Some(AppHost::PublicHttp),
            _ => None,
        }
    }

    fn learn_public(&self, host: AppHost) {
        self.learn(if host == AppHost::PublicHttp {
            HostReason::WritesHttpUrls
        } else {
            HostReason::WritesUrls
        });
    }

    fn learn(&self, reason: HostReason) {
        let (backend, port) = (self.call.grant.backend(), self.preview.port);
        let route = backend.route();
        let is_new = route.ports.get(&port).is_none_or(|settings| settings.host_reason != reason);
        if is_new && backend.checked_pages.try_change() {
            backend.learn_host(port, reason);
            self.call.state.directory.report(Report::HostLearned { id: route.id.clone(), port, reason });
        }
    }

    /// Differs if the page is another, or looks as if another app has served it.
    fn page_key(&self, path: &str, response: &Response<Body>) -> u64 {
        let headers = FetchMetadata(response.headers());
        let destination = headers.header(&LOCATION).and_then(|url| url.split('?').next());
        let mut hasher = DefaultHasher::new();
        (self.preview.port, self.host, path, response.status(), headers.header(&SERVER), destination)
            .hash(&mut hasher);
        hasher.finish()
    }
}

/// Whether the target has a word that is as long as the token of a one-time link, or an OAuth `code`.
fn may_hold_token(target: &Uri) -> bool {
    let mut words = target.path_and_query().map_or("", |target| target.as_str()).split(['/', '?', '&', '=']);
    words.any(|word| word.len() >= MIN_TOKEN_BYTES || word == "code")
}

fn set_cookies(response: &Response<Body>) -> Vec<HeaderValue> {
    response.headers().get_all(SET_COOKIE).iter().cloned().collect()
}

fn is_refusal(response: &Response<Body>) -> bool {
    matches!(
        response.status(),
        StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN | StatusCode::MISDIRECTED_REQUEST
    )
}

/// Whether the response redirects to an OAuth authorization request.
fn begins_sign_in(response: &Response<Body>) -> bool {
    let location = FetchMetadata(response.headers()).header(&LOCATION).unwrap_or_default();
    ["response_type=", "client_id=", "redirect_uri="].iter().all(|parameter| location.contains(parameter))
}
