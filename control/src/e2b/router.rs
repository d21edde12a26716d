//! Every route of E2B's API, with the right that the route requires.

use std::sync::Arc;

use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state, map_request, map_response_with_state};
use axum::routing::{MethodRouter, any, delete, get, post, put};

use super::errors::{self, Format};
use super::guest::{self, filesystem, processes, transfers, watching};
use super::state::E2b;
use super::{call, connect_rpc, describe, lifecycle, network, snapshots};
use crate::auth::rights::Right::{Read, Sandboxes};
use crate::http::{Guards, Rule};

type Route = MethodRouter<Arc<E2b>>;

pub(crate) fn router(e2b: Arc<E2b>, guards: &Guards<'_>) -> Router {
    let in_format = |format| map_response_with_state(format, errors::translate);
    let mut api = Router::new();
    for (path, rule, route) in control_routes() {
        api = api.route(path, guards.protect(rule, route));
    }
    let api = api
        .fallback(any(errors::unsupported))
        .method_not_allowed_fallback(errors::unsupported)
        .layer(map_request(call::present_api_key))
        .layer(in_format(Format::Control));
    let mut all = Router::new().nest("/e2b", api);
    for (path, format, rule, route) in guest_routes() {
        let route =
            if format == Format::Unary { route.route_layer(from_fn(connect_rpc::limit_time)) } else { route };
        let authenticate = from_fn_with_state(Arc::clone(&e2b), guest::auth::present_access_token);
        all = all.route(
            path,
            guards.protect(rule, route).route_layer(authenticate).route_layer(in_format(format)),
        );
    }
    all.with_state(e2b)
}

fn control_routes() -> Vec<(&'static str, Rule, Route)> {
    let (read, change, cleanup) = (Rule::read(Read), Rule::change(Sandboxes), Rule::cleanup(Sandboxes));
    vec![
        ("/sandboxes", change, post(lifecycle::create)),
        ("/v2/sandboxes", change, post(lifecycle::create)),
        ("/sandboxes", read, get(describe::list_running)),
        ("/v2/sandboxes", read, get(describe::list)),
        ("/sandboxes/{id}", read, get(describe::show)),
        ("/sandboxes/{id}", cleanup.urgent(), delete(lifecycle::kill)),
        ("/sandboxes/{id}/connect", cleanup, post(lifecycle::connect)),
        ("/v2/sandboxes/{id}/connect", cleanup, post(lifecycle::connect)),
        ("/sandboxes/{id}/resume", cleanup, post(lifecycle::resume)),
        ("/sandboxes/{id}/pause", cleanup, post(lifecycle::pause)),
        ("/sandboxes/{id}/timeout", cleanup, post(lifecycle::set_timeout)),
        ("/sandboxes/{id}/paused-retention", change, put(lifecycle::set_retention)),
        ("/sandboxes/{id}/fork", change, post(lifecycle::fork)),
        ("/sandboxes/{id}/network", cleanup, put(network::update)),
        (
            "/sandboxes/{id}/metrics",
            read,
            get(describe::metrics).route_layer(from_fn(connect_rpc::limit_time)),
        ),
        ("/sandboxes/{id}/snapshots", change, post(snapshots::create)),
        ("/snapshots", read, get(snapshots::list)),
        ("/templates/{id}", cleanup, delete(snapshots::delete)),
    ]
}

fn guest_routes() -> Vec<(&'static str, Format, Rule, Route)> {
    use Format::{Files, Stream, Unary};

    let (read, change, cleanup) = (Rule::read(Sandboxes), Rule::change(Sandboxes), Rule::cleanup(Sandboxes));
    vec![
        ("/health", Files, read, get(guest::auth::health)),
        ("/files", Files, read, get(transfers::download)),
        ("/files", Files, change, post(transfers::upload)),
        ("/process.Process/Start", Stream, cleanup, post(processes::start)),
        ("/process.Process/Connect", Stream, read, post(processes::connect)),
        ("/process.Process/List", Unary, read, post(processes::list)),
        ("/process.Process/Update", Unary, read, post(processes::resize)),
        ("/process.Process/SendInput", Unary, cleanup, post(processes::send_input)),
        (
            "/process.Process/StreamInput",
            Stream,
            cleanup.without_body_timeout(),
            post(processes::stream_input),
        ),
        ("/process.Process/SendSignal", Unary, cleanup, post(processes::send_signal)),
        ("/process.Process/CloseStdin", Unary, cleanup, post(processes::close_stdin)),
        ("/filesystem.Filesystem/Stat", Unary, read, post(filesystem::stat)),
        ("/filesystem.Filesystem/ListDir", Unary, read, post(filesystem::list)),
        ("/filesystem.Filesystem/MakeDir", Unary, change, post(filesystem::make_folder)),
        ("/filesystem.Filesystem/Move", Unary, change, post(filesystem::rename)),
        ("/filesystem.Filesystem/Remove", Unary, cleanup, post(filesystem::remove)),
        ("/filesystem.Filesystem/WatchDir", Stream, read, post(watching::stream)),
        ("/filesystem.Filesystem/CreateWatcher", Unary, read, post(watching::create_watcher)),
        ("/filesystem.Filesystem/GetWatcherEvents", Unary, read, post(watching::poll_watcher)),
        ("/filesystem.Filesystem/RemoveWatcher", Unary, read, post(watching::remove_watcher)),
    ]
}
