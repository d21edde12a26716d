//! Reads about many sandboxes in few round trips.

use std::collections::{BTreeSet, HashMap};

use porthole_config::{Name, SandboxId, ScopedName};
use rusqlite::types::Value;

use super::columns::{Checked, checked, scoped_name};
use super::{Row, SandboxRow, Tx, sandboxes};
use crate::error::Result;

const AT_ONCE: usize = 256;

impl Tx<'_> {
    /// Those that exist.
    pub(crate) fn sandboxes_with_ids(&self, ids: &[SandboxId]) -> Result<Vec<SandboxRow>> {
        self.rows_among("SELECT * FROM sandboxes WHERE id", ids, sandboxes::read)
    }

    /// The same, without the cost of reading their whole rows.
    pub(crate) fn names_and_hosts(
        &self,
        ids: &[SandboxId],
    ) -> Result<HashMap<SandboxId, (ScopedName, Option<Name>)>> {
        let found = self.rows_among("SELECT id, tenant, name, host FROM sandboxes WHERE id", ids, |row| {
            let host = row.get::<Option<_>>("host")?.map(|Checked(host)| host);
            Ok((checked(row, "id")?, (scoped_name(row)?, host)))
        });
        found.map(HashMap::from_iter)
    }

    /// `start` selects the columns `sandbox` and `text`.
    pub(super) fn texts_by_sandbox(
        &self,
        start: &str,
        ids: &[SandboxId],
    ) -> Result<HashMap<SandboxId, BTreeSet<String>>> {
        let mut found = HashMap::<_, BTreeSet<_>>::new();
        for (id, text) in
            self.rows_among(start, ids, |row| Ok((checked(row, "sandbox")?, row.get("text")?)))?
        {
            found.entry(id).or_default().insert(text);
        }
        Ok(found)
    }

    /// `start` ends with the column that must be one of `ids`.
    fn rows_among<T>(
        &self,
        start: &str,
        ids: &[SandboxId],
        read: impl Fn(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        for ids in ids.chunks(AT_ONCE) {
            // Each form of a statement is kept, so there are only two.
            let count = if ids.len() == 1 { 1 } else { AT_ONCE };
            let values = Vec::from_iter(ids.iter().cycle().take(count).map(|id| Value::from(id.to_string())));
            rows.extend(self.rows(
                &format!("{start} IN ({})", vec!["?"; count].join(", ")),
                values,
                &read,
            )?);
        }
        Ok(rows)
    }
}
