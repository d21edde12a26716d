//! The table `[acme]`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::WebUrl;

/// Setting this table accepts the terms of service of the certificate authority at `directory`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the table [acme]")]
pub struct Acme {
    pub directory: WebUrl,
    /// The contact address for the ACME account.
    pub email: Option<String>,
    /// Run as `HOOK set|clear NAME VALUE` to publish a TXT record. A wildcard certificate needs this hook.
    pub dns_hook: Option<PathBuf>,
    /// PEM files of root certificates to trust for the ACME server, in addition to the system's.
    #[serde(default)]
    pub extra_roots: Vec<PathBuf>,
}
