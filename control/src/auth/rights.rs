//! The rights that API keys hold. Each route requires one right, and an operation may require more for some inputs.

use porthole_config::Name;
use porthole_config::key_role::KeyRole;

use crate::error::{Error, Result};
use crate::store::ApiKeyRow;

/// The authenticated caller of the API.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) key: ApiKeyRow,
    /// The tenant that the request names, or else the tenant that the key is confined to.
    pub(crate) tenant: Option<Name>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Right {
    Read,
    /// Read what concerns the whole installation.
    ReadAllTenants,
    /// Create, change and enter sandboxes.
    Sandboxes,
    /// Change policies, plugins and secrets.
    Policies,
    Quarantine,
    /// Manage a tenant's API keys, and read its audit log.
    Administer,
    /// Do what reaches a host's own files or programs, or affects every tenant.
    Operate,
}

impl Right {
    pub(crate) fn is_held_by(self, key: &ApiKeyRow) -> bool {
        match (self, key.role) {
            (Self::ReadAllTenants | Self::Operate, _) if key.tenant.is_some() => false,
            (Self::Read | Self::ReadAllTenants, _)
            | (_, KeyRole::Admin)
            | (Self::Sandboxes | Self::Quarantine, KeyRole::Sandboxes)
            | (Self::Policies | Self::Quarantine, KeyRole::Policy) => true,
            _ => false,
        }
    }

    /// `action` is the subject of the error message, such as "a mount".
    pub(crate) fn require(self, key: &ApiKeyRow, action: &str) -> Result<()> {
        let holder = match self {
            _ if self.is_held_by(key) => return Ok(()),
            Self::Read | Self::ReadAllTenants => "a key that is not confined to a tenant",
            Self::Sandboxes => "a sandboxes key or an admin key",
            Self::Policies => "a policy key or an admin key",
            Self::Quarantine => "a key that is not read-only",
            Self::Administer => "an admin key",
            Self::Operate => "an admin key that is not confined to a tenant",
        };
        let scope = key.tenant.as_ref().map(|tenant| format!(" in {tenant}")).unwrap_or_default();
        Err(Error::Forbidden(format!(
            "{action} takes {holder}; the key `{}` has the role {}{scope}",
            key.name, key.role
        )))
    }
}
