//! The state that all of the edge's connections and requests share.

use std::sync::Arc;

use http::{HeaderName, HeaderValue};
use porthole_cluster::HostClients;
use porthole_config::settings::{self, Telemetry};
use porthole_runtime::oidc::Provider;

use super::admission::Admission;
use super::certificates::Certificates;
use super::directory::Directory;
use super::error_pages::ErrorPages;
use super::issuers::Issuers;
use crate::proxy::Workers;
use crate::proxy::limits::ConcurrencyLimit;

pub(super) struct EdgeState {
    pub(super) settings: settings::Edge,
    pub(super) telemetry: Telemetry,
    pub(super) token_headers: Vec<HeaderName>,
    pub(super) alt_svc: Option<HeaderValue>,
    pub(super) directory: Arc<Directory>,
    pub(super) certificates: Arc<Certificates>,
    pub(super) issuers: Issuers,
    pub(super) provider: Option<Provider>,
    pub(super) error_pages: ErrorPages,
    /// Count the forms from other sites that are in memory, for visitors with a token and without.
    pub(super) forms: ConcurrencyLimit,
    pub(super) anonymous_forms: ConcurrencyLimit,
    pub(super) hosts: HostClients,
    pub(super) admission: Admission,
    pub(super) workers: Workers,
}

impl EdgeState {
    /// The sentence that tells a visitor whom to ask for `what`.
    pub(super) fn ask_for(&self, what: &str) -> String {
        format!(
            "Ask {} for {what}.",
            self.settings.contact.as_deref().unwrap_or("whoever gave you this address")
        )
    }
}
