//! The HTTP API. Its description, `openapi.json`, is made from these routes.

mod answers;
mod creation;
mod events;
mod exec;
mod extract;
mod leases;
mod log;
mod plugins;
mod policies;
mod previews;
mod quarantine;
mod sandboxes;
mod secrets;
mod snapshots;
mod ssh;
mod system;
mod trials;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, routing};
use http::StatusCode;
use http::header::AUTHORIZATION;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::extract::Tenant;
use crate::error::{Error, Result};
use crate::model::{ExecInput, Problem};
use crate::service::Service;

const MAX_BODY_BYTES: usize = 8 << 20;

type Shared = State<Arc<Service>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Porthole", description = "Sandboxes, their previews, egress policies and secrets."),
    components(schemas(Problem, ExecInput)),
    security(("api_key" = []))
)]
struct Description;

pub(crate) fn router(service: Arc<Service>) -> Router {
    let (routes, description) = routes();
    routes
        .layer(middleware::from_fn_with_state(Arc::clone(&service), authenticate))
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
        .with_state(service)
}

fn routes() -> (Router<Arc<Service>>, utoipa::openapi::OpenApi) {
    let (routes, mut description) = OpenApiRouter::with_openapi(Description::openapi())
        .routes(routes!(system::get_status))
        .routes(routes!(system::get_root_certificate))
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
        .split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("api_key", bearer);
    (routes, description)
}

async fn authenticate(State(service): Shared, mut request: Request, next: Next) -> Result<Response> {
    let credentials =
        request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let (_, key) =
        credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or(Error::Unauthorized)?;
    let key = key.trim().to_owned();
    let tenant = service.transact(move |tx| tx.tenant_of_api_key(&key)).await?.ok_or(Error::Unauthorized)?;
    request.extensions_mut().insert(Tenant(tenant));
    // In a task of its own, so that a client that hangs up leaves nothing half done.
    Ok(tokio::spawn(next.run(request)).await.map_err(anyhow::Error::new)?.into_response())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_description_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/openapi.json");
        let current = super::routes().1.to_pretty_json().unwrap() + "\n";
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
