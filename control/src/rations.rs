//! Which secrets one gateway may hold: those that its own host's sandboxes use.

use std::collections::HashMap;

use porthole_config::{SandboxId, ScopedName};

/// A sandbox, and all the secrets that it uses from now on.
pub(crate) type Needs = (SandboxId, Vec<ScopedName>);

#[derive(Default)]
pub(crate) struct Rations {
    by_sandbox: HashMap<SandboxId, Vec<ScopedName>>,
    users: HashMap<ScopedName, usize>,
}

impl Rations {
    pub(crate) fn include(&self, secret: &ScopedName) -> bool {
        self.users.contains_key(secret)
    }

    /// Returns the secrets that no sandbox uses any more.
    pub(crate) fn revise(&mut self, needs: Vec<Needs>) -> Vec<ScopedName> {
        let mut given_up = Vec::new();
        for (sandbox, secrets) in needs {
            secrets.iter().for_each(|secret| *self.users.entry(secret.clone()).or_default() += 1);
            given_up.extend(self.by_sandbox.remove(&sandbox).into_iter().flatten());
            self.by_sandbox.extend((!secrets.is_empty()).then_some((sandbox, secrets)));
        }
        given_up.retain(|secret| {
            let left = self.users.get_mut(secret).map(|users| {
                *users -= 1;
                *users
            });
            left == Some(0) && self.users.remove(secret).is_some()
        });
        given_up
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_withdrawn_with_its_last_user() {
        let key = ScopedName { tenant: "default".parse().unwrap(), name: "key".parse().unwrap() };
        let needs = |letter: &str, count| {
            (letter.repeat(SandboxId::LENGTH).parse().unwrap(), vec![key.clone(); count])
        };
        let mut rations = Rations::default();
        assert_eq!(rations.revise(vec![needs("a", 2), needs("b", 1)]), []);
        assert_eq!(rations.revise(vec![needs("a", 0), needs("b", 0), needs("c", 1), needs("c", 1)]), []);
        assert!(rations.include(&key));
        assert_eq!(rations.revise(vec![needs("c", 0)]), std::slice::from_ref(&key));
        assert!(!rations.include(&key));
    }
}
