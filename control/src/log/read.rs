//! Searches the log.

use std::collections::HashMap;

use jiff::Timestamp;
use porthole_config::log::{Entry, Event, Traffic};
use porthole_config::policy::Outcome;
use porthole_config::{Name, SandboxId};
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, Row, params_from_iter};

use crate::error::{Error, Result};
use crate::model::{LogEntry, Usage};
use crate::store::columns::{Checked, checked, json};

const PAGE_ENTRIES: usize = 1000;
const MAX_GROUPED: u32 = 100_000;

/// An entry must meet each part that is set.
#[derive(Debug, Clone, Default)]
pub(crate) struct Filter {
    pub(crate) id: Option<i64>,
    pub(crate) tenant: Option<Name>,
    pub(crate) sandbox: Option<Name>,
    pub(crate) sandbox_id: Option<SandboxId>,
    pub(crate) policies: Option<Vec<Name>>,
    /// `*` stands for anything.
    pub(crate) host: Option<String>,
    pub(crate) secret: Option<Name>,
    pub(crate) verdict: Option<Outcome>,
    pub(crate) since: Option<Timestamp>,
}

impl Filter {
    fn as_sql(&self) -> (String, Vec<Value>) {
        fn text(value: &Option<impl ToString>) -> Option<Value> {
            value.as_ref().map(|value| value.to_string().into())
        }

        let is_address = self.host.as_ref().is_some_and(|host| host.parse::<std::net::IpAddr>().is_ok());
        let policies = self.policies.as_ref().map(|policies| serde_json::json!(policies));
        let conditions = [
            ("id = ?", self.id.map(Value::from)),
            ("tenant = ?", text(&self.tenant)),
            ("sandbox = ?", text(&self.sandbox)),
            ("sandbox_id = ?", text(&self.sandbox_id)),
            ("policy IN (SELECT value FROM json_each(?))", text(&policies)),
            (if is_address { "? IN (host, event ->> 'address')" } else { "host GLOB ?" }, text(&self.host)),
            ("? IN (SELECT value FROM json_each(event, '$.secrets'))", text(&self.secret)),
            ("event ->> 'verdict' = ?", text(&self.verdict)),
            ("time >= ?", self.since.map(|since| since.as_millisecond().into())),
        ];
        let set = conditions.into_iter().filter_map(|(condition, value)| Some((condition, value?)));
        let (conditions, values): (Vec<_>, _) = [("?", Value::Integer(1))].into_iter().chain(set).unzip();
        (conditions.join(" AND "), values)
    }
}

pub(crate) struct Reader(Connection);

/// How often one sandbox did the very same.
pub(crate) struct Distinct {
    pub(crate) sandbox: Name,
    pub(crate) policy: Option<Name>,
    pub(crate) event: Event,
    pub(crate) count: u64,
}

impl Reader {
    pub(super) fn new(connection: Connection) -> Result<Self> {
        // Control has no folder for temporary files. One transaction makes all reads see the same log.
        connection.execute_batch("PRAGMA temp_store = MEMORY; BEGIN")?;
        Ok(Self(connection))
    }

    /// The id after which the last `count` matching entries come.
    pub(crate) fn before_last(&self, filter: &Filter, count: u32) -> Result<i64> {
        let (conditions, values) = filter.as_sql();
        let sql =
            format!("SELECT id FROM entries WHERE {conditions} ORDER BY id DESC LIMIT 1 OFFSET {count}");
        Ok(self.0.query_row(&sql, params_from_iter(values), |row| row.get(0)).optional()?.unwrap_or(0))
    }

    pub(crate) fn latest_id(&self) -> Result<i64> {
        self.before_last(&Filter::default(), 0)
    }

    /// Some of the matching entries that follow an id, and the id up to which there are no others.
    pub(crate) fn page(&self, filter: &Filter, after: i64) -> Result<(Vec<LogEntry>, i64)> {
        let page =
            self.select("*", filter, &format!("AND id > {after} ORDER BY id LIMIT {PAGE_ENTRIES}"), |row| {
                let entry = Entry {
                    time: Timestamp::from_millisecond(row.get("time")?).map_err(anyhow::Error::new)?,
                    sandbox: checked(row, "sandbox")?,
                    sandbox_id: checked(row, "sandbox_id")?,
                    policy: policy(row)?,
                    event: json(row, "event")?,
                    count: unsigned(row, "count")?,
                };
                Ok(LogEntry { id: row.get("id")?, entry })
            })?;
        let end = page.get(PAGE_ENTRIES - 1).map_or(self.latest_id()?.max(after), |last| last.id);
        Ok((page, end))
    }

    /// Of the latest entries, if there are very many. Also returns whether that was all of them.
    pub(crate) fn distinct(&self, filter: &Filter) -> Result<(Vec<Distinct>, bool)> {
        let after = self.before_last(filter, MAX_GROUPED)?;
        let rest = format!("AND id > {after} GROUP BY sandbox, policy, event");
        let found = self.select("sandbox, policy, event, sum(count) AS count", filter, &rest, |row| {
            Ok(Distinct {
                sandbox: checked(row, "sandbox")?,
                policy: policy(row)?,
                event: json(row, "event")?,
                count: unsigned(row, "count")?,
            })
        })?;
        Ok((found, after == 0))
    }

    pub(crate) fn traffic_of(&self, id: &SandboxId) -> Result<Traffic> {
        let mut query = self.0.prepare_cached("SELECT * FROM tallies WHERE sandbox_id = ?")?;
        Ok(query.query_row([id.as_str()], traffic).optional()?.unwrap_or_default())
    }

    pub(crate) fn usage(&self, tenant: &Name) -> Result<Vec<Usage>> {
        let mut query = self.0.prepare("SELECT * FROM tallies WHERE tenant = ? ORDER BY name, rowid")?;
        let read = |row: &Row<'_>| {
            let deleted_at = row
                .get::<_, Option<i64>>("deleted_at")?
                .and_then(|time| Timestamp::from_millisecond(time).ok());
            Ok::<_, Error>(Usage {
                id: checked(row, "sandbox_id")?,
                name: checked(row, "name")?,
                traffic: traffic(row)?,
                deleted_at,
            })
        };
        query.query_and_then([tenant.as_str()], read)?.collect()
    }

    pub(crate) fn traffic_of_tenants(&self) -> Result<HashMap<Name, Traffic>> {
        let sql = "SELECT tenant, sum(bytes_in) AS bytes_in, sum(bytes_out) AS bytes_out FROM tallies GROUP BY tenant";
        self.0.prepare(sql)?.query_and_then([], |row| Ok((checked(row, "tenant")?, traffic(row)?)))?.collect()
    }

    fn select<T>(
        &self,
        columns: &str,
        filter: &Filter,
        rest: &str,
        read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (conditions, values) = filter.as_sql();
        let mut query =
            self.0.prepare(&format!("SELECT {columns} FROM entries WHERE {conditions} {rest}"))?;
        query.query_and_then(params_from_iter(values), read)?.collect()
    }
}

fn policy(row: &Row<'_>) -> rusqlite::Result<Option<Name>> {
    Ok(row.get::<_, Option<_>>("policy")?.map(|Checked(name)| name))
}

fn traffic(row: &Row<'_>) -> rusqlite::Result<Traffic> {
    Ok(Traffic { bytes_in: unsigned(row, "bytes_in")?, bytes_out: unsigned(row, "bytes_out")? })
}

fn unsigned(row: &Row<'_>, column: &str) -> rusqlite::Result<u64> {
    row.get(column).map(i64::unsigned_abs)
}
