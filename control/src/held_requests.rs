//! The requests that the gateways hold for approval. The gateways own them, and report them again to each new leader,
//! so control keeps them only in memory.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use porthole_config::approval::ApprovalId;
use porthole_config::{Name, ScopedName};
use porthole_wire::approvals::{HeldRequest, MAX_HELD};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};

#[derive(Default)]
pub(crate) struct HeldRequests(Mutex<HashMap<ApprovalId, Arc<Held>>>);

pub(crate) struct Held {
    pub(crate) request: HeldRequest,
    pub(crate) sandbox: ScopedName,
    pub(crate) policy: Option<Name>,
    pub(crate) machine: Name,
    pub(crate) waiting: Mutex<u32>,
    /// Cancelled when the request no longer waits.
    pub(crate) ended: CancellationToken,
    /// Cancelled when the gateway has carried out a decision.
    pub(crate) decided: CancellationToken,
    /// Locked for the length of an exchange with the gateway. Receives parts of the body, with their offsets.
    pub(crate) exchange: tokio::sync::Mutex<mpsc::Receiver<(usize, Vec<u8>)>>,
    pub(crate) body_parts: mpsc::Sender<(usize, Vec<u8>)>,
}

/// The requests that one gateway process has reported on one watch stream. They are forgotten with the stream.
pub(crate) struct Reported {
    all: Arc<HeldRequests>,
    own: HashMap<ApprovalId, Arc<Held>>,
}

impl HeldRequests {
    /// The requests of `tenant`, or of all tenants, oldest first.
    pub(crate) fn list(&self, tenant: Option<&Name>) -> Vec<Arc<Held>> {
        let mut found = Vec::from_iter(self.0.lock().values().filter(|held| held.waits_in(tenant)).cloned());
        found.sort_by_key(|held| held.request.created_at);
        found
    }

    pub(crate) fn get(&self, tenant: Option<&Name>, id: &str) -> Result<Arc<Held>> {
        self.0.lock().get(id).filter(|held| held.waits_in(tenant)).cloned().ok_or_else(not_waiting)
    }
}

impl Held {
    pub(crate) fn new(
        request: HeldRequest,
        sandbox: ScopedName,
        policy: Option<Name>,
        machine: Name,
    ) -> Arc<Self> {
        let ((body_parts, exchange), (ended, decided)) = (mpsc::channel(1), Default::default());
        Arc::new(Self {
            request,
            sandbox,
            policy,
            machine,
            waiting: 1.into(),
            ended,
            decided,
            exchange: exchange.into(),
            body_parts,
        })
    }

    fn waits_in(&self, tenant: Option<&Name>) -> bool {
        !self.ended.is_cancelled() && tenant.is_none_or(|tenant| *tenant == self.sandbox.tenant)
    }
}

impl Reported {
    pub(crate) fn new(all: &Arc<HeldRequests>) -> Self {
        Self { all: Arc::clone(all), own: HashMap::new() }
    }

    pub(crate) fn get(&self, id: &ApprovalId) -> Option<&Arc<Held>> {
        self.own.get(id)
    }

    /// Returns whether the request was added. It is not if its id is known from another machine, or with other contents.
    pub(crate) fn insert(&mut self, held: &Arc<Held>) -> bool {
        let (mut all, id) = (self.all.0.lock(), &held.request.id);
        let is_accepted = self.own.len() < MAX_HELD
            && all.get(id).is_none_or(|known| known.machine == held.machine && known.request == held.request);
        if is_accepted {
            all.insert(id.clone(), Arc::clone(held)).inspect(|replaced| replaced.ended.cancel());
            self.own.insert(id.clone(), Arc::clone(held));
        }
        is_accepted
    }

    pub(crate) fn remove(&mut self, id: &ApprovalId) -> Option<Arc<Held>> {
        let (held, mut all) = (self.own.remove(id)?, self.all.0.lock());
        // A gateway that has reconnected may have reported the request again already.
        if all.get(id).is_some_and(|current| Arc::ptr_eq(current, &held)) {
            all.remove(id);
        }
        held.ended.cancel();
        Some(held)
    }
}

impl Drop for Reported {
    fn drop(&mut self) {
        Vec::from_iter(self.own.keys().cloned()).iter().for_each(|id| drop(self.remove(id)));
    }
}

pub(crate) fn not_waiting() -> Error {
    Error::NotFound(
        "no request waits for this approval: it has been decided, has timed out, or its client has left"
            .into(),
    )
}
