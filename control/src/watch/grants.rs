//! The secrets that one gateway is granted: only those that the sandboxes on its own host use.

use std::collections::HashMap;

use porthole_config::{SandboxId, ScopedName};

/// A secret, and whether the injection that uses the secret may replace its value.
pub(crate) type SecretUse = (ScopedName, bool);

/// A sandbox, and the complete list of the secrets that it uses.
pub(crate) type SandboxSecrets = (SandboxId, Vec<SecretUse>);

#[derive(Default)]
pub(crate) struct SecretGrants {
    by_sandbox: HashMap<SandboxId, Vec<SecretUse>>,
    users: HashMap<ScopedName, Users>,
}

#[derive(Default)]
struct Users {
    all: usize,
    writers: usize,
}

impl SecretGrants {
    pub(crate) fn include(&self, secret: &ScopedName) -> bool {
        self.users.contains_key(secret)
    }

    pub(crate) fn may_replace(&self, secret: &ScopedName) -> bool {
        self.users.get(secret).is_some_and(|users| users.writers > 0)
    }

    /// Replaces the lists of these sandboxes, and returns the secrets that no sandbox uses any more.
    pub(crate) fn update(&mut self, needs: Vec<SandboxSecrets>) -> Vec<ScopedName> {
        let mut released = Vec::new();
        for (sandbox, secrets) in needs {
            for (secret, is_writable) in &secrets {
                let users = self.users.entry(secret.clone()).or_default();
                users.all += 1;
                users.writers += usize::from(*is_writable);
            }
            released.extend(self.by_sandbox.remove(&sandbox).into_iter().flatten());
            self.by_sandbox.extend((!secrets.is_empty()).then_some((sandbox, secrets)));
        }
        let withdraw = |(secret, is_writable): SecretUse| {
            let users = self.users.get_mut(&secret)?;
            users.all -= 1;
            users.writers -= usize::from(is_writable);
            (users.all == 0 && self.users.remove(&secret).is_some()).then_some(secret)
        };
        released.into_iter().filter_map(withdraw).collect()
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
        let mut grants = SecretGrants::default();
        assert_eq!(grants.update(vec![needs("a", 2), needs("b", 1)]), []);
        assert!(grants.may_replace(&key));
        assert_eq!(grants.update(vec![needs("a", 0), needs("b", 0), needs("c", 1), needs("c", 1)]), []);
        assert!(grants.include(&key) && !grants.may_replace(&key));
        assert_eq!(grants.update(vec![needs("c", 0)]), std::slice::from_ref(&key));
        assert!(!grants.include(&key));
    }
}
