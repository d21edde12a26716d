//! Secrets that a plugin has replaced. The new value is used at once, and offered to control until it is stored.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use porthole_config::{ScopedName, Secret};
use porthole_wire::kit::{KitChange, StoredSecret};
use tokio::sync::{Mutex, watch};

use crate::plugins::Kit;

/// The old value may be dead by now, so past this the request goes on all the same.
const STORE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Rotations {
    /// The kit's secrets change only while this is being modified.
    unstored: watch::Sender<HashMap<ScopedName, StoredSecret>>,
    turns: papaya::HashMap<ScopedName, Arc<Mutex<()>>>,
}

impl Rotations {
    pub(super) fn turn_of(&self, secret: &ScopedName) -> Arc<Mutex<()>> {
        Arc::clone(self.turns.pin().get_or_insert_with(secret.clone(), Arc::default))
    }

    /// What has been set from outside since `read` was read stands.
    pub(super) async fn rotate(&self, kit: &Kit, read: &StoredSecret, value: Secret) {
        self.unstored.send_modify(|unstored| {
            if let Some(current) =
                kit.secret(&read.name).filter(|current| current.generation == read.generation)
            {
                let rotated = StoredSecret { value, ..StoredSecret::clone(&current) };
                kit.apply(KitChange::Secret(rotated.clone()));
                unstored.insert(read.name.clone(), rotated);
            }
        });
        let mut unstored = self.unstored.subscribe();
        if tokio::time::timeout(
            STORE_TIMEOUT,
            unstored.wait_for(|unstored| !unstored.contains_key(&read.name)),
        )
        .await
        .is_err()
        {
            tracing::warn!(secret = %read.name.name, "a rotated secret is only in memory until control is back");
        }
    }

    /// Applies what control says, but keeps a value that control has not heard of yet.
    pub(super) fn apply(&self, kit: &Kit, mut change: KitChange) {
        self.unstored.send_modify(|unstored| {
            if let KitChange::Secret(told) = &mut change
                && let Some(own) = unstored.remove(&told.name)
                && own.generation == told.generation
                && own.value.expose() != told.value.expose()
            {
                told.value = own.value;
                unstored.insert(told.name.clone(), told.clone());
            }
            if let KitChange::SecretDeleted(name) = &change {
                unstored.remove(name);
            }
            kit.apply(change);
        });
    }

    pub(super) fn unstored(&self) -> Vec<StoredSecret> {
        self.unstored.borrow().values().cloned().collect()
    }
}
