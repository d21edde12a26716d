//! The HTTP API and the dashboard: connections, authentication, routing and responses.

mod connections;
mod dashboard;
pub(crate) mod extract;
mod listener;
mod middleware;
mod openapi;
mod responses;
mod route_table;
mod router;
mod routes;
mod rule;
mod server;
pub(crate) mod sign_in;

pub(crate) use self::connections::Connection;
pub(crate) use self::listener::ApiListener;
pub(crate) use self::middleware::{AuditSubjects, Guards, PresentedKey, REQUEST_ID};
pub(crate) use self::responses::problem;
pub(crate) use self::rule::Rule;
pub(crate) use self::server::Server;
