//! The state that all of the edge's connections and requests share.

use std::sync::Arc;

use http::{HeaderName, HeaderValue};
use porthole_cluster::HostClients;
use porthole_config::settings::{self, Telemetry};

use super::admission::Admission;
use super::certificates::Certificates;
use super::directory::Directory;
use super::error_pages::ErrorPages;
use super::issuers::Issuers;
use crate::proxy::Workers;

pub(super) struct EdgeState {
    pub(super) settings: settings::Edge,
    pub(super) telemetry: Telemetry,
    pub(super) token_headers: Vec<HeaderName>,
    pub(super) alt_svc: Option<HeaderValue>,
    pub(super) directory: Arc<Directory>,
    pub(super) certificates: Arc<Certificates>,
    pub(super) issuers: Issuers,
    pub(super) error_pages: ErrorPages,
    pub(super) hosts: HostClients,
    pub(super) admission: Admission,
    pub(super) workers: Workers,
}
