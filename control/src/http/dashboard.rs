//! Serves the dashboard's static files. The files need no key, because the page gets all its data from the API.

use axum::{Router, routing};
use http::HeaderName;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};

/// The page holds an API key and shows text from guests, so no text may become markup or script.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! embedded {
    ($name:literal, $kind:expr) => {
        (concat!("/dashboard/", $name), $kind, include_str!(concat!("../../dashboard/", $name)))
    };
}

/// Path, content type and content.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../../dashboard/index.html")),
    embedded!("icon.svg", "image/svg+xml"),
    embedded!("style.css", "text/css; charset=utf-8"),
    embedded!("activity.js", SCRIPT),
    embedded!("address.js", SCRIPT),
    embedded!("api.js", SCRIPT),
    embedded!("approvals.js", SCRIPT),
    embedded!("chart.js", SCRIPT),
    embedded!("clicks.js", SCRIPT),
    embedded!("decisions.js", SCRIPT),
    embedded!("destination.js", SCRIPT),
    embedded!("dialog.js", SCRIPT),
    embedded!("diff.js", SCRIPT),
    embedded!("dom.js", SCRIPT),
    embedded!("egress-log.js", SCRIPT),
    embedded!("egress-table.js", SCRIPT),
    embedded!("egress.js", SCRIPT),
    embedded!("format.js", SCRIPT),
    embedded!("frame.js", SCRIPT),
    embedded!("grants.js", SCRIPT),
    embedded!("health.js", SCRIPT),
    embedded!("held-request.js", SCRIPT),
    embedded!("inventory.js", SCRIPT),
    embedded!("lifecycle.js", SCRIPT),
    embedded!("live.js", SCRIPT),
    embedded!("main.js", SCRIPT),
    embedded!("period.js", SCRIPT),
    embedded!("policies.js", SCRIPT),
    embedded!("policy-history.js", SCRIPT),
    embedded!("ports.js", SCRIPT),
    embedded!("quota.js", SCRIPT),
    embedded!("requests.js", SCRIPT),
    embedded!("roles.js", SCRIPT),
    embedded!("rollback.js", SCRIPT),
    embedded!("rule.js", SCRIPT),
    embedded!("sandbox.js", SCRIPT),
    embedded!("sandboxes.js", SCRIPT),
    embedded!("sign-in.js", SCRIPT),
    embedded!("steady.js", SCRIPT),
    embedded!("usage.js", SCRIPT),
    embedded!("widgets.js", SCRIPT),
];

pub(crate) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, &(path, kind, content)| {
        router.route(path, routing::get(move || async move { (headers(kind), content) }))
    })
}

fn headers(kind: &'static str) -> [(HeaderName, &'static str); 6] {
    [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-cache"),
        (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
    ]
}
