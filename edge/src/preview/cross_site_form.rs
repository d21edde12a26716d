//! Lets a visitor confirm a form that another site posts to a preview, as a sign-in or payment site does on its way
//! back. The edge keeps nothing: its page holds the form, and posts it again from the preview's own origin.

use std::collections::HashMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use http::header::{
    CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE, ORIGIN, REFERER, TRANSFER_ENCODING,
};
use http::request::Parts;
use http::{HeaderValue, Method, Response};
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::address::PreviewAddress;
use super::error_pages::escape;
use super::headers::{FetchMetadata, SEC_FETCH_SITE, header_value, take_parameter};
use super::state::EdgeState;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::limits::Permit;
use crate::proxy::{self, Body, InboundRequest};

/// The query parameter that marks a confirmed form. The path stays the app's, for the relative URLs in its response.
const CONFIRMED: &str = "porthole_form";
const MAX_FORM_BYTES: usize = 256 << 10;
const MAX_ORIGIN_BYTES: usize = 300;
const MAX_FORMS_AT_ONCE: u32 = 128;
const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn is_from_other_site(preview: &PreviewAddress, head: &Parts) -> bool {
    let fetch = FetchMetadata(&head.headers);
    let is_foreign = |origin: &str| {
        origin.len() <= MAX_ORIGIN_BYTES
            && preview.port_of(origin).is_none()
            && fetch.site_relation() != Some("same-origin")
    };
    head.method == Method::POST && fetch.is_top_level() && fetch.header(&ORIGIN).is_some_and(is_foreign)
}

/// A request with no cookie gets this page too: a browser may send none with another site's POST.
pub(super) async fn confirmation_page(
    state: &EdgeState,
    preview: &PreviewAddress,
    InboundRequest { head, body, .. }: InboundRequest,
    has_token: bool,
) -> Result<Response<Body>, Failure> {
    let permit = permit(state, has_token)?;
    let form = read(body, MAX_FORM_BYTES).await?;
    let fetch = FetchMetadata(&head.headers);
    let origin = fetch.header(&ORIGIN).unwrap_or_default();
    let sender = if origin == "null" { "A site that hides its name" } else { origin };
    let failure = Code::CrossSiteForm.because(format!("{sender} sends a form to this preview. Continue only if you have just used that site to sign in, to pay, or the like."));
    let fields = [
        ("origin", origin),
        ("type", fetch.header(&CONTENT_TYPE).unwrap_or_default()),
        ("body", &BASE64.encode(form)),
    ]
    .map(|(name, value)| format!("<input type=hidden name={name} value='{}'>", escape(value)))
    .concat();
    let action = escape(&format!(
        "{}{}{}{CONFIRMED}=1",
        preview.origin,
        head.uri,
        if head.uri.query().is_some() { '&' } else { '?' }
    ));
    let mut page = state.error_pages.render_with(
        &failure,
        &format!("<form method=post action='{action}'>{fields}<button>Continue</button></form>"),
    );
    page.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("frame-ancestors 'none'"));
    Ok(page.map(|body| proxy::body_with_guard(body, permit)))
}

/// The request's target without the mark, if the request comes from the page of [`confirmation_page`].
pub(super) fn confirmed_target(preview: &PreviewAddress, head: &Parts) -> Option<String> {
    let (_, target) = take_parameter(
        head.uri.path_and_query().filter(|_| head.method == Method::POST)?.as_str(),
        CONFIRMED,
    )?;
    let fetch = FetchMetadata(&head.headers);
    (fetch.site_relation() == Some("same-origin") || fetch.header(&ORIGIN) == Some(&preview.origin))
        .then_some(target)
}

/// Turns a confirmation back into the other site's request, so that the app's own checks see who sent it.
pub(super) async fn restore(
    state: &EdgeState,
    inbound: &mut InboundRequest,
    target: String,
    has_token: bool,
) -> Result<(), Failure> {
    let permit = permit(state, has_token)?;
    let confirmation = read(std::mem::take(&mut inbound.body), 2 * MAX_FORM_BYTES).await?;
    let fields: HashMap<_, _> = form_urlencoded::parse(&confirmation).collect();
    let malformed = || Code::BadRequest.because("The confirmed form is malformed.");
    let field = |name| fields.get(name).map(|value| &**value).ok_or_else(malformed);
    let form = BASE64.decode(field("body")?).map_err(|_| malformed())?;
    let headers = &mut inbound.head.headers;
    headers.insert(ORIGIN, header_value(field("origin")?));
    headers.insert(CONTENT_TYPE, header_value(field("type")?));
    headers.insert(CONTENT_LENGTH, form.len().into());
    headers.insert(&SEC_FETCH_SITE, HeaderValue::from_static("cross-site"));
    headers.remove(REFERER);
    headers.remove(TRANSFER_ENCODING);
    (inbound.head.uri, inbound.body) =
        (target.parse().map_err(|_| malformed())?, proxy::body_with_guard(proxy::full(form), permit));
    Ok(())
}

fn permit(state: &EdgeState, has_token: bool) -> Result<Permit, Failure> {
    let forms = if has_token { &state.forms } else { &state.anonymous_forms };
    forms
        .try_acquire(MAX_FORMS_AT_ONCE)
        .ok_or(Code::Overloaded.because("Too many forms are arriving. Reload in a moment."))
}

async fn read(mut body: Body, limit: usize) -> Result<Vec<u8>, Failure> {
    let read = async {
        let mut bytes = Vec::new();
        while let Some(frame) = body.frame().await {
            bytes.extend(frame.ok()?.data_ref()?);
            (bytes.len() <= limit).then_some(())?;
        }
        Some(bytes)
    };
    let kib = MAX_FORM_BYTES >> 10;
    let failure = || {
        Code::Forbidden
            .because(format!("A form from another site must arrive whole, and can have {kib} KiB."))
    };
    timeout(READ_TIMEOUT, read).await.ok().flatten().ok_or_else(failure)
}
