//! Which key may call which route. What a body asks for is checked by its route.

use http::Method;
use porthole_api::model::{Key, KeyRole};

use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Right {
    Read,
    /// What is about all tenants together.
    Survey,
    Sandboxes,
    Policies,
    Quarantine,
    Administer,
    /// What reaches the host, or holds for every tenant.
    Operate,
}

impl Right {
    /// A route that is not named here is the operator's alone.
    pub(super) fn to_call(method: &Method, route: &str) -> Self {
        let area = route.trim_start_matches("/v1").split('/').nth(1).unwrap_or_default();
        match (only_reads(method, route), area) {
            (_, "keys" | "audit") => Self::Administer,
            (true, "metrics" | "stats" | "certificates" | "signing-keys" | "hosts") => Self::Survey,
            (true, "policy-dry-runs") => Self::Policies,
            (
                true,
                "status" | "ca" | "ssh-host-key" | "key" | "tenants" | "census" | "sandboxes" | "snapshots"
                | "events" | "policies" | "ceiling" | "log" | "usage" | "secrets" | "plugins",
            ) => Self::Read,
            (false, "sandboxes" | "snapshots") => Self::Sandboxes,
            (false, "policies" | "plugins" | "secrets" | "release") => Self::Policies,
            (false, "quarantine") => Self::Quarantine,
            _ => Self::Operate,
        }
    }

    pub(super) fn is_held_by(self, key: &Key) -> bool {
        match (self, key.role) {
            (Self::Survey | Self::Operate, _) if key.tenant.is_some() => false,
            (Self::Read | Self::Survey, _)
            | (_, KeyRole::Admin)
            | (Self::Sandboxes | Self::Quarantine, KeyRole::Sandboxes)
            | (Self::Policies | Self::Quarantine, KeyRole::Policy) => true,
            _ => false,
        }
    }

    /// `what` begins the refusal.
    pub(super) fn require(self, key: &Key, what: &str) -> Result<()> {
        let holder = match self {
            _ if self.is_held_by(key) => return Ok(()),
            Self::Read | Self::Survey => "a key that is not confined to a tenant",
            Self::Sandboxes => "a sandboxes key or an admin key",
            Self::Policies => "a policy key or an admin key",
            Self::Quarantine => "a key that is not read-only",
            Self::Administer => "an admin key",
            Self::Operate => "an admin key that is not confined to a tenant",
        };
        let scope = key.tenant.as_ref().map(|tenant| format!(" in {tenant}")).unwrap_or_default();
        Err(Error::Forbidden(format!(
            "{what} takes {holder}; the key `{}` has the role {}{scope}",
            key.name, key.role
        )))
    }
}

pub(super) fn only_reads(method: &Method, route: &str) -> bool {
    method.is_safe() || matches!(route, "/v1/sandboxes/{name}/explain" | "/v1/policy-dry-runs")
}

/// Whether a change takes things away or puts them to rest, and so must work on a full disk.
pub(super) fn is_relief(method: &Method, route: &str) -> bool {
    method == Method::DELETE
        || matches!(
            route,
            "/v1/quarantine" | "/v1/release" | "/v1/sandboxes/{name}/state" | "/v1/sandboxes/{name}/exec"
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A `*` marks a role whose key must not be confined to a tenant.
    #[test]
    fn each_route_admits_the_expected_keys() {
        let mut lines = Vec::new();
        for (path, item) in super::super::routes().1["paths"].as_object().unwrap() {
            for method in item.as_object().unwrap().keys() {
                let method: Method = method.to_uppercase().parse().unwrap();
                let name = porthole_config::Name::default_tenant;
                let admits = |role, tenant| {
                    Right::to_call(&method, path).is_held_by(&crate::store::new_key(name(), role, tenant))
                };
                let roles = [KeyRole::Admin, KeyRole::Policy, KeyRole::Sandboxes, KeyRole::ReadOnly]
                    .into_iter()
                    .filter(|role| admits(*role, None));
                let roles =
                    roles.map(|role| format!("{role}{}", if admits(role, Some(name())) { "" } else { "*" }));
                let effect =
                    match (only_reads(&method, path) && path != "/v1/backup", is_relief(&method, path)) {
                        (true, _) => "read",
                        (false, true) => "cleanup",
                        (false, false) => "change",
                    };
                lines.push(format!("{path} {method}: {}; {effect}", Vec::from_iter(roles).join(" ")));
            }
        }
        lines.sort();
        assert_eq!(lines, Vec::from_iter(include_str!("expected_rights.txt").lines()));
    }
}
