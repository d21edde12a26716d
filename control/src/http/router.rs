//! Assembles the router: the authenticated routes, the health probes, and the dashboard.

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::middleware::from_fn;
use axum::{Json, Router, routing};
use http::StatusCode;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouterExt};

use super::extract::MAX_BODY_BYTES;
use super::middleware::{self, Calls, Guards};
use super::routes::system;
use super::{dashboard, openapi, responses, route_table};
use crate::error::Error;
use crate::leader::Leader;

pub(super) fn router(
    leader: Arc<Leader>,
    calls: &Calls,
    more_routes: impl FnOnce(&Guards<'_>) -> Router,
) -> Router {
    let guards = Guards { leader: &leader, calls };
    let mut routes = OpenApiRouter::with_openapi(openapi::base());
    for (rule, route) in route_table::all() {
        routes = routes.routes(route.map(|route| guards.protect(rule, route)));
    }
    let (routes, description) = routes.split_for_parts();
    let description = openapi::finish(description);
    routes
        .route("/healthz", routing::get(async || "alive\n"))
        .route("/readyz", routing::get(system::is_ready))
        .merge(dashboard::routes())
        .merge(super::sign_in::routes())
        .route("/openapi.json", routing::get(async || Json(description)))
        .fallback(async || Error::NotFound("there is no such route; /openapi.json lists them".into()))
        .method_not_allowed_fallback(async || {
            let detail = "this route takes other methods".into();
            responses::problem(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", detail)
        })
        .with_state(Arc::clone(&leader))
        .merge(more_routes(&guards))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn(middleware::observe))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_description_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/openapi.json");
        let routes = route_table::all().into_iter().map(|(_, route)| route);
        let router = routes.fold(OpenApiRouter::with_openapi(openapi::base()), OpenApiRouter::routes);
        let current = format!("{:#}\n", openapi::finish(router.into_openapi()));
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
