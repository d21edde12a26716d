//! The sandboxes that the gateway serves, by id. Request paths read the directory without locks.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use porthole_config::SandboxId;

use super::sandbox::Sandbox;
use crate::CertificateIssuer;
use crate::proxy::failure::{Code, Failure};

#[derive(Default)]
pub(super) struct Directory {
    pub(super) sandboxes: papaya::HashMap<SandboxId, Arc<Sandbox>>,
    /// Issues the certificates for intercepted TLS. Empty until control has sent the gateway's authority.
    pub(super) issuer: ArcSwapOption<CertificateIssuer>,
}

impl Directory {
    pub(super) fn sandbox(&self, id: &SandboxId) -> Result<Arc<Sandbox>, Failure> {
        let unknown =
            || Code::ControlUnavailable.because("The gateway has not received this sandbox's policy yet.");
        self.sandboxes.pin().get(id).cloned().ok_or_else(unknown)
    }
}
