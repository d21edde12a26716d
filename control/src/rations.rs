//! Which secrets one gateway may hold: those that its own host's sandboxes use.

use std::collections::HashMap;

use porthole_config::{SandboxId, ScopedName};

/// A secret, and whether the injection that has it may replace it.
pub(crate) type SecretUse = (ScopedName, bool);

/// A sandbox, and all the secrets that it uses from now on.
pub(crate) type Needs = (SandboxId, Vec<SecretUse>);

#[derive(Default)]
pub(crate) struct Rations {
    by_sandbox: HashMap<SandboxId, Vec<SecretUse>>,
    users: HashMap<ScopedName, Users>,
}

#[derive(Default)]
struct Users {
    all: usize,
    writers: usize,
}

impl Rations {
    pub(crate) fn include(&self, secret: &ScopedName) -> bool {
        self.users.contains_key(secret)
    }

    pub(crate) fn may_replace(&self, secret: &ScopedName) -> bool {
        self.users.get(secret).is_some_and(|users| users.writers > 0)
    }

    /// Returns the secrets that no sandbox uses any more.
    pub(crate) fn revise(&mut self, needs: Vec<Needs>) -> Vec<ScopedName> {
        let mut given_up = Vec::new();
        for (sandbox, secrets) in needs {
            for (secret, is_writable) in &secrets {
                let users = self.users.entry(secret.clone()).or_default();
                users.all += 1;
                users.writers += usize::from(*is_writable);
            }
            given_up.extend(self.by_sandbox.remove(&sandbox).into_iter().flatten());
            self.by_sandbox.extend((!secrets.is_empty()).then_some((sandbox, secrets)));
        }
        let withdraw = |(secret, is_writable): SecretUse| {
            let users = self.users.get_mut(&secret)?;
            users.all -= 1;
            users.writers -= usize::from(is_writable);
            (users.all == 0 && self.users.remove(&secret).is_some()).then_some(secret)
        };
        given_up.into_iter().filter_map(withdraw).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_withdrawn_with_its_last_user() {
        let key = ScopedName { tenant: "default".parse().unwrap(), name: "key".parse().unwrap() };
        let needs = |letter: &str, count| {
            (letter.repeat(SandboxId::LENGTH).parse().unwrap(), vec![(key.clone(), letter == "a"); count])
        };
        let mut rations = Rations::default();
        assert_eq!(rations.revise(vec![needs("a", 2), needs("b", 1)]), []);
        assert!(rations.may_replace(&key));
        assert_eq!(rations.revise(vec![needs("a", 0), needs("b", 0), needs("c", 1), needs("c", 1)]), []);
        assert!(rations.include(&key) && !rations.may_replace(&key));
        assert_eq!(rations.revise(vec![needs("c", 0)]), std::slice::from_ref(&key));
        assert!(!rations.include(&key));
    }
}
