//! Routes for plugins.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use http_body_util::LengthLimitError;
use porthole_api::model::{Applied, Key, Named, PluginInfo};
use porthole_config::ScopedName;
use porthole_plugin_host::{Plugin, digest_of};

use super::Shared;
use super::extract::{Caller, Subject, Tenant};
use super::rights::Right;
use crate::error::{Error, Result};
use crate::service::Service;

const MAX_WASM_BYTES: usize = 64 << 20;

/// List plugins, the shipped ones too.
#[utoipa::path(get, path = "/v1/plugins", tag = "plugins", responses((status = 200, body = Vec<PluginInfo>), Error))]
pub(super) async fn list_plugins(
    State(service): Shared,
    Tenant(tenant): Tenant,
) -> Result<Json<Vec<PluginInfo>>> {
    service.transact(move |tx| tx.plugins(&tenant)).await.map(Json)
}

/// Add or replace a plugin. The next request uses it, so it must accept the settings of the policies that name it.
#[utoipa::path(put, path = "/v1/plugins/{name}", tag = "plugins", params(("name" = String, Path)),
    request_body(content = [u8], content_type = "application/wasm"), responses((status = "2XX", body = Applied<PluginInfo>), Error))]
pub(super) async fn add_plugin(
    State(service): Shared,
    caller: Caller,
    Subject(name): Subject,
    body: Body,
) -> Result<Applied<PluginInfo>> {
    let wasm =
        axum::body::to_bytes(body, MAX_WASM_BYTES).await.map_err(|error| match error.into_inner() {
            error if error.is::<LengthLimitError>() => Error::TooLarge(MAX_WASM_BYTES),
            error => Error::Invalid(format!("the request's body broke off: {error}")),
        })?;
    let digest = digest_of(&wasm);
    let added = async {
        vet_users(
            &service,
            &caller.key,
            name.clone(),
            service.load(digest.clone(), wasm.to_vec().into()).await?,
        )
        .await?;
        let added = service.change(move |tx, news| {
            tx.put_plugin(&name, &digest, &wasm)?;
            news.plugin(tx, &name)?;
            tx.plugins(&name.tenant)?
                .into_iter()
                .find(|plugin| plugin.name == name.name)
                .ok_or(Error::missing("plugin", &name.name))
        });
        added.await
    };
    let added = added.await;
    tidy(&service).await.and(added)
}

/// Delete a plugin that nothing uses. A shipped plugin of its name then takes its place.
#[utoipa::path(delete, path = "/v1/plugins/{name}", tag = "plugins", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn delete_plugin(State(service): Shared, Subject(name): Subject) -> Result<Applied<Named>> {
    let deleted = service.change(move |tx, news| {
        tx.delete_plugin(&name)?;
        news.plugin(tx, &name).map(|()| Named { name: name.name })
    });
    let deleted = deleted.await;
    tidy(&service).await.and(deleted)
}

async fn vet_users(service: &Arc<Service>, key: &Key, name: ScopedName, plugin: Plugin) -> Result<()> {
    let tenant = name.tenant;
    let policies = service.transact(move |tx| {
        Ok(Vec::from_iter(tx.policies(Some(&tenant))?.iter().filter_map(|name| tx.linked(name).ok())))
    });
    for policy in policies.await? {
        for injection in policy.injections() {
            if injection.setup.plugin == name.name && injection.setup.digest.is_none() {
                if injection.fetch_policy.as_ref().is_some_and(|reach| !reach.private_rules(&[]).is_empty()) {
                    Right::Operate.require(
                        key,
                        &format!("{}: replacing a plugin that has `fetch_private`", injection.location),
                    )?;
                }
                porthole_plugin_host::validate_injection(&policy, injection, Ok(plugin.clone())).await?;
            }
        }
    }
    Ok(())
}

async fn tidy(service: &Arc<Service>) -> Result<()> {
    service.transact(|tx| tx.compiler.keep_only(&tx.plugin_digests()?)).await
}
