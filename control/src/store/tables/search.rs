//! Lists sandboxes by label, state and name, in pages.

use porthole_config::Name;
use porthole_config::lifecycle::State;
use rusqlite::types::Value;

use crate::error::Result;
use crate::store::rows::{SandboxRow, read_sandbox};
use crate::store::transaction::Tx;

#[derive(Default)]
pub(crate) struct Search {
    /// A sandbox must have all of these labels.
    pub(crate) labels: Vec<(String, String)>,
    pub(crate) state: Option<State>,
    pub(crate) name_contains: String,
    pub(crate) after: Option<Name>,
    pub(crate) limit: Option<u32>,
}

impl Tx<'_> {
    /// The sandboxes that match, sorted by name.
    pub(crate) fn sandboxes(&self, tenant: &Name, search: &Search) -> Result<Vec<SandboxRow>> {
        let Search { labels, state, name_contains, after, limit } = search;
        let after = after.as_ref().map(Name::to_string).unwrap_or_default();
        let mut labels = Vec::from_iter(labels.iter().map(|label| (None::<String>, label)));
        if labels.iter().any(|(_, one)| labels.iter().any(|(_, other)| one.0 == other.0 && one.1 != other.1))
        {
            return Ok(Vec::new());
        }
        // Scan the rarest label's index, which the query planner cannot identify. The rarest label either has under
        // 300 more matches, or has its 300th match furthest along in name order.
        if labels.len() > 1 {
            let sql = "SELECT name FROM labels WHERE tenant = ? AND key = ? AND value = ? AND name > ?
                       ORDER BY name LIMIT 1 OFFSET 300";
            for (horizon, (key, value)) in &mut labels {
                *horizon = self.row(sql, [tenant.as_str(), key, value, &after], |row| row.get("name"))?;
            }
            labels.sort_by_key(|(horizon, _)| horizon.clone().map(std::cmp::Reverse));
        }

        let (mut conditions, mut texts) =
            ("tenant = ?1 AND name > ?2".to_owned(), vec![tenant.to_string(), after]);
        let mut bind = |text: String| {
            texts.push(text);
            texts.len()
        };
        if !name_contains.is_empty() {
            conditions += &format!(" AND replace(name, ?{}, '') != name", bind(name_contains.clone()));
        }
        // The planner never turns a scalar subquery into a join, so each stays an index lookup whatever the
        // statistics say.
        let subquery = |column, table, condition: &str| {
            format!("(SELECT {column} FROM {table} WHERE tenant = ?1 AND name = found.name{condition})")
        };
        for (index, (_, (key, value))) in labels.iter().enumerate() {
            let has = format!(" AND key = ?{} AND value = ?{}", bind(key.clone()), bind(value.clone()));
            conditions +=
                &if index == 0 { has } else { format!(" AND {} IS NOT NULL", subquery("1", "labels", &has)) };
        }
        let state_column =
            if labels.is_empty() { "state".into() } else { subquery("state", "sandboxes", "") };
        conditions.extend(state.map(|state| format!(" AND {state_column} = ?{}", bind(state.to_string()))));
        // Cold sandboxes may be many and have no index by state, so skip them if none can match.
        let may_be_cold = matches!(state, None | Some(State::Stopped | State::Failed | State::Archived));
        conditions.extend((labels.is_empty() && !may_be_cold).then_some(" AND is_shelved = 0"));
        let page = format!("WHERE {conditions} ORDER BY name LIMIT ?{}", texts.len() + 1);
        let sql = match labels.is_empty() {
            true => format!("SELECT * FROM sandboxes {page}"),
            false => {
                let ids = format!("SELECT {} FROM labels AS found {page}", subquery("id", "sandboxes", ""));
                format!("SELECT * FROM sandboxes WHERE id IN ({ids}) ORDER BY name")
            }
        };
        let values = texts.into_iter().map(Value::from).chain([limit.map_or(i64::MAX, i64::from).into()]);
        self.rows(&sql, Vec::from_iter(values), read_sandbox)
    }
}
