//! Port forwarding for `porthole forward`: upgrades an HTTP request to a raw TCP connection to a sandbox's port.

use std::sync::Arc;

use http::header::{CONNECTION, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use hyper_util::rt::TokioIo;
use porthole_runtime::drain;
use porthole_runtime::token::TCP_UPGRADE;

use super::access::Grant;
use super::state::EdgeState;
use super::{dial, session};
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Body, Remote, Upgrade};

pub(super) fn is_requested(head: &Parts) -> bool {
    head.headers.get(UPGRADE).is_some_and(|protocol| protocol == TCP_UPGRADE)
}

pub(super) async fn open(
    state: &EdgeState,
    grant: &Grant,
    upgrade: Upgrade,
) -> Result<Response<Body>, Failure> {
    let authorization = grant.authorization();
    if authorization.claims().is_none() {
        return Err(Code::TokenMissing.because("Only HTTP is public: forwarding a port takes a token."));
    }
    if grant.backend().route().ports.get(&authorization.port).is_some_and(|port| !port.plugins.is_empty()) {
        return Err(Code::Forbidden.because("This port has plugins, which forwarding would bypass."));
    }
    let (guest, registration) = dial::connect(state, grant, authorization.port).await?;
    let activity = Arc::clone(grant.backend().activity());
    tokio::spawn(drain::as_work(async move {
        if let Ok(visitor) = upgrade.client.await {
            let _ = proxy::splice(guest, TokioIo::new(visitor), Remote::Visitor, activity).await;
        }
        drop(registration);
    }));
    let mut response = session::empty_response(StatusCode::SWITCHING_PROTOCOLS);
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static(TCP_UPGRADE));
    Ok(response)
}
