//! Validated names and ids: of sandboxes and other resources, and of environment variables.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Invalid;

checked_string! {
    /// The name of a sandbox, policy, secret, plugin or tenant.
    pub Name, "a name of at most 40 lower-case letters, digits and hyphens"
}

impl Name {
    pub const MAX_LENGTH: usize = 40;

    /// The tenant that is used when none is given.
    pub fn default_tenant() -> Self {
        Self("default".into())
    }

    /// The name of an installation's first machine, which is the only machine outside a cluster.
    pub fn first_machine() -> Self {
        Self("first".into())
    }
}

impl FromStr for Name {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_label = (1..=Self::MAX_LENGTH).contains(&text.len())
            && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            && !text.starts_with('-')
            && !text.ends_with('-');
        if !is_label {
            bail!(
                "{text:?} is not a name: write 1 to {} lower-case letters, digits and inner hyphens",
                Self::MAX_LENGTH
            );
        }
        Ok(Self(text.into()))
    }
}

/// A name together with the tenant that scopes it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ScopedName {
    pub tenant: Name,
    pub name: Name,
}

impl ScopedName {
    /// `name` in the same tenant.
    pub fn sibling(&self, name: &Name) -> Self {
        Self { tenant: self.tenant.clone(), name: name.clone() }
    }
}

checked_string! {
    /// A sandbox's unique id. Unlike a name, an id is never reused.
    pub SandboxId, "a sandbox's id: 26 lower-case letters and digits"
}

impl FromStr for SandboxId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.len() != Self::LENGTH || !text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9')) {
            bail!("{text:?} is not a sandbox's id");
        }
        Ok(Self(text.into()))
    }
}

impl SandboxId {
    pub const LENGTH: usize = 26;
}

/// Snapshots share the id space of sandboxes, so that one deletion path serves both.
pub type SnapshotId = SandboxId;

checked_string! {
    /// The name of an environment variable.
    pub EnvName, "the name of an environment variable"
}

impl FromStr for EnvName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let starts_well = text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_');
        if !starts_well || !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            bail!("{text:?} is not a variable's name: write letters, digits and underscores, as in API_KEY");
        }
        Ok(Self(text.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_short_lower_case_dns_label() {
        for good in ["a", "7", "web-2", &"x".repeat(40)] {
            assert_eq!(good.parse::<Name>().unwrap().as_str(), good);
        }
        for bad in ["", "Web", "-a", "a-", "a.b", "a_b", "../a", "é", &"x".repeat(41)] {
            assert!(bad.parse::<Name>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_variable_cannot_smuggle_a_value() {
        assert!("_API_KEY2".parse::<EnvName>().is_ok());
        for bad in ["", "2A", "A=B", "A B", "A\0"] {
            assert!(bad.parse::<EnvName>().is_err(), "{bad}");
        }
    }
}
