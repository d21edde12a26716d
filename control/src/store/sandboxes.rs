//! Sandboxes.

use std::collections::BTreeMap;

use jiff::{Timestamp, Unit};
use porthole_api::model::{EventKind, Labels, MAX_LABELS};
use porthole_config::lifecycle::{Cause, Sleep, State, Status};
use porthole_config::preview::PortSettings;
use porthole_config::sandbox::Spec;
use porthole_config::{Name, Port, SandboxId, ScopedName, SnapshotId};
use porthole_wire::migration::{ArchiveRecord, GatewayState};
use rusqlite::types::Value;

use super::columns::{Checked, Json, checked, json, key, scoped_name};
use super::database::Row;
use super::{Journey, Tx};
use crate::error::{Error, Result};
use crate::random;

#[derive(Debug, Clone)]
pub(crate) struct SandboxRow {
    pub(crate) id: SandboxId,
    pub(crate) name: ScopedName,
    /// Its random part is never used again: a browser keeps an origin's storage and service workers.
    pub(crate) label: String,
    pub(crate) policy: Option<Name>,
    pub(crate) placeholder_seed: String,
    pub(crate) token_generation: u32,
    pub(crate) revoked_at: Option<i64>,
    pub(crate) is_quarantined: bool,
    pub(crate) is_shelved: bool,
    pub(crate) created_at: Timestamp,
    pub(crate) origin: Option<SnapshotId>,
    pub(crate) made_by: String,
    pub(crate) spec: Spec,
    pub(crate) sleep: Sleep,
    pub(crate) labels: Labels,
    pub(crate) ports: BTreeMap<Port, PortSettings>,
    pub(crate) bindings: BTreeMap<Name, Name>,
    pub(crate) status: Status,
    /// The last state that was no transition.
    pub(crate) settled_state: String,
    pub(crate) host: Option<Name>,
    /// A host must have each to be chosen for it.
    pub(crate) host_labels: Labels,
    pub(crate) journey: Option<Journey>,
    pub(crate) archive_record: Option<ArchiveRecord>,
    pub(crate) gateway_state: Option<GatewayState>,
}

#[derive(Default)]
pub(crate) struct Search {
    /// A sandbox must have each.
    pub(crate) labels: Vec<(String, String)>,
    pub(crate) state: Option<State>,
    /// Of the name.
    pub(crate) part: String,
    pub(crate) after: Option<Name>,
    pub(crate) limit: Option<u32>,
}

impl SandboxRow {
    pub(crate) fn new(name: ScopedName, made_by: String) -> Self {
        Self {
            id: random::id(),
            label: format!("{}-{}", name.name, random::text::<10>()),
            placeholder_seed: random::text::<26>(),
            token_generation: 0,
            revoked_at: None,
            is_quarantined: false,
            is_shelved: false,
            // As it will read back: the host would take any difference for a change of rules.
            created_at: Timestamp::now().round(Unit::Millisecond).expect("the present can be rounded"),
            ports: BTreeMap::new(),
            bindings: BTreeMap::new(),
            status: Status::default(),
            settled_state: State::Stopped.to_string(),
            host: None,
            host_labels: Labels::new(),
            journey: None,
            archive_record: None,
            gateway_state: None,
            origin: None,
            policy: None,
            spec: Spec::default(),
            sleep: Sleep::default(),
            labels: Labels::new(),
            name,
            made_by,
        }
    }

    pub(crate) fn policy_name(&self) -> Option<ScopedName> {
        self.policy.as_ref().map(|policy| self.name.sibling(policy))
    }
}

impl Tx<'_> {
    /// The caller has claimed the name, and has then found it free.
    pub(crate) fn insert_sandbox(&self, row: &SandboxRow) -> Result<()> {
        self.require_policy_of(row)?;
        let sql = "INSERT INTO sandboxes (id, tenant, name, label, placeholder_seed, created_at, status, origin, made_by, spec, labels,
                   ports, policy, bindings, sleep, host_labels, host) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let [tenant, name] = key(&row.name);
        let values = (
            row.id.as_str(),
            tenant,
            name,
            &row.label,
            &row.placeholder_seed,
            row.created_at.as_millisecond(),
            Json(&row.status),
            row.origin.as_ref().map(SnapshotId::as_str),
            &row.made_by,
            Json(&row.spec),
            Json(&row.labels),
            Json(&row.ports),
            row.policy.as_ref().map(Name::as_str),
            Json(&row.bindings),
            Json(&row.sleep),
            Json(&row.host_labels),
            row.host.as_ref().map(Name::as_str),
        );
        self.send(sql, values)?;
        self.notes.nursery.borrow_mut().admit(row);
        self.note_event(row, EventKind::Created, Default::default())?;
        if !row.ports.is_empty() {
            self.note_preview_needs(row)?;
        }
        self.index(row)
    }

    /// Writes all that can be changed through the API.
    pub(crate) fn update_sandbox(&self, row: &SandboxRow) -> Result<()> {
        self.require_policy_of(row)?;
        self.note_preview_needs(row)?;
        self.write("DELETE FROM labels WHERE tenant = ? AND name = ?", key(&row.name))?;
        self.write("DELETE FROM domains WHERE sandbox = ?", [row.id.as_str()])?;
        self.index(row)?;
        let sql = "UPDATE sandboxes SET policy = ?, spec = ?, labels = ?, ports = ?, token_generation = ?, revoked_at = ?,
                   quarantined = ?, bindings = ?, sleep = ? WHERE id = ?";
        let policy = row.policy.as_ref().map(Name::as_str);
        self.write(
            sql,
            (
                policy,
                Json(&row.spec),
                Json(&row.labels),
                Json(&row.ports),
                row.token_generation,
                row.revoked_at,
                row.is_quarantined,
                Json(&row.bindings),
                Json(&row.sleep),
                row.id.as_str(),
            ),
        )
        .map(drop)
    }

    fn require_policy_of(&self, row: &SandboxRow) -> Result<()> {
        row.policy_name().map_or(Ok(()), |policy| self.require_policy(&policy))
    }

    /// Adds the rows by which it is found.
    fn index(&self, row: &SandboxRow) -> Result<()> {
        let [tenant, name] = key(&row.name);
        for (key, value) in &row.labels {
            self.send(
                "INSERT INTO labels (tenant, name, key, value) VALUES (?, ?, ?, ?)",
                [tenant, name, key, value],
            )?;
        }
        for domain in row.ports.values().flat_map(|settings| &settings.domains) {
            let sql = "INSERT INTO domains (name, sandbox) VALUES (?, ?) ON CONFLICT DO NOTHING";
            if !self.write(sql, [domain.as_str(), row.id.as_str()])? {
                return Err(Error::Conflict(format!("{domain} already leads to another port or sandbox")));
            }
        }
        Ok(())
    }

    pub(crate) fn set_status(&self, row: &mut SandboxRow, status: Status, at: Timestamp) -> Result<()> {
        if std::mem::replace(&mut row.status, status) == row.status {
            return Ok(());
        }
        let (state, cause) = (row.status.state, row.status.cause);
        if let Some(kind) = EventKind::of_entering(state).filter(|_| row.settled_state != state.to_string()) {
            row.settled_state = state.to_string();
            self.note_event_at(row, kind, cause, at)?;
        }
        // Its files have left the archive.
        row.archive_record.take_if(|_| matches!(state, State::Running | State::Stopped));
        self.notes.nursery.borrow_mut().copy_status(row);
        let sql = "UPDATE sandboxes SET status = ?, state = ?, settled_state = ?, stowage = ? WHERE id = ?";
        let archive_record = row.archive_record.as_ref().map(Json);
        self.send(
            sql,
            (Json(&row.status), state.to_string(), &row.settled_state, archive_record, row.id.as_str()),
        )
    }

    pub(crate) fn sandbox(&self, name: &ScopedName) -> Result<SandboxRow> {
        self.find_sandbox(name)?.ok_or_else(|| Error::missing("sandbox", &name.name))
    }

    pub(crate) fn find_sandbox(&self, name: &ScopedName) -> Result<Option<SandboxRow>> {
        self.row("SELECT * FROM sandboxes WHERE tenant = ? AND name = ?", key(name), read)
    }

    pub(crate) fn sandbox_with_id(&self, id: &SandboxId) -> Result<Option<SandboxRow>> {
        if let Some(row) = self.notes.nursery.borrow().sandbox(id) {
            return Ok(Some(row));
        }
        self.row("SELECT * FROM sandboxes WHERE id = ?", [id.as_str()], read)
    }

    /// In the order of their names.
    pub(crate) fn sandboxes(&self, tenant: &Name, search: &Search) -> Result<Vec<SandboxRow>> {
        let Search { labels, state, part, after, limit } = search;
        if labels.len() > MAX_LABELS {
            return Err(Error::Invalid(format!("a search can name {MAX_LABELS} labels")));
        }
        let after = after.as_ref().map(Name::to_string).unwrap_or_default();
        let mut labels = Vec::from_iter(labels.iter().map(|label| (None::<String>, label)));
        if labels.iter().any(|(_, one)| labels.iter().any(|(_, other)| one.0 == other.0 && one.1 != other.1))
        {
            return Ok(Vec::new());
        }
        // The rarest label leads, which a planner cannot tell: its next few hundred names run out, or reach furthest.
        if labels.len() > 1 {
            let sql = "SELECT name FROM labels WHERE tenant = ? AND key = ? AND value = ? AND name > ?
                       ORDER BY name LIMIT 1 OFFSET 300";
            for (reach, (key, value)) in &mut labels {
                *reach = self.row(sql, [tenant.as_str(), key, value, &after], |row| Ok(row.get("name")?))?;
            }
            labels.sort_by_key(|(reach, _)| reach.clone().map(std::cmp::Reverse));
        }

        let (mut conditions, mut texts) =
            ("tenant = ?1 AND name > ?2".to_owned(), vec![tenant.to_string(), after]);
        let mut place = |text: String| {
            texts.push(text);
            texts.len()
        };
        conditions.extend(
            (!part.is_empty()).then(|| format!(" AND replace(name, ?{}, '') != name", place(part.clone()))),
        );
        // A subquery for one value is never made into a join, so each is a look-up whatever the statistics say.
        let its = |column, table, condition: &str| {
            format!("(SELECT {column} FROM {table} WHERE tenant = ?1 AND name = found.name{condition})")
        };
        for (index, (_, (key, value))) in labels.iter().enumerate() {
            let has = format!(" AND key = ?{} AND value = ?{}", place(key.clone()), place(value.clone()));
            conditions +=
                &if index == 0 { has } else { format!(" AND {} IS NOT NULL", its("1", "labels", &has)) };
        }
        let its_state = if labels.is_empty() { "state".into() } else { its("state", "sandboxes", "") };
        conditions.extend(state.map(|state| format!(" AND {its_state} = ?{}", place(state.to_string()))));
        // The shelf may be large, and has no index by state.
        let may_be_shelved = matches!(state, None | Some(State::Stopped | State::Failed | State::Archived));
        conditions.extend((labels.is_empty() && !may_be_shelved).then_some(" AND is_shelved = 0"));
        let page = format!("WHERE {conditions} ORDER BY name LIMIT ?{}", texts.len() + 1);
        let sql = match labels.is_empty() {
            true => format!("SELECT * FROM sandboxes {page}"),
            false => {
                let ids = format!("SELECT {} FROM labels AS found {page}", its("id", "sandboxes", ""));
                format!("SELECT * FROM sandboxes WHERE id IN ({ids}) ORDER BY name")
            }
        };
        let values = texts.into_iter().map(Value::from).chain([limit.map_or(i64::MAX, i64::from).into()]);
        self.rows(&sql, Vec::from_iter(values), read)
    }

    /// How many are in each state. Of every tenant, unless one is named.
    pub(crate) fn census(&self, tenant: Option<&Name>) -> Result<BTreeMap<String, u32>> {
        let sql = "SELECT settled_state, count(*) AS count FROM sandboxes WHERE tenant BETWEEN ? AND ? GROUP BY tenant, settled_state";
        let tenants = tenant.map_or(["", "~"], |tenant| [tenant.as_str(); 2]);
        let mut census = BTreeMap::new();
        for (state, count) in
            self.rows(sql, tenants, |row| Ok((row.get("settled_state")?, row.get::<u32>("count")?)))?
        {
            *census.entry(state).or_default() += count;
        }
        Ok(census)
    }

    pub(crate) fn any_sandbox_under(&self, policy: &ScopedName) -> Result<Option<SandboxRow>> {
        self.row("SELECT * FROM sandboxes WHERE tenant = ? AND policy = ? LIMIT 1", key(policy), read)
    }

    /// Frees the name at once. Its hosts must be told to clear it away.
    pub(crate) fn delete_sandbox(&self, row: &SandboxRow, cause: Cause) -> Result<()> {
        self.write("DELETE FROM sandboxes WHERE id = ?", [row.id.as_str()])?;
        self.note_event(row, EventKind::Deleted, cause)
    }

    /// Returns it as it now is.
    pub(crate) fn mark_made(&self, SandboxRow { id, name, .. }: &SandboxRow) -> Result<SandboxRow> {
        let row = self.sandbox_with_id(id)?.ok_or_else(|| Error::missing("sandbox", &name.name))?;
        self.notes.nursery.borrow_mut().discharge(id);
        self.send("UPDATE sandboxes SET is_made = 1 WHERE id = ?", [id.as_str()]).map(|()| row)
    }

    pub(crate) fn half_made_sandboxes(&self) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE is_made = 0", (), read)
    }
}

pub(super) fn read(row: &Row<'_>) -> Result<SandboxRow> {
    let name_in = |column| row.get::<Option<_>>(column).map(|name| name.map(|Checked(name)| name));
    let destination = name_in("destination")?;
    Ok(SandboxRow {
        id: checked(row, "id")?,
        name: scoped_name(row)?,
        label: row.get("label")?,
        policy: name_in("policy")?,
        placeholder_seed: row.get("placeholder_seed")?,
        token_generation: row.get("token_generation")?,
        revoked_at: row.get("revoked_at")?,
        is_quarantined: row.get("quarantined")?,
        is_shelved: row.get("is_shelved")?,
        created_at: Timestamp::from_millisecond(row.get("created_at")?).map_err(anyhow::Error::new)?,
        origin: row.get::<Option<_>>("origin")?.map(|Checked(id)| id),
        made_by: row.get("made_by")?,
        sleep: json(row, "sleep")?,
        spec: json(row, "spec")?,
        labels: json(row, "labels")?,
        ports: json(row, "ports")?,
        bindings: json(row, "bindings")?,
        status: json(row, "status")?,
        settled_state: row.get("settled_state")?,
        host: name_in("host")?,
        host_labels: json(row, "host_labels")?,
        journey: row
            .get::<Option<_>>("ticket")?
            .map(|Checked(migration_id)| Journey { migration_id, destination }),
        archive_record: row.get::<Option<_>>("stowage")?.map(|Json(archive_record)| archive_record),
        gateway_state: row.get::<Option<_>>("belongings")?.map(|Json(gateway_state)| gateway_state),
    })
}
