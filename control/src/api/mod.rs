//! The HTTP API. Its description, `openapi.json`, is made from these routes.

mod answers;
mod backup;
mod changes;
mod creation;
mod description;
mod events;
mod exec;
mod extract;
mod gate;
mod hosts;
mod keys;
mod leases;
mod log;
mod monitoring;
mod moves;
mod plugins;
mod policies;
mod presentation;
mod previews;
mod quarantine;
mod rights;
mod sandboxes;
mod secrets;
mod snapshots;
mod ssh;
mod system;
mod trials;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::{Json, Router, middleware, routing};
use http::StatusCode;
use porthole_api::model::{ExecInput, Problem};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::Error;
use crate::service::Service;

const MAX_BODY_BYTES: usize = 8 << 20;

type Shared = State<Arc<Service>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Porthole", description = "Sandboxes, their previews, egress policies and secrets. A key that is not confined to a tenant can name one in the header `Porthole-Tenant`."),
    components(schemas(Problem, ExecInput)),
    security(("api_key" = []))
)]
struct Description;

pub(crate) fn router(service: Arc<Service>) -> Router {
    let (routes, description) = routes();
    routes
        .route_layer(middleware::from_fn_with_state(Arc::clone(&service), gate::admit))
        .route("/healthz", routing::get(async || "alive\n"))
        .route("/readyz", routing::get(monitoring::is_ready))
        .merge(crate::dashboard::routes())
        .route("/openapi.json", routing::get(async || Json(description)))
        .fallback(async || Error::NotFound("there is no such route; /openapi.json lists them".into()))
        .method_not_allowed_fallback(async || {
            answers::problem(
                StatusCode::METHOD_NOT_ALLOWED,
                "method_not_allowed",
                "this route takes other methods".into(),
            )
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn(gate::observe))
        .with_state(service)
}

fn routes() -> (Router<Arc<Service>>, serde_json::Value) {
    let (routes, mut description) = OpenApiRouter::with_openapi(Description::openapi())
        .routes(routes!(system::get_status))
        .routes(routes!(system::get_root_certificate, system::rotate_root_certificate))
        .routes(routes!(system::list_certificates))
        .routes(routes!(system::list_signing_keys, system::rotate_signing_key))
        .routes(routes!(sandboxes::list_sandboxes, creation::create_sandbox))
        .routes(routes!(sandboxes::get_sandbox, sandboxes::change_sandbox, sandboxes::delete_sandbox))
        .routes(routes!(sandboxes::set_state))
        .routes(routes!(sandboxes::get_slot))
        .routes(routes!(system::get_hook_secret))
        .routes(routes!(creation::fork))
        .routes(routes!(leases::take_lease, leases::end_lease))
        .routes(routes!(snapshots::list_snapshots, snapshots::create_snapshot))
        .routes(routes!(snapshots::delete_snapshot))
        .routes(routes!(events::read_events))
        .routes(routes!(ssh::get_host_key))
        .routes(routes!(ssh::list_keys, ssh::add_key))
        .routes(routes!(ssh::remove_key))
        .routes(routes!(exec::exec))
        .routes(routes!(previews::list_tokens, previews::create_token, previews::revoke_tokens))
        .routes(routes!(previews::revoke_token))
        .routes(routes!(previews::list_ports))
        .routes(routes!(previews::get_port, previews::change_port))
        .routes(routes!(policies::list_policies, policies::apply_policy))
        .routes(routes!(policies::get_policy, policies::delete_policy))
        .routes(routes!(policies::list_revisions))
        .routes(routes!(policies::get_revision))
        .routes(routes!(policies::roll_back))
        .routes(routes!(policies::get_ceiling, policies::set_ceiling))
        .routes(routes!(trials::dry_run))
        .routes(routes!(trials::explain))
        .routes(routes!(trials::learn))
        .routes(routes!(quarantine::quarantine))
        .routes(routes!(quarantine::release))
        .routes(routes!(log::read_log))
        .routes(routes!(log::list_usage))
        .routes(routes!(secrets::list_secrets))
        .routes(routes!(secrets::set_secret, secrets::delete_secret))
        .routes(routes!(secrets::rotate_master_key))
        .routes(routes!(plugins::list_plugins))
        .routes(routes!(plugins::add_plugin, plugins::delete_plugin))
        .routes(routes!(policies::add_rules))
        .routes(routes!(log::get_remedy))
        .routes(routes!(keys::get_own_key))
        .routes(routes!(keys::list_api_keys, keys::create_api_key))
        .routes(routes!(keys::revoke_api_key))
        .routes(routes!(keys::list_tenants))
        .routes(routes!(keys::read_audit))
        .routes(routes!(backup::back_up, backup::restore))
        .routes(routes!(backup::get_recovery_key, backup::create_recovery_key))
        .routes(routes!(monitoring::get_metrics))
        .routes(routes!(monitoring::get_stats))
        .routes(routes!(monitoring::get_census))
        .routes(routes!(hosts::list_hosts, hosts::invite_host))
        .routes(routes!(hosts::change_host, hosts::remove_host))
        .routes(routes!(hosts::drain_host))
        .routes(routes!(moves::move_sandbox))
        .routes(routes!(moves::archive_sandbox))
        .split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("api_key", bearer);
    let mut description = serde_json::json!(description);
    description::polish(&mut description);
    (routes, description)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_description_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/openapi.json");
        let current = format!("{:#}\n", super::routes().1);
        if std::env::var_os("UPDATE_OPENAPI").is_some() {
            std::fs::write(path, &current).unwrap();
        }
        let is_current = std::fs::read_to_string(path).unwrap() == current;
        assert!(
            is_current,
            "the API has changed: run UPDATE_OPENAPI=1 cargo test --workspace committed_description"
        );
    }
}
