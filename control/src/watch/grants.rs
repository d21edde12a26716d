//! The secrets, policies and plugins that one gateway is granted: only those that the sandboxes on its own host use.

use std::collections::HashMap;

use porthole_config::{SandboxId, ScopedName};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Grant {
    Secret(ScopedName),
    /// The right to replace a secret's value.
    Rotation(ScopedName),
    Policy(ScopedName),
    Plugin(ScopedName),
}

/// A sandbox, and the complete list of what it needs.
pub(crate) type SandboxGrants = (SandboxId, Vec<Grant>);

#[derive(Default)]
pub(crate) struct Grants {
    by_sandbox: HashMap<SandboxId, Vec<Grant>>,
    users: HashMap<Grant, usize>,
}

impl Grants {
    pub(crate) fn include(&self, grant: &Grant) -> bool {
        self.users.contains_key(grant)
    }

    /// Replaces the lists of these sandboxes, and returns what no sandbox needs any more.
    pub(crate) fn update(&mut self, needs: Vec<SandboxGrants>) -> Vec<Grant> {
        let mut released = Vec::new();
        for (sandbox, grants) in needs {
            grants.iter().for_each(|grant| *self.users.entry(grant.clone()).or_default() += 1);
            released.extend(self.by_sandbox.remove(&sandbox).into_iter().flatten());
            self.by_sandbox.extend((!grants.is_empty()).then_some((sandbox, grants)));
        }
        let withdraw = |grant: Grant| {
            let users = self.users.get_mut(&grant)?;
            *users -= 1;
            (*users == 0 && self.users.remove(&grant).is_some()).then_some(grant)
        };
        released.into_iter().filter_map(withdraw).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::scoped;

    #[test]
    fn a_grant_is_withdrawn_with_its_last_user() {
        let (read, replace) = (Grant::Secret(scoped("key")), Grant::Rotation(scoped("key")));
        let needs = |letter: &str, grants: &[&Grant]| {
            (letter.repeat(SandboxId::LENGTH).parse().unwrap(), grants.iter().copied().cloned().collect())
        };
        let mut grants = Grants::default();
        assert_eq!(grants.update(vec![needs("a", &[&read, &read, &replace]), needs("b", &[&read])]), []);
        let withdrawn =
            grants.update(vec![needs("a", &[]), needs("b", &[]), needs("c", &[&read]), needs("c", &[&read])]);
        assert_eq!(withdrawn, [replace]);
        assert!(grants.include(&read));
        assert_eq!(grants.update(vec![needs("c", &[])]), std::slice::from_ref(&read));
        assert!(!grants.include(&read));
    }
}
