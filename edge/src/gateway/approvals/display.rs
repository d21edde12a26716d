//! What a person is shown of a held request. The guest's own credentials and the sandbox's secrets are masked.

use bytes::Bytes;
use http::request::Parts;
use porthole_config::Name;
use porthole_config::approval::ShownRequest;

use crate::gateway::egress_attempt::EgressAttempt;
use crate::gateway::injection::credential_fields::Placeholders;
use crate::gateway::shared::SharedState;
use crate::proxy::scrub::SecretFinder;

const MAX_HEAD_BYTES: usize = 32 << 10;
/// The rest of a body stays in the gateway until someone asks for it.
const BODY_START_BYTES: usize = 16 << 10;

/// Also returns the whole body, masked. The error is the reason for refusing the request.
pub(super) fn show(
    shared: &SharedState,
    egress: &EgressAttempt,
    head: &Parts,
    body: &Bytes,
) -> Result<(ShownRequest, Bytes), &'static str> {
    let header_bytes: usize =
        head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    if header_bytes + head.uri.path_and_query().map_or(0, |target| target.as_str().len()) > MAX_HEAD_BYTES {
        return Err("it needs approval, but its URL and headers have more than 32 KiB");
    }
    let config = &egress.rules.config;
    let injections = egress.rules.evaluator.policy.iter().flat_map(|policy| policy.injections());
    let names = injections.flat_map(|injection| &injection.secrets);
    let secrets =
        names.filter_map(|name| shared.plugins.secret(&config.name.sibling(config.bound_secret(name))));
    let finder = SecretFinder::of(&Vec::from_iter(secrets.map(|secret| secret.value.clone())));
    let masked = |bytes: &[u8]| finder.as_ref().and_then(|finder| finder.masked(bytes));
    let text = |bytes: &[u8]| String::from_utf8_lossy(masked(bytes).as_deref().unwrap_or(bytes)).into_owned();
    // The length stays, so that a person notices data that is passed off as a credential.
    let hidden = |value: &[u8]| format!("[a credential of {} bytes]", value.len());

    let placeholders = Vec::from_iter(config.placeholders.values().map(String::as_str));
    let placeholders = Placeholders(&placeholders);
    let headers = head.headers.iter().map(|(name, value)| {
        let is_credential = name == http::header::COOKIE
            || placeholders.in_header(name.as_str(), value.as_bytes(), false).is_some();
        (name.to_string(), if is_credential { hidden(value.as_bytes()) } else { text(value.as_bytes()) })
    });
    let parameter = |pair: &str| match (form_urlencoded::parse(pair.as_bytes()).next(), pair.split_once('='))
    {
        (Some((name, value)), Some((sent_name, sent)))
            if placeholders.in_parameter(&name, &value, false).is_some() =>
        {
            format!("{sent_name}={}", hidden(sent.as_bytes()))
        }
        _ => text(pair.as_bytes()),
    };
    let body = masked(body).map_or(body.clone(), Bytes::from);
    let start = &body[..body.len().min(BODY_START_BYTES)];
    let shown = ShownRequest {
        path: text(head.uri.path().as_bytes()),
        query: head.uri.query().map(|query| Vec::from_iter(query.split('&').map(parameter)).join("&")),
        headers: headers.collect(),
        body: String::from_utf8_lossy(start).into(),
        body_bytes: body.len() as u64,
        is_body_whole: start.len() == body.len(),
    };
    Ok((shown, body))
}

/// The secrets that plugins will be given if the attempt is approved.
pub(super) fn secrets_to_add(egress: &EgressAttempt) -> Vec<Name> {
    let mut injections = egress.running_injections(&egress.rules);
    injections.extend(egress.rules.evaluator.login(&egress.attempt));
    let names = injections.iter().flat_map(|injection| &injection.secrets);
    let mut names = Vec::from_iter(names.map(|name| egress.rules.config.bound_secret(name).clone()));
    names.dedup();
    names
}
