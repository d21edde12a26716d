//! The sandboxes that are being made, and the secrets that they need. A creation reads them several times, and
//! in PostgreSQL all who wait for the store would wait for each round trip. The database always has the same.

use std::collections::HashMap;

use porthole_config::{SandboxId, ScopedName};
use porthole_wire::plugins::StoredSecret;

use super::SandboxRow;

const MAX_SECRETS: usize = 256;

#[derive(Default)]
pub(super) struct Nursery {
    sandboxes: HashMap<SandboxId, SandboxRow>,
    secrets: HashMap<ScopedName, StoredSecret>,
}

impl Nursery {
    pub(super) fn admit(&mut self, row: &SandboxRow) {
        self.sandboxes.insert(row.id.clone(), row.clone());
    }

    pub(super) fn sandbox(&self, id: &SandboxId) -> Option<SandboxRow> {
        self.sandboxes.get(id).cloned()
    }

    pub(super) fn copy_status(&mut self, from: &SandboxRow) {
        if let Some(row) = self.sandboxes.get_mut(&from.id) {
            row.status.clone_from(&from.status);
            row.settled_state.clone_from(&from.settled_state);
            row.archive_record.clone_from(&from.archive_record);
        }
    }

    pub(super) fn discharge(&mut self, id: &SandboxId) {
        self.sandboxes.remove(id);
        if self.sandboxes.is_empty() {
            self.secrets.clear();
        }
    }

    pub(super) fn secret(&self, name: &ScopedName) -> Option<StoredSecret> {
        self.secrets.get(name).cloned()
    }

    pub(super) fn offer(&mut self, secret: &StoredSecret) {
        if !self.sandboxes.is_empty() && self.secrets.len() < MAX_SECRETS {
            self.secrets.insert(secret.name.clone(), secret.clone());
        }
    }

    /// Goes by the tables that a statement names, so that whoever writes a new one need not think of this.
    pub(super) fn forget_what_may_change(&mut self, sql: &str) {
        if sql.contains("sandboxes") || sql.contains("secrets") {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use porthole_config::Secret;
    use porthole_config::lifecycle::{State, Status};

    use super::*;
    use crate::error::{Error, Result};
    use crate::store::{Store, Tx};

    fn name() -> ScopedName {
        ScopedName { tenant: "default".parse().unwrap(), name: "one".parse().unwrap() }
    }

    /// A store with a secret, and with a sandbox that is being made and has read it.
    fn in_the_making(folder: &tempfile::TempDir) -> (Store, SandboxRow) {
        let (mut store, row) =
            (Store::open(folder.path(), None).unwrap(), SandboxRow::new(name(), String::new()));
        let begin = |tx: &Tx<'_>| {
            tx.put_secret(&name(), &Secret::new("old".into()), None)?;
            tx.insert_sandbox(&row).and_then(|()| tx.secret(&name()))
        };
        store.transact(begin).unwrap();
        (store, row)
    }

    fn start(tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        tx.set_status(
            &mut row.clone(),
            Status { state: State::Running, ..Status::default() },
            Timestamp::now(),
        )
    }

    #[test]
    fn a_sandbox_reads_as_the_database_has_it_after_any_change() {
        let changes: [fn(&Tx<'_>, &SandboxRow) -> Result<()>; 5] = [
            |_, _| Ok(()),
            start,
            |tx, row| start(tx, row).and(Err(Error::DiskFull)),
            |tx, row| tx.update_sandbox(&SandboxRow { is_quarantined: true, ..row.clone() }),
            |tx, row| tx.delete_sandbox(row, Default::default()),
        ];
        for change in changes {
            let folder = tempfile::tempdir().unwrap();
            let (mut store, row) = in_the_making(&folder);
            let _ = store.transact(|tx| change(tx, &row));
            let (by_id, by_name) =
                store.transact(|tx| Ok((tx.sandbox_with_id(&row.id)?, tx.find_sandbox(&name())?))).unwrap();
            assert_eq!(format!("{by_id:?}"), format!("{by_name:?}"));
        }
    }

    #[test]
    fn a_secret_reads_as_it_was_last_committed() {
        let folder = tempfile::tempdir().unwrap();
        let (mut store, row) = in_the_making(&folder);
        let value = |tx: &Tx<'_>| Ok(tx.secret(&name())?.unwrap().value.expose().to_owned());
        let set = |tx: &Tx<'_>, text: &str| tx.put_secret(&name(), &Secret::new(text.into()), None);
        assert_eq!(store.transact(|tx| set(tx, "new").and_then(|()| value(tx))).unwrap(), "new");

        let other = SandboxRow::new(row.name.sibling(&"two".parse().unwrap()), String::new());
        store.rehearse(|tx| set(tx, "undone").and(tx.insert_sandbox(&other)).and(value(tx))).unwrap();
        assert_eq!(store.transact(value).unwrap(), "new");
    }
}
