//! `http://porthole.internal/`, where a guest learns what it is and why it was refused, and takes leases.

use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Method, Response};
use porthole_cluster::HostClient;
use porthole_config::lifecycle::Lease;
use porthole_config::{Invalid, Name};
use porthole_wire::host::{Refusal, Request};
use serde_json::{Value, json};

use super::sandbox::Sandbox;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Body};

const USAGE: &str = "All that is served here is GET /, PUT /leases/NAME?ttl=5m and DELETE /leases/NAME.";

pub(super) async fn answer(host: &HostClient, sandbox: &Sandbox, head: &Parts) -> Response<Body> {
    let ttl = head.uri.query().and_then(|query| query.strip_prefix("ttl="));
    let answer = match (&head.method, head.uri.path().strip_prefix("/leases/"), ttl) {
        (&Method::GET | &Method::HEAD, ..) if head.uri.path() == "/" => Ok(describe(sandbox)),
        (&Method::PUT | &Method::POST, Some(name), Some(_)) => lease(host, sandbox, name, ttl).await,
        (&Method::DELETE, Some(name), _) => lease(host, sandbox, name, None).await,
        _ => Err(Code::BadRequest.because(USAGE)),
    };
    let mut response = match answer {
        Ok(json) => Response::new(proxy::full(format!("{json:#}\n"))),
        Err(failure) => return failure.as_problem(),
    };
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn describe(sandbox: &Sandbox) -> Value {
    let rules = sandbox.rules();
    json!({
        "name": rules.egress.name.name,
        "id": rules.egress.id,
        "policy": rules.egress.policy,
        "mode": rules.evaluator.mode(),
        "quarantined": rules.egress.is_quarantined,
        "limits": rules.evaluator.limits(),
        "refusals": sandbox.book.refusals(),
    })
}

/// Without `ttl`, the lease is given up.
async fn lease(
    host: &HostClient,
    sandbox: &Sandbox,
    name: &str,
    ttl: Option<&str>,
) -> Result<Value, Failure> {
    let parse = || Ok((name.parse::<Name>()?, ttl.map(|ttl| Lease::expiry(ttl.parse()?)).transpose()?));
    let (name, expires_at) = parse().map_err(|Invalid(reason)| Code::BadRequest.because(reason))?;
    // Each costs the host a write to its disk.
    sandbox.admit_lease().map_err(|limit| Code::RateLimited.because(limit))?;
    match host.call(&sandbox.rules().egress.id, Request::Lease { name: name.clone(), expires_at }).await {
        Ok(_) => Ok(json!({ "name": name, "expires_at": expires_at })),
        Err(Refusal::Conflict(reason)) => Err(Code::RateLimited.because(reason)),
        Err(refusal) => Err(Code::HostUnavailable.because(refusal.to_string())),
    }
}
