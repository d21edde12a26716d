//! `http://porthole.internal/`, where a guest learns what it is and why it was refused.

use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Method, Response};
use serde_json::json;

use super::sandbox::Sandbox;
use crate::failure::Code;
use crate::forward::{self, Body};

pub(super) fn answer(sandbox: &Sandbox, head: &Parts) -> Response<Body> {
    if !matches!((&head.method, head.uri.path()), (&Method::GET | &Method::HEAD, "/")) {
        return Code::BadRequest.because("All that is served here is GET /.").as_problem();
    }
    let rules = sandbox.rules();
    let about = json!({
        "name": rules.egress.name.name,
        "id": rules.egress.id,
        "policy": rules.egress.policy,
        "mode": rules.evaluator.mode(),
        "quarantined": rules.egress.is_quarantined,
        "limits": rules.evaluator.allowance(),
        "refusals": sandbox.book.refusals(),
    });
    let mut response = Response::new(forward::full(format!("{about:#}\n")));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
