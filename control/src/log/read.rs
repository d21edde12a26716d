//! Searches the egress log, and reads the traffic totals.

use std::collections::HashMap;

use jiff::Timestamp;
use porthole_config::log::{Entry, Event, ModelUsage, Traffic};
use porthole_config::policy::Outcome;
use porthole_config::{Name, SandboxId, ScopedName};
use rusqlite::types::Value;

use crate::error::Result;
use crate::store::sql::Database;
use crate::store::sql::row::{Json, Row};
use crate::store::{Durability, Labels};

const PAGE_ENTRIES: usize = 1000;
const MAX_GROUPED: u32 = 100_000;

/// An entry must match every field that is set.
#[derive(Debug, Clone, Default)]
pub(crate) struct Filter {
    pub(crate) id: Option<i64>,
    pub(crate) tenant: Option<Name>,
    pub(crate) sandbox: Option<Name>,
    pub(crate) sandbox_id: Option<SandboxId>,
    pub(crate) sandbox_contains: Option<String>,
    pub(crate) policies: Option<Vec<Name>>,
    /// `*` matches any characters.
    pub(crate) host: Option<String>,
    pub(crate) host_contains: Option<String>,
    pub(crate) secret: Option<Name>,
    pub(crate) verdict: Option<Outcome>,
    pub(crate) since: Option<Timestamp>,
    pub(crate) until: Option<Timestamp>,
    pub(crate) before: Option<i64>,
}

/// The SQL conditions that differ between the two databases. Each condition has one parameter.
struct Dialect {
    /// Goes after a column's name. The parameter is a JSON array.
    is_listed: &'static str,
    has_address: &'static str,
    has_secret: &'static str,
    has_verdict: &'static str,
}

const SQLITE: Dialect = Dialect {
    is_listed: "IN (SELECT value FROM json_each(?))",
    has_address: "? IN (host, event ->> 'address')",
    has_secret: "? IN (SELECT value FROM json_each(event, '$.secrets'))",
    has_verdict: "event ->> 'verdict' = ?",
};

const POSTGRES: Dialect = Dialect {
    is_listed: "= ANY (ARRAY(SELECT json_array_elements_text(?::text::json)))",
    has_address: "?::text IN (host, event::json ->> 'address')",
    has_secret: "jsonb_exists(event::jsonb -> 'secrets', ?)",
    has_verdict: "event::json ->> 'verdict' = ?",
};

impl Filter {
    fn as_sql(&self, dialect: &Dialect) -> (String, Vec<Value>) {
        fn text(value: &Option<impl ToString>) -> Option<Value> {
            value.as_ref().map(|value| value.to_string().into())
        }

        let host = match &self.host {
            Some(host) if host.parse::<std::net::IpAddr>().is_ok() => (dialect.has_address, text(&self.host)),
            Some(host) if host.contains('*') => {
                ("host LIKE ? ESCAPE '!'", Some(host.replace('_', "!_").replace('*', "%").into()))
            }
            _ => ("host = ?", text(&self.host)),
        };
        let containing = |part: &Option<String>| {
            let escaped =
                part.as_ref()?.to_lowercase().replace('!', "!!").replace('%', "!%").replace('_', "!_");
            Some(format!("%{}%", escaped.replace('\0', "\u{fffd}")).into())
        };
        let has_policy = format!("policy {}", dialect.is_listed);
        let policies = self.policies.as_ref().map(|policies| serde_json::json!(policies));
        let conditions = [
            ("id = ?", self.id.map(Value::from)),
            ("tenant = ?", text(&self.tenant)),
            ("sandbox = ?", text(&self.sandbox)),
            ("sandbox_id = ?", text(&self.sandbox_id)),
            (&has_policy, text(&policies)),
            host,
            (dialect.has_secret, text(&self.secret)),
            (dialect.has_verdict, text(&self.verdict)),
            ("time >= ?", self.since.map(|since| since.as_millisecond().into())),
            ("time < ?", self.until.map(|until| until.as_millisecond().into())),
            ("id < ?", self.before.map(Value::from)),
            ("sandbox LIKE ? ESCAPE '!'", containing(&self.sandbox_contains)),
            ("host LIKE ? ESCAPE '!'", containing(&self.host_contains)),
        ];
        let set = conditions.into_iter().filter_map(|(condition, value)| Some((condition, value?)));
        let (conditions, values): (Vec<_>, _) = set.unzip();
        ([vec!["TRUE"], conditions].concat().join(" AND "), values)
    }
}

pub(crate) struct Reader(pub(super) Database);

/// A group of identical events of one sandbox.
pub(crate) struct Distinct {
    pub(crate) sandbox: Name,
    pub(crate) policy: Option<Name>,
    pub(crate) event: Event,
    pub(crate) count: u64,
}

pub(crate) struct UsageRow {
    pub(crate) id: SandboxId,
    pub(crate) name: Name,
    pub(crate) traffic: Traffic,
    pub(crate) models: Vec<ModelUsage>,
    /// Only for a deleted sandbox.
    pub(crate) labels: Option<Labels>,
    pub(crate) deleted_at: Option<Timestamp>,
}

impl Reader {
    /// Runs `work` in a transaction. The log may still grow between two queries of `work`.
    pub(super) fn run<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.0.transact(Durability::Immediate, || work(self))
    }

    /// The id after which the last `count` matching entries come.
    pub(crate) fn before_last(&self, filter: &Filter, count: u32) -> Result<i64> {
        let rest = "ORDER BY id DESC LIMIT 1 OFFSET ?";
        Ok(self.select("id", filter, rest, &[count.into()], |row| row.get("id"))?.pop().unwrap_or(0))
    }

    pub(crate) fn latest_id(&self) -> Result<i64> {
        self.before_last(&Filter::default(), 0)
    }

    /// A page of the matching entries after an id, with their ids. Also returns the `after` for the next page.
    pub(crate) fn page(&self, filter: &Filter, after: i64) -> Result<(Vec<(i64, Entry)>, i64)> {
        let (latest, rest) =
            (self.latest_id()?, format!("AND id > ? AND id <= ? ORDER BY id LIMIT {PAGE_ENTRIES}"));
        let page =
            self.select("*", filter, &rest, &[after, latest], |row| Ok((row.get("id")?, entry(row)?)))?;
        let end = page.get(PAGE_ENTRIES - 1).map_or(latest.max(after), |(id, _)| *id);
        Ok((page, end))
    }

    /// Groups the matching entries, or only the latest if there are very many. Also returns whether all were grouped.
    pub(crate) fn distinct(&self, filter: &Filter) -> Result<(Vec<Distinct>, bool)> {
        let after = self.before_last(filter, MAX_GROUPED)?;
        let rest = "AND id > ? GROUP BY sandbox, policy, event";
        let columns = "sandbox, policy, event, CAST(sum(count) AS BIGINT) AS count";
        let found = self.select(columns, filter, rest, &[after], |row| {
            Ok(Distinct {
                sandbox: row.parsed("sandbox")?,
                policy: row.optional("policy")?,
                event: row.json("event")?,
                count: unsigned(row, "count")?,
            })
        })?;
        Ok((found, after == 0))
    }

    /// Leaves out the sandboxes that have had no traffic.
    pub(crate) fn traffic_of(&self, ids: &[SandboxId]) -> Result<HashMap<SandboxId, Traffic>> {
        let is_listed = self.dialect().is_listed;
        let sql = format!("SELECT sandbox_id, bytes_in, bytes_out FROM tallies WHERE sandbox_id {is_listed}");
        let found = self.0.rows(&sql, [Json(ids)], |row| Ok((row.parsed("sandbox_id")?, traffic(row)?)));
        found.map(HashMap::from_iter)
    }

    /// Also finds sandboxes that have been deleted.
    pub(crate) fn names_of(&self, ids: &[SandboxId]) -> Result<Vec<(SandboxId, ScopedName)>> {
        let is_listed = self.dialect().is_listed;
        let sql = format!("SELECT sandbox_id, tenant, name FROM tallies WHERE sandbox_id {is_listed}");
        self.0.rows(&sql, [Json(ids)], |row| Ok((row.parsed("sandbox_id")?, row.scoped_name()?)))
    }

    pub(crate) fn usage(&self, tenant: &Name) -> Result<Vec<UsageRow>> {
        let sql = "SELECT token_tallies.* FROM token_tallies JOIN tallies USING (sandbox_id) WHERE tenant = ? ORDER BY model";
        let mut models = HashMap::<SandboxId, Vec<ModelUsage>>::new();
        self.0.rows(sql, [tenant], |row| {
            let [calls, input, output, estimated] =
                ["calls", "input", "output", "estimated"].map(|column| unsigned(row, column));
            let usage = ModelUsage {
                model: row.get("model")?,
                calls: calls?,
                input: input?,
                output: output?,
                estimated: estimated?,
            };
            models.entry(row.parsed("sandbox_id")?).or_default().push(usage);
            Ok(())
        })?;
        let sql = "SELECT * FROM tallies WHERE tenant = ? ORDER BY name, deleted_at NULLS LAST";
        self.0.rows(sql, [tenant], |row| {
            let deleted_at: Option<i64> = row.get("deleted_at")?;
            let deleted_at = deleted_at.and_then(|time| Timestamp::from_millisecond(time).ok());
            let (id, name): (SandboxId, _) = (row.parsed("sandbox_id")?, row.parsed("name")?);
            let (models, labels) = (models.remove(&id).unwrap_or_default(), row.optional_json("labels")?);
            Ok(UsageRow { id, name, traffic: traffic(row)?, models, labels, deleted_at })
        })
    }

    pub(crate) fn traffic_of_tenants(&self) -> Result<HashMap<Name, Traffic>> {
        let sql = "SELECT tenant, CAST(sum(bytes_in) AS BIGINT) AS bytes_in, CAST(sum(bytes_out) AS BIGINT) AS bytes_out
                   FROM tallies GROUP BY tenant";
        self.0.rows(sql, (), |row| Ok((row.parsed("tenant")?, traffic(row)?))).map(HashMap::from_iter)
    }

    fn dialect(&self) -> &'static Dialect {
        match self.0 {
            Database::Sqlite(_) => &SQLITE,
            Database::Postgres(_) => &POSTGRES,
        }
    }

    /// `rest` is the SQL after the filter's conditions, and `numbers` are its parameters.
    fn select<T>(
        &self,
        columns: &str,
        filter: &Filter,
        rest: &str,
        numbers: &[i64],
        read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (conditions, mut values) = filter.as_sql(self.dialect());
        values.extend(numbers.iter().copied().map(Value::from));
        self.0.rows(&format!("SELECT {columns} FROM entries WHERE {conditions} {rest}"), values, read)
    }
}

pub(super) fn entry(row: &Row<'_>) -> Result<Entry> {
    Ok(Entry {
        time: Timestamp::from_millisecond(row.get("time")?).map_err(anyhow::Error::new)?,
        sandbox: row.parsed("sandbox")?,
        sandbox_id: row.parsed("sandbox_id")?,
        policy: row.optional("policy")?,
        event: row.json("event")?,
        count: unsigned(row, "count")?,
    })
}

fn traffic(row: &Row<'_>) -> Result<Traffic> {
    Ok(Traffic { bytes_in: unsigned(row, "bytes_in")?, bytes_out: unsigned(row, "bytes_out")? })
}

fn unsigned(row: &Row<'_>, column: &str) -> Result<u64> {
    row.get(column).map(i64::unsigned_abs)
}
