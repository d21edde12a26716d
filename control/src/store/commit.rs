//! Commits a transaction, and brings the shared cache up to date with it.

use std::sync::atomic::Ordering;

use super::transaction::Tx;
use crate::error::Result;

impl Tx<'_> {
    pub(crate) fn commit(self) -> Result<()> {
        let are_keys_stale = self.state.has_changed_api_keys.get() || self.shared.api_keys.read().is_none();
        let keys = are_keys_stale.then(|| self.known_api_keys()).transpose()?;
        // A commit that fails may still have taken effect.
        self.database.commit().inspect_err(|_| self.shared.invalidate())?;
        if are_keys_stale {
            *self.shared.api_keys.write() = keys;
            self.state.has_changed_api_keys.set(false);
        }
        if std::mem::take(&mut self.cache.borrow_mut().has_uncommitted_changes) {
            self.shared.generation.fetch_add(1, Ordering::SeqCst);
        }
        self.state.has_committed.set(true);
        Ok(())
    }
}
