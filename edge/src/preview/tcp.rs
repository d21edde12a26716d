//! Carries any TCP to a sandbox's port, for `porthole forward`: the request asks to be upgraded to it.

use std::sync::Arc;

use http::header::{CONNECTION, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use hyper_util::rt::TokioIo;
use porthole_runtime::drain;
use porthole_runtime::token::TCP_UPGRADE;

use super::access::Grant;
use super::{Shared, door, session};
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Body, Remote, Upgrade};

pub(super) fn is_asked(head: &Parts) -> bool {
    head.headers.get(UPGRADE).is_some_and(|protocol| protocol == TCP_UPGRADE)
}

pub(super) async fn open(
    shared: &Shared,
    grant: &Grant,
    upgrade: Upgrade,
) -> Result<Response<Body>, Failure> {
    let pass = grant.pass();
    if pass.claims.is_none() {
        return Err(Code::TokenMissing.because("Only HTTP is public: forwarding a port takes a token."));
    }
    if grant.door().route().ports.get(&pass.port).is_some_and(|port| !port.plugins.is_empty()) {
        return Err(Code::Forbidden.because("This port has plugins, which forwarding would go around."));
    }
    let (guest, entry) = door::connect(shared, grant, pass.port).await?;
    let activity = Arc::clone(grant.door().activity());
    tokio::spawn(drain::as_work(async move {
        if let Ok(visitor) = upgrade.client.await {
            let _ = proxy::splice(guest, TokioIo::new(visitor), Remote::Visitor, activity).await;
        }
        drop(entry);
    }));
    let mut response = session::bodiless(StatusCode::SWITCHING_PROTOCOLS);
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static(TCP_UPGRADE));
    Ok(response)
}
