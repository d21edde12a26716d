//! The row types that the caches and several tables share.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use jiff::{Timestamp, Unit};
use porthole_config::approval::Grant;
use porthole_config::key_role::KeyRole;
use porthole_config::lifecycle::{Sleep, State, Status};
use porthole_config::policy::Restriction;
use porthole_config::preview::PortSettings;
use porthole_config::sandbox::Spec;
use porthole_config::{Digest, Name, Port, SandboxId, ScopedName, Secret, SnapshotId};
use porthole_wire::migration::{ArchiveRecord, GatewayState, MigrationId};
use serde::{Deserialize, Serialize};

use super::sql::row::Row;
use crate::error::Result;
use crate::random;

pub(crate) type Labels = BTreeMap<String, String>;

#[derive(Debug, Clone)]
pub(crate) struct SandboxRow {
    pub(crate) id: SandboxId,
    pub(crate) name: ScopedName,
    /// The sandbox's part of a preview's host name. The random suffix is never reused, because a browser keeps an
    /// origin's storage and service workers.
    pub(crate) label: String,
    pub(crate) token_generation: u32,
    pub(crate) revoked_at: Option<i64>,
    pub(crate) is_quarantined: bool,
    /// Whether every web port is public, whatever its settings.
    pub(crate) is_public: bool,
    pub(crate) is_cold: bool,
    pub(crate) created_at: Timestamp,
    /// The snapshot that the sandbox was created from.
    pub(crate) origin: Option<SnapshotId>,
    /// The digest of the request that created the sandbox, by which a repeated request is recognised.
    pub(crate) request_digest: String,
    pub(crate) settings: SandboxSettings,
    pub(crate) status: Status,
    /// The last state that was not transitional, as `starting` is.
    pub(crate) settled_state: String,
    pub(crate) host: Option<Name>,
    pub(crate) migration: Option<ActiveMigration>,
    pub(crate) archive_record: Option<ArchiveRecord>,
    pub(crate) gateway_state: Option<GatewayState>,
    /// For a fork: its first ancestor that is not a fork.
    pub(crate) shares_budgets_of: Option<SandboxId>,
    pub(crate) grants: Vec<Grant>,
}

/// The part of a sandbox that a snapshot stores, and that its children inherit. It must hold no token or key.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct SandboxSettings {
    pub(crate) spec: Spec,
    pub(crate) sleep: Sleep,
    pub(crate) policy: Option<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) restriction: Option<Arc<Restriction>>,
    /// Maps a secret that the policy names to the stored secret to use instead.
    pub(crate) bindings: BTreeMap<Name, Name>,
    pub(crate) labels: Labels,
    pub(crate) ports: BTreeMap<Port, PortSettings>,
    pub(crate) placeholder_seed: String,
    /// The labels that a host must have to be chosen for the sandbox.
    #[serde(default)]
    pub(crate) host_labels: Labels,
}

/// A migration that has begun, and is neither committed nor aborted.
#[derive(Debug, Clone)]
pub(crate) struct ActiveMigration {
    pub(crate) migration_id: MigrationId,
    /// The destination host, or `None` if the sandbox goes to the archive.
    pub(crate) destination: Option<Name>,
}

/// A plugin or secret that the edge needs in order to serve a preview.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum PreviewDependency {
    Plugin(ScopedName),
    Secret(ScopedName),
}

#[derive(Debug, Clone)]
pub(crate) struct ApiKeyRow {
    pub(crate) id: String,
    pub(crate) name: Name,
    pub(crate) role: KeyRole,
    /// The tenant that the key is confined to.
    pub(crate) tenant: Option<Name>,
    pub(crate) created_at: Timestamp,
    pub(crate) expires_at: Option<Timestamp>,
}

/// Identifies a key by its value. The first API key keeps its id when its value is replaced.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct KeyDigest(pub(super) Vec<u8>);

/// All that is needed to authorise a call without the store.
#[derive(Clone)]
pub(crate) struct KnownKey {
    pub(crate) row: ApiKeyRow,
    pub(crate) calls_per_second: Option<NonZeroU32>,
}

impl KeyDigest {
    pub(crate) fn of(secret: &Secret) -> Self {
        Self(digest(&SHA256, secret.expose().as_bytes()).as_ref().into())
    }

    pub(crate) fn fingerprint(&self) -> String {
        random::base32(&self.0)
    }
}

impl ApiKeyRow {
    pub(crate) fn new(name: Name, role: KeyRole, tenant: Option<Name>) -> Self {
        let created_at = Timestamp::now().round(Unit::Second).expect("the present can be rounded");
        Self { id: random::text::<12>(), name, role, tenant, created_at, expires_at: None }
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|time| time <= Timestamp::now())
    }
}

impl SandboxRow {
    pub(crate) fn new(name: ScopedName, request_digest: String) -> Self {
        Self {
            id: random::id(),
            label: format!("{}-{}", name.name, random::text::<10>()),
            settings: SandboxSettings { placeholder_seed: random::text::<26>(), ..Default::default() },
            token_generation: 0,
            revoked_at: None,
            is_quarantined: false,
            is_public: false,
            is_cold: false,
            // Rounded as it is stored: the host would take any difference for a change of the sandbox's timers.
            created_at: Timestamp::now().round(Unit::Millisecond).expect("the present can be rounded"),
            status: Status::default(),
            settled_state: State::Stopped.to_string(),
            host: None,
            migration: None,
            archive_record: None,
            gateway_state: None,
            shares_budgets_of: None,
            grants: Vec::new(),
            origin: None,
            name,
            request_digest,
        }
    }

    pub(crate) fn policy_name(&self) -> Option<ScopedName> {
        self.settings.policy.as_ref().map(|policy| self.name.sibling(policy))
    }

    /// The stored secret that the sandbox uses where its policy names `secret`.
    pub(crate) fn bound_secret(&self, secret: &Name) -> ScopedName {
        self.name.sibling(self.settings.bindings.get(secret).unwrap_or(secret))
    }

    /// The plugins and secrets that the sandbox's previews use. A plugin comes with its pinned digest, if any.
    pub(crate) fn preview_dependencies(&self) -> impl Iterator<Item = (PreviewDependency, Option<&Digest>)> {
        self.settings.ports.values().flat_map(|port| &port.plugins).flat_map(|setup| {
            let secrets = setup.secrets.values().map(|secret| self.name.sibling(secret));
            let plugin = (PreviewDependency::Plugin(self.name.sibling(&setup.plugin)), setup.digest.as_ref());
            secrets.map(|secret| (PreviewDependency::Secret(secret), None)).chain([plugin])
        })
    }

    /// A sandbox and all its forks share their token budgets.
    pub(crate) fn budget_owner(&self) -> &SandboxId {
        self.shares_budgets_of.as_ref().unwrap_or(&self.id)
    }

    pub(crate) fn destination(&self) -> Option<&Name> {
        self.migration.as_ref()?.destination.as_ref()
    }

    /// When the earliest timer expires. A sandbox with no host then needs a host to act on the timer.
    pub(super) fn next_timer(&self) -> Option<Timestamp> {
        let last_use = self.archive_record.as_ref().map(|archive_record| archive_record.last_use);
        let timers = [
            (last_use, self.settings.sleep.stop_after),
            (last_use.or(Some(Timestamp::now())), self.settings.sleep.delete_after),
            (Some(self.created_at), self.settings.sleep.lifetime),
        ];
        timers.into_iter().filter_map(|(since, period)| Some(since? + period.duration()?)).min()
    }
}

pub(super) fn read_sandbox(row: &Row<'_>) -> Result<SandboxRow> {
    let destination = row.optional("destination")?;
    Ok(SandboxRow {
        id: row.parsed("id")?,
        name: row.scoped_name()?,
        label: row.get("label")?,
        token_generation: row.get("token_generation")?,
        revoked_at: row.get("revoked_at")?,
        is_quarantined: row.get("quarantined")?,
        is_public: row.get("is_public")?,
        is_cold: row.get("is_shelved")?,
        created_at: Timestamp::from_millisecond(row.get("created_at")?).map_err(anyhow::Error::new)?,
        origin: row.optional("origin")?,
        request_digest: row.get("made_by")?,
        settings: SandboxSettings {
            spec: row.json("spec")?,
            sleep: row.json("sleep")?,
            policy: row.optional("policy")?,
            restriction: row.optional_json("restriction")?,
            bindings: row.json("bindings")?,
            labels: row.json("labels")?,
            ports: row.json("ports")?,
            placeholder_seed: row.get("placeholder_seed")?,
            host_labels: row.json("host_labels")?,
        },
        status: row.json("status")?,
        settled_state: read_settled_state(row)?,
        host: row.optional("host")?,
        migration: row.optional("ticket")?.map(|migration_id| ActiveMigration { migration_id, destination }),
        archive_record: row.optional_json("stowage")?,
        gateway_state: row.optional_json("belongings")?,
        shares_budgets_of: row.optional("budget_owner")?,
        grants: row.json("grants")?,
    })
}

pub(super) fn read_settled_state(row: &Row<'_>) -> Result<String> {
    row.get::<Option<String>>("unindexed_state")?.map_or_else(|| row.get("settled_state"), Ok)
}
