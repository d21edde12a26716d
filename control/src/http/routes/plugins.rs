//! Routes for plugins.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use http_body_util::LengthLimitError;
use porthole_api::model::{Applied, Named, PluginInfo};

use crate::error::{Error, Result};
use crate::http::extract::{Shared, Subject, Tenant};
use crate::ops::plugins;
use crate::rights::Caller;

const MAX_WASM_BYTES: usize = 64 << 20;

/// List plugins, including the shipped plugins.
#[utoipa::path(get, path = "/v1/plugins", tag = "plugins", responses((status = 200, body = Vec<PluginInfo>), Error))]
pub(crate) async fn list_plugins(
    State(leader): Shared,
    Tenant(tenant): Tenant,
) -> Result<Json<Vec<PluginInfo>>> {
    plugins::list(&leader.queue, tenant).await.map(Json)
}

/// Add or replace a plugin. The next request uses the new version, so that version must accept the settings of every
/// policy that names the plugin.
#[utoipa::path(put, path = "/v1/plugins/{name}", tag = "plugins", params(("name" = String, Path)),
    request_body(content = [u8], content_type = "application/wasm"), responses((status = "2XX", body = Applied<PluginInfo>), Error))]
pub(crate) async fn add_plugin(
    State(leader): Shared,
    caller: Caller,
    Subject(name): Subject,
    body: Body,
) -> Result<Applied<PluginInfo>> {
    let wasm =
        axum::body::to_bytes(body, MAX_WASM_BYTES).await.map_err(|error| match error.into_inner() {
            error if error.is::<LengthLimitError>() => Error::TooLarge(MAX_WASM_BYTES),
            error => Error::Invalid(format!("the request's body was interrupted: {error}")),
        })?;
    plugins::add(&leader.plugins, &caller.key, name, wasm).await
}

/// Delete an unused plugin. A shipped plugin of the same name then takes its place.
#[utoipa::path(delete, path = "/v1/plugins/{name}", tag = "plugins", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn delete_plugin(State(leader): Shared, Subject(name): Subject) -> Result<Applied<Named>> {
    plugins::delete(&leader.queue, name).await
}
