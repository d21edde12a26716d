//! The state that all of the gateway's tasks share.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use porthole_cluster::HostClient;
use porthole_config::SandboxId;
use tokio::sync::Notify;

use super::approval_queue::ApprovalQueue;
use super::sandbox::Sandbox;
use super::secret_rotation::Rotations;
use super::token_ledger::TokenLedger;
use super::upstream::Dialer;
use crate::CertificateIssuer;
use crate::proxy::Workers;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::plugins::PluginRegistry;

pub(super) struct SharedState {
    pub(super) dialer: Dialer,
    /// The sandboxes that the gateway serves. Request paths read the map without locks.
    pub(super) sandboxes: papaya::HashMap<SandboxId, Arc<Sandbox>>,
    /// Issues the certificates for intercepted TLS. Empty until control has sent the gateway's authority.
    pub(super) issuer: ArcSwapOption<CertificateIssuer>,
    pub(super) host: HostClient,
    pub(super) plugins: PluginRegistry,
    pub(super) rotations: Rotations,
    pub(super) approvals: Arc<ApprovalQueue>,
    pub(super) tokens: Arc<TokenLedger>,
    pub(super) workers: Workers,
    /// Notified when control asks for log entries and none are left. A draining gateway waits for this before
    /// it exits.
    pub(super) log_collected: Notify,
}

impl SharedState {
    pub(super) fn sandbox(&self, id: &SandboxId) -> Result<Arc<Sandbox>, Failure> {
        let unknown = "The gateway has not received this sandbox's policy yet.";
        self.sandboxes.pin().get(id).cloned().ok_or(Code::ControlUnavailable.because(unknown))
    }
}
