//! What a route requires of its caller, and how its calls are audited. A route cannot be registered without a rule.

use crate::auth::rights::Right;

#[derive(Clone, Copy)]
pub(crate) struct Rule {
    pub(crate) right: Right,
    pub(crate) effect: Effect,
    pub(crate) audits_response: bool,
    pub(crate) has_body_timeout: bool,
    pub(crate) covers_all_tenants: bool,
    pub(crate) is_urgent: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Effect {
    /// Not audited.
    Read,
    /// Audited, and refused while the disk is full.
    Change,
    /// Audited. Deletes, stops or isolates something, and so must work while the disk is full.
    Cleanup,
}

impl Rule {
    pub(crate) fn read(right: Right) -> Self {
        let effect = Effect::Read;
        Self {
            right,
            effect,
            audits_response: false,
            has_body_timeout: true,
            covers_all_tenants: false,
            is_urgent: false,
        }
    }

    pub(crate) fn change(right: Right) -> Self {
        Self { effect: Effect::Change, ..Self::read(right) }
    }

    pub(crate) fn cleanup(right: Right) -> Self {
        Self { effect: Effect::Cleanup, ..Self::read(right) }
    }

    /// The path does not name what is changed, so the audit entry takes the names from the response.
    pub(crate) fn audits_response(self) -> Self {
        Self { audits_response: true, ..self }
    }

    pub(crate) fn without_body_timeout(self) -> Self {
        Self { has_body_timeout: false, ..self }
    }

    /// The call takes access away. It does not wait behind its tenant's other calls, and no rate limits it.
    pub(crate) fn urgent(self) -> Self {
        Self { is_urgent: true, ..self }
    }

    /// A call that names a tenant is refused.
    pub(crate) fn covers_all_tenants(self) -> Self {
        Self { covers_all_tenants: true, ..self }
    }
}
