//! Serves `http://porthole.internal/`, where a guest reads its identity, limits and recent denials, and takes
//! leases.

use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Method, Response};
use porthole_cluster::HostClient;
use porthole_config::lifecycle::Lease;
use porthole_config::{Invalid, Name};
use porthole_wire::host::{Refusal, Request};
use serde_json::{Value, json};

use crate::gateway::sandbox::Sandbox;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Body};

const USAGE: &str = "All that is served here is GET /, PUT /leases/NAME?ttl=5m and DELETE /leases/NAME.";

pub(super) async fn respond(host: &HostClient, sandbox: &Sandbox, head: &Parts) -> Response<Body> {
    let ttl = head.uri.query().and_then(|query| query.strip_prefix("ttl="));
    let result = match (&head.method, head.uri.path().strip_prefix("/leases/"), ttl) {
        (&Method::GET | &Method::HEAD, ..) if head.uri.path() == "/" => Ok(describe(sandbox)),
        (&Method::PUT | &Method::POST, Some(name), Some(_)) => lease(host, sandbox, name, ttl).await,
        (&Method::DELETE, Some(name), _) => lease(host, sandbox, name, None).await,
        _ => Err(Code::BadRequest.because(USAGE)),
    };
    let mut response = match result {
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
        "name": rules.config.name.name,
        "id": rules.config.id,
        "policy": rules.config.policy,
        "mode": rules.evaluator.mode(),
        "quarantined": rules.config.is_quarantined,
        "limits": rules.evaluator.limits(),
        "refusals": sandbox.log.recent_denials(),
    })
}

/// Takes or renews a lease. Without `ttl`, releases the lease.
async fn lease(
    host: &HostClient,
    sandbox: &Sandbox,
    name: &str,
    ttl: Option<&str>,
) -> Result<Value, Failure> {
    let parse = || Ok((name.parse::<Name>()?, ttl.map(|ttl| Lease::expiry(ttl.parse()?)).transpose()?));
    let (name, expires_at) = parse().map_err(|Invalid(reason)| Code::BadRequest.because(reason))?;
    // Leases are rate-limited, since the host writes each lease to disk.
    sandbox.admit_lease().map_err(|limit| Code::RateLimited.because(limit))?;
    match host.call(&sandbox.rules().config.id, Request::Lease { name: name.clone(), expires_at }).await {
        Ok(_) => Ok(json!({ "name": name, "expires_at": expires_at })),
        Err(Refusal::Conflict(reason)) => Err(Code::RateLimited.because(reason)),
        Err(refusal) => Err(Code::HostUnavailable.because(refusal.to_string())),
    }
}
