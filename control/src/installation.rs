//! This machine's configuration, which is fixed for the life of the process.

use std::path::PathBuf;

use hickory_resolver::TokioResolver;
use http::Uri;
use porthole_config::settings::Settings;
use porthole_images::registry::Dialer;
use porthole_runtime::StateDir;
use porthole_runtime::oidc::Provider;
use porthole_runtime::tls::HttpClient;
use porthole_wire::Role;

use crate::api_certificates::ApiCertificates;
use crate::log::export::Exporter;
use crate::store::PostgresConfig;

pub(crate) struct Installation {
    pub(crate) settings: Settings,
    pub(crate) state: StateDir,
    /// `None` if the store is in SQLite.
    pub(crate) postgres: Option<PostgresConfig>,
    pub(crate) api_certificates: ApiCertificates,
    pub(crate) registry_dialer: Dialer,
    pub(crate) resolver: TokioResolver,
    pub(crate) approval_webhook: Option<(Uri, HttpClient<String>)>,
    pub(crate) log_exporter: Option<Exporter>,
    /// The dashboard's identity provider.
    pub(crate) sign_in: Option<Provider>,
}

impl Installation {
    /// Control's part of the state folder.
    pub(crate) fn folder(&self) -> PathBuf {
        self.state.of(Role::Control)
    }
}
