//! Routes for plugins.

use axum::Json;
use axum::body::{Body, to_bytes};
use http_body_util::LengthLimitError;
use porthole_api::model::{Applied, Named, PluginInfo};

use crate::error::{Error, Result};
use crate::http::extract::{Call, NamedCall};
use crate::http::responses::Reply;
use crate::ops::plugins;

const MAX_WASM_BYTES: usize = 64 << 20;

/// List plugins, including the shipped plugins.
#[utoipa::path(get, path = "/v1/plugins", tag = "plugins", responses((status = 200, body = Vec<PluginInfo>), Error))]
pub(crate) async fn list_plugins(call: Call) -> Reply<Vec<PluginInfo>> {
    plugins::list(&call.leader.queue, call.tenant).await.map(Json)
}

/// Add or replace a plugin. The next request uses the new version, so that version must accept the settings of every
/// policy that names the plugin.
#[utoipa::path(put, path = "/v1/plugins/{name}", tag = "plugins", params(("name" = String, Path)),
    request_body(content = [u8], content_type = "application/wasm"), responses((status = "2XX", body = Applied<PluginInfo>), Error))]
pub(crate) async fn add_plugin(call: NamedCall, body: Body) -> Result<Applied<PluginInfo>> {
    let wasm = to_bytes(body, MAX_WASM_BYTES).await.map_err(|error| match error.into_inner() {
        error if error.is::<LengthLimitError>() => Error::body_too_large(MAX_WASM_BYTES),
        error => Error::Invalid(format!("the request's body was interrupted: {error}")),
    })?;
    plugins::add(&call.leader.plugins, &call.key, call.name, wasm).await
}

/// Delete an unused plugin. A shipped plugin of the same name then takes its place.
#[utoipa::path(delete, path = "/v1/plugins/{name}", tag = "plugins", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn delete_plugin(call: NamedCall) -> Result<Applied<Named>> {
    plugins::delete(&call.leader.queue, call.name).await
}
