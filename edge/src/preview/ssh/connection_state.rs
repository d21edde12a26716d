//! The state that the channels of one authenticated SSH connection share.

use std::sync::Arc;

use crate::preview::access::Grant;
use crate::preview::authorization::Authorization;
use crate::preview::state::EdgeState;
use crate::proxy::Registration;
use crate::proxy::ssh_flow_control::FlowControl;

pub(super) struct ConnectionState {
    pub(super) state: Arc<EdgeState>,
    pub(super) grant: Grant,
    pub(super) flow_control: FlowControl,
    /// Lets a revocation reset the SSH connection.
    pub(super) _registration: Registration<Arc<Authorization>>,
}
