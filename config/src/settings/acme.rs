//! The table `[acme]`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::WebUrl;

/// Writing this table agrees to the terms of service of the authority that it names.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the table [acme]")]
pub struct Acme {
    pub directory: WebUrl,
    /// Where the authority can reach the operator.
    pub email: Option<String>,
    /// Run as `HOOK set|clear NAME VALUE` to publish a TXT record. Without it there is no wildcard.
    pub dns_hook: Option<PathBuf>,
    /// PEM files of roots for the directory itself, beside the system's.
    #[serde(default)]
    pub extra_roots: Vec<PathBuf>,
}

impl Acme {
    pub(super) fn files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.dns_hook.iter_mut().chain(&mut self.extra_roots)
    }
}
