//! Sends a visitor without access to sign in, and serves the sign-in host, `signin.<domain>`.
//!
//! Only that host, which no guest serves, holds the session. It exchanges the session for a token for one sandbox, and
//! opens the preview as a link would.

use std::collections::{BTreeSet, HashMap};

use http::header::SET_COOKIE;
use http::request::Parts;
use http::uri::Authority;
use http::{Method, Response, StatusCode};
use porthole_config::preview::{self, PortSettings};
use porthole_config::settings::{self, Settings};
use porthole_config::{Port, Principal};
use porthole_runtime::oidc::{self, Identity, Provider};
use porthole_runtime::token::{Claims, Issued, PARAMETER};
use porthole_wire::watch::Route;

use super::address::PreviewAddress;
use super::credentials::{Credential, TokenSource};
use super::error_pages::{self, escape};
use super::headers::{FetchMetadata, SEC_FETCH_MODE, header_value, split_url};
use super::request_record::RequestRecord;
use super::session::{self, redirect};
use super::sign_in_key::{self, Session, SignInKey};
use super::state::EdgeState;
use crate::proxy::Body;
use crate::proxy::failure::{Code, Failure};

/// No preview has this label, since theirs begin with a port.
const LABEL: &str = "signin";
/// Opens the preview in `to`, after a sign-in if there is no session.
const OPEN: &str = "/open";
const LOGIN: &str = "/login";
const CALLBACK: &str = "/callback";
const SESSION_COOKIE: &str = "__Host-porthole-session";
/// Each port costs a redirect, after the provider's own, and browsers stop after 20.
const MAX_PORTS: usize = 8;
/// Keeps a token within one cookie.
const MAX_PRINCIPALS: usize = MAX_PORTS;

pub(super) fn provider(settings: &Settings) -> anyhow::Result<Option<Provider>> {
    let callback = || origin(&settings.edge) + CALLBACK;
    settings.edge.oidc.as_ref().map(|oidc| Provider::new(oidc, settings, callback())).transpose()
}

fn origin(settings: &settings::Edge) -> String {
    preview::origin(true, &format!("{LABEL}.{}", settings.domain), settings.https_port())
}

pub(super) fn is_host(state: &EdgeState, authority: &Authority) -> bool {
    authority.host().split_once('.') == Some((LABEL, state.settings.domain.as_str()))
}

/// Redirects a page load that lacks a valid token to the sign-in host, or to the platform's login page. Either
/// redirects back with a token.
pub(super) fn redirect_to_login(
    state: &EdgeState,
    preview: &PreviewAddress,
    head: &Parts,
    credential: Option<&Credential>,
    failure: &Failure,
) -> Option<Response<Body>> {
    if head.method != Method::GET || !FetchMetadata(&head.headers).is_top_level() {
        return None;
    }
    // A bad token in a link may have come from the login, and redirecting there again would loop.
    let is_link = credential.is_some_and(|credential| credential.source == TokenSource::Link);
    let here = encode(&format!("{}{}", preview.origin, head.uri));
    let login = match (&state.settings.login_url, credential) {
        (Some(_), _) if is_link && failure.code == Code::TokenInvalid => return None,
        (Some(login), _) => format!("{login}{}return_to=", if login.0.query().is_some() { '&' } else { '?' }),
        (None, _) if state.provider.is_none() => return None,
        // A visitor who came by a link may have no account, and gets a page that offers the sign-in.
        (None, Some(Credential { token, .. })) if is_link || !sign_in_key::is_from_sign_in(token) => {
            let href = escape(&format!("{}{OPEN}?to={here}", origin(&state.settings)));
            return Some(
                state
                    .error_pages
                    .render_with(failure, &format!("<p><a href='{href}'>Sign in instead</a></p>")),
            );
        }
        (None, _) => format!("{}{OPEN}?to=", origin(&state.settings)),
    };
    let mut response = redirect(StatusCode::SEE_OTHER, &(login + &here));
    let cause = if failure.code == Code::TokenInvalid { &*failure.detail } else { "" };
    response
        .extensions_mut()
        .insert(failure.code.because(format!("Sent to sign in. {cause}").trim_end().to_owned()));
    Some(response)
}

/// Serves a request for the sign-in host.
pub(super) async fn serve(
    state: &EdgeState,
    provider: &Provider,
    head: &Parts,
) -> Result<Response<Body>, Failure> {
    let fetch = FetchMetadata(&head.headers);
    let is_browser = fetch.header(&SEC_FETCH_MODE).is_some();
    // Every guest's pages are same-site with this host, so their requests carry the session.
    if head.method != Method::GET || (is_browser && !fetch.is_top_level()) || fetch.is_speculative() {
        return Err(Code::Forbidden.because("Sign in by opening the preview in a tab."));
    }
    state.directory.verifier()?;
    let key = state
        .directory
        .sign_in_key
        .load_full()
        .ok_or(Code::SignInUnavailable.because("Try again in a moment."))?;
    let query = head.uri.query().unwrap_or_default();
    let parameters: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
    let target = parameters.get("to").map_or("", |target| target);
    let session = oidc::cookie(&head.headers, SESSION_COOKIE).and_then(|cookie| key.verify_session(cookie));
    match (head.uri.path(), session) {
        (CALLBACK, _) => finish(state, provider, &key, head).await,
        (OPEN, Some(session)) => open(state, &key, &session, head, target).await,
        (OPEN, None) if is_browser => Ok(keep_fragment(target)),
        (OPEN | LOGIN, _) => {
            resolve(state, target)?;
            let begun = provider.begin(target, parameters.contains_key("again")).await;
            let begun = begun.map_err(|error| failed(state, Code::SignInUnavailable, &error))?;
            let mut response = redirect(StatusCode::SEE_OTHER, &begun.location);
            response.headers_mut().append(SET_COOKIE, header_value(begun.cookie));
            Ok(response)
        }
        _ => Err(not_a_preview()),
    }
}

/// A fragment survives redirects, but not the provider's login form. Only a script can read it.
fn keep_fragment(target: &str) -> Response<Body> {
    let login = format!("{LOGIN}?to={}", encode(target));
    error_pages::html(format!(
        "<!doctype html><meta name=color-scheme content='light dark'><title>Signing in</title>\
         <script>location.replace('{login}' + encodeURIComponent(location.hash))</script>\
         <noscript><meta http-equiv=refresh content='0;url={login}'></noscript>"
    ))
}

async fn finish(
    state: &EdgeState,
    provider: &Provider,
    key: &SignInKey,
    head: &Parts,
) -> Result<Response<Body>, Failure> {
    let signed_in = provider.finish(head.uri.query().unwrap_or_default(), &head.headers).await;
    let signed_in = signed_in.map_err(|error| failed(state, Code::SignInFailed, &error))?;
    let seconds = state.settings.oidc.as_ref().map_or(0, |oidc| oidc.session_length().as_secs());
    let session =
        Session { identity: signed_in.identity, expires: jsonwebtoken::get_current_timestamp() + seconds };
    let mut response = redirect(StatusCode::SEE_OTHER, &format!("{OPEN}?to={}", encode(&signed_in.target)));
    for cookie in [signed_in.cookie, oidc::set_cookie(SESSION_COOKIE, &key.sign_session(&session), seconds)] {
        response.headers_mut().append(SET_COOKIE, header_value(cookie));
    }
    Ok(response)
}

async fn open(
    state: &EdgeState,
    key: &SignInKey,
    session: &Session,
    head: &Parts,
    target: &str,
) -> Result<Response<Body>, Failure> {
    let (preview, page) = resolve(state, target)?;
    let backend = state.directory.find_by_label(&preview.label, preview.port).await?;
    let Some(claims) = backend.and_then(|backend| claims_for(session, &backend.route(), &preview)) else {
        let name = &session.identity.name;
        let failure = Code::Forbidden
            .because(format!("This preview is not shared with {name}. {}", state.ask_for("access")));
        let path = page.split(['?', '#']).next().unwrap_or_default();
        RequestRecord::start(&state.directory, &preview, head).refuse_visitor(name, path, failure.clone());
        let again = escape(&format!("{LOGIN}?again&to={}", encode(target)));
        return Ok(state
            .error_pages
            .render_with(&failure, &format!("<p><a href='{again}'>Use another account</a></p>")));
    };
    let link = format!(
        "{}{}?{PARAMETER}={}&to={}",
        preview.origin,
        session::PATH,
        key.sign_token(&claims),
        encode(page)
    );
    Ok(redirect(StatusCode::SEE_OTHER, &link))
}

/// Splits a URL into its preview and the rest. Only the edge's own ports count, since a token will be sent there.
fn resolve<'a>(state: &'a EdgeState, url: &'a str) -> Result<(PreviewAddress, &'a str), Failure> {
    let (settings, (origin, rest)) = (&state.settings, split_url(url));
    let (is_https, authority) = match origin.split_once("://") {
        Some(("https", authority)) => (true, authority),
        Some(("http", authority)) if settings.domain.is_localhost() => (false, authority),
        _ => return Err(not_a_preview()),
    };
    let authority: Authority = authority.parse().map_err(|_| not_a_preview())?;
    let port = if is_https { settings.https_port() } else { settings.http.0.port() };
    let preview = PreviewAddress::resolve(&authority, is_https, &settings.domain, &state.directory);
    let is_served = |preview: &PreviewAddress| {
        preview.origin == preview::origin(is_https, authority.host(), port)
            && (is_https || preview.custom_domain.is_none())
    };
    Ok((preview.filter(is_served).ok_or_else(not_a_preview)?, rest))
}

/// `None` unless the preview's port is shared with the visitor. The sandbox's other such ports are granted too, so that
/// its pages can call them, except on a custom domain, whose owner could read the token.
fn claims_for(session: &Session, route: &Route, preview: &PreviewAddress) -> Option<Claims> {
    let shares = |port: &Port| shares_of(&session.identity, route.ports.get(port));
    shares(&preview.port).next()?;
    let others = route.ports.keys().filter(|port| {
        **port != preview.port && preview.custom_domain.is_none() && shares(port).next().is_some()
    });
    let ports = Vec::from_iter([preview.port].into_iter().chain(others.copied()).take(MAX_PORTS));
    let mut principals = BTreeSet::new();
    // First one for each port, so that the token opens all of them.
    for principal in ports.iter().filter_map(|port| shares(port).next()).chain(ports.iter().flat_map(shares))
    {
        if principals.len() < MAX_PRINCIPALS {
            principals.insert(principal.clone());
        }
    }
    Some(Claims {
        all_ports: false,
        sandbox: route.id.clone(),
        ports,
        expires: session.expires,
        id: LABEL.into(),
        visitor: Some(session.identity.name.clone()),
        principals: Vec::from_iter(principals),
        age: Issued::Generation(route.revocations.generation),
    })
}

fn shares_of<'a>(
    identity: &'a Identity,
    port: Option<&'a PortSettings>,
) -> impl Iterator<Item = &'a Principal> {
    port.into_iter().flat_map(|port| &port.shared_with).filter(|principal| identity.is_in(principal))
}

fn failed(state: &EdgeState, code: Code, error: &anyhow::Error) -> Failure {
    code.because(format!("The sign-in failed: {error:#}. {}", state.ask_for("help")))
}

fn not_a_preview() -> Failure {
    Code::SandboxNotFound.because("To sign in, open the address of a preview.")
}

/// The result is also safe within a script's string or an attribute.
fn encode(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}
