//! Authenticates a call of the control API, and finds the sandbox that it names.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request};
use http::request::Parts;
use porthole_config::{Name, Secret};

use super::state::E2b;
use crate::auth::rights::Caller;
use crate::error::{Error, Result};
use crate::http::PresentedKey;
use crate::store::{ApiKeyRow, E2bSandbox, KeyDigest, Tx};

pub(super) async fn present_api_key(mut request: Request) -> Request {
    let key = request.headers().get("x-api-key").and_then(|key| key.to_str().ok());
    if let Some(digest) = key.map(|key| KeyDigest::of(&Secret::new(key.trim().into()))) {
        request.extensions_mut().insert(PresentedKey(digest));
    }
    request
}

/// An authorised call of the control API.
pub(super) struct Call {
    pub(super) e2b: Arc<E2b>,
    pub(super) key: ApiKeyRow,
    pub(super) tenant: Name,
}

impl FromRequestParts<Arc<E2b>> for Call {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, e2b: &Arc<E2b>) -> Result<Self> {
        let Caller { key, tenant } = parts.extensions.remove().ok_or(Error::Unauthorized)?;
        Ok(Self { e2b: Arc::clone(e2b), key, tenant: tenant.unwrap_or_else(Name::default_tenant) })
    }
}

impl Call {
    pub(super) async fn sandbox(&self, id: &str) -> Result<E2bSandbox> {
        current(&self.e2b, self.tenant.clone(), id).await
    }
}

/// Reads a sandbox, once its host's latest status is stored.
pub(super) async fn current(e2b: &E2b, tenant: Name, id: &str) -> Result<E2bSandbox> {
    let read = || {
        let (tenant, id) = (tenant.clone(), id.to_owned());
        e2b.leader.queue.read(move |tx| find(tx, &tenant, &id))
    };
    let host = read().await?.row.host;
    e2b.leader.hosts.watchers.await_statuses(host).await;
    read().await
}

/// E2B's id of a sandbox is both its name and the label of its previews.
pub(super) fn find(tx: &Tx<'_>, tenant: &Name, id: &str) -> Result<E2bSandbox> {
    let found = tx.e2b_sandbox(id)?.filter(|sandbox| sandbox.row.name.tenant == *tenant);
    found.ok_or_else(|| Error::NotFound(format!("there is no sandbox with the id {id:?}")))
}
