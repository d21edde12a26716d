//! What the translation keeps in memory, for one term of leadership.

use std::sync::Arc;

use tokio::sync::Notify;

use super::issued_tokens::IssuedTokens;
use super::watchers::Watchers;
use crate::leader::Leader;
use crate::name_claims::NameClaims;

pub(crate) struct E2b {
    pub(super) leader: Arc<Leader>,
    /// Orders the pauses, resumptions and changes of timeout of each sandbox.
    pub(super) locks: NameClaims,
    pub(super) timeout_changed: Notify,
    pub(super) issued_tokens: IssuedTokens,
    pub(super) watchers: Watchers,
}

impl E2b {
    pub(crate) fn new(leader: &Arc<Leader>) -> Arc<Self> {
        Arc::new(Self {
            leader: Arc::clone(leader),
            locks: NameClaims::default(),
            timeout_changed: Notify::new(),
            issued_tokens: IssuedTokens::new(),
            watchers: Watchers::default(),
        })
    }
}
