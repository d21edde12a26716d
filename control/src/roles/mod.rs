//! Serves the roles that connect to the leader: sends each its watch stream, and handles its reports.

mod reports;
mod session;
mod subscription;

pub(crate) use self::session::{Channel, serve, serve_local};
