//! Plugins that have been added, and who uses them. The shipped ones stand behind those of their names.

use std::borrow::Cow;
use std::sync::LazyLock;

use jiff::Timestamp;
use porthole_api::model::PluginInfo;
use porthole_config::plugin::{Digest, Setup};
use porthole_config::{Name, ScopedName};
use porthole_plugin_host::{SHIPPED, digest_of};

use super::columns::{checked, key, scoped_name, time};
use super::{SandboxRow, Tx};
use crate::error::{Error, Result};

static SHIPPED_DIGESTS: LazyLock<Vec<Digest>> =
    LazyLock::new(|| SHIPPED.iter().map(|(_, wasm)| digest_of(wasm)).collect());

/// Something that a preview's plugin needs.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Need {
    Plugin(ScopedName),
    Secret(ScopedName),
}

impl Need {
    fn columns(&self) -> [&str; 3] {
        let (kind, name) = match self {
            Self::Plugin(name) => ("plugin", name),
            Self::Secret(name) => ("secret", name),
        };
        [name.tenant.as_str(), kind, name.name.as_str()]
    }
}

impl SandboxRow {
    /// Each with the digest that is asked for, if any.
    pub(crate) fn preview_needs(&self) -> impl Iterator<Item = (Need, Option<&Digest>)> {
        self.ports.values().flat_map(|port| &port.plugins).flat_map(|setup| {
            let secrets =
                setup.secrets.values().map(|secret| (Need::Secret(self.name.sibling(secret)), None));
            secrets.chain([(Need::Plugin(self.name.sibling(&setup.plugin)), setup.digest.as_ref())])
        })
    }
}

impl Tx<'_> {
    /// Makes this version the current one, and drops the others that nothing asks for.
    pub(crate) fn put_plugin(&self, name: &ScopedName, digest: &Digest, wasm: &[u8]) -> Result<()> {
        let [tenant, own] = key(name);
        let sql =
            "INSERT INTO plugins (id, tenant, name, digest, added_at, wasm) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                   ON CONFLICT (tenant, name, digest) DO UPDATE SET id = ?1, added_at = ?5";
        self.write(
            sql,
            (self.next_id("plugins")?, tenant, own, digest.as_str(), Timestamp::now().as_second(), wasm),
        )?;
        let kept: Vec<_> = self
            .plugin_uses(name)?
            .into_iter()
            .filter_map(|(_, digest)| digest)
            .chain([digest.clone()])
            .collect();
        let sql = "SELECT digest FROM plugins WHERE tenant = ? AND name = ?";
        for version in self.rows(sql, key(name), |row| Ok(checked::<Digest>(row, "digest")?))? {
            if !kept.contains(&version) {
                self.write(
                    "DELETE FROM plugins WHERE tenant = ? AND name = ? AND digest = ?",
                    [tenant, own, version.as_str()],
                )?;
            }
        }
        Ok(())
    }

    pub(crate) fn delete_plugin(&self, name: &ScopedName) -> Result<()> {
        let is_shipped = porthole_plugin_host::shipped(name.name.as_str()).is_some();
        let existed = self.write("DELETE FROM plugins WHERE tenant = ? AND name = ?", key(name))?;
        match self.plugin_uses(name)?.into_iter().find(|(_, digest)| !is_shipped || digest.is_some()) {
            _ if !existed && is_shipped => {
                Err(Error::Conflict(format!("the plugin `{}` is shipped", name.name)))
            }
            _ if !existed => Err(Error::missing("plugin", &name.name)),
            Some((user, _)) => Err(Error::Conflict(format!("{user} uses the plugin `{}`", name.name))),
            None => Ok(()),
        }
    }

    /// By name, and for each name with the current version first.
    pub(crate) fn plugins(&self, tenant: &Name) -> Result<Vec<PluginInfo>> {
        let sql = "SELECT name, digest, added_at, length(wasm) AS size FROM plugins WHERE tenant = ? ORDER BY id DESC";
        let mut plugins = self.rows(sql, [tenant.as_str()], |row| {
            let (name, digest) = (checked(row, "name")?, checked(row, "digest")?);
            Ok(PluginInfo {
                name,
                digest,
                size: row.get("size")?,
                added_at: Some(time(row, "added_at")?),
                current: false,
            })
        })?;
        for ((name, wasm), digest) in SHIPPED.iter().zip(SHIPPED_DIGESTS.iter().cloned()) {
            plugins.push(PluginInfo {
                name: name.parse()?,
                digest,
                size: wasm.len() as u32,
                added_at: None,
                current: false,
            });
        }
        plugins.sort_by(|one, other| one.name.cmp(&other.name));
        plugins
            .chunk_by_mut(|one, other| one.name == other.name)
            .for_each(|versions| versions[0].current = true);
        Ok(plugins)
    }

    /// The version that a setup means.
    pub(crate) fn digest_for(&self, tenant: &Name, setup: &Setup) -> Result<Digest> {
        let plugins = self.plugins(tenant)?;
        let is_meant = |plugin: &&PluginInfo| {
            plugin.name == setup.plugin && setup.digest.as_ref().is_none_or(|digest| *digest == plugin.digest)
        };
        plugins.iter().find(is_meant).map(|plugin| plugin.digest.clone()).ok_or_else(|| {
            let known: Vec<_> =
                plugins.iter().filter(|plugin| plugin.current).map(|plugin| plugin.name.as_str()).collect();
            Error::Invalid(match known.contains(&setup.plugin.as_str()) {
                true => "it has no version with that digest".into(),
                false => format!("there is no such plugin (known: {})", known.join(", ")),
            })
        })
    }

    pub(crate) fn wasm(&self, digest: &Digest) -> Result<Cow<'static, [u8]>> {
        if let Some(position) = SHIPPED_DIGESTS.iter().position(|shipped| shipped == digest) {
            return Ok(SHIPPED[position].1.into());
        }
        let wasm =
            self.row("SELECT wasm FROM plugins WHERE digest = ? LIMIT 1", [digest.as_str()], |row| {
                Ok(row.get::<Vec<u8>>("wasm")?)
            })?;
        wasm.map(Cow::from).ok_or_else(|| Error::NotFound(format!("there is no plugin {digest}")))
    }

    /// Of every tenant.
    pub(crate) fn plugin_digests(&self) -> Result<Vec<Digest>> {
        Ok([
            self.rows("SELECT digest FROM plugins", (), |row| Ok(checked(row, "digest")?))?,
            SHIPPED_DIGESTS.clone(),
        ]
        .concat())
    }

    /// Who uses a plugin, in words, and the version that each asks for.
    pub(crate) fn plugin_uses(&self, plugin: &ScopedName) -> Result<Vec<(String, Option<Digest>)>> {
        let sql =
            "SELECT sandboxes.name AS name, digest FROM preview_needs AS need JOIN sandboxes ON id = sandbox
                   WHERE need.tenant = ? AND kind = 'plugin' AND need.name = ?";
        let mut uses = self.rows(sql, key(plugin), |row| {
            Ok((
                format!("a preview of `{}`", row.get::<String>("name")?),
                row.get::<String>("digest")?.parse().ok(),
            ))
        })?;
        for policy in self.policies(Some(&plugin.tenant))?.iter().filter_map(|name| self.linked(name).ok()) {
            let setups = policy
                .injections()
                .map(|injection| &injection.setup)
                .filter(|setup| setup.plugin == plugin.name);
            uses.extend(
                setups.map(|setup| (format!("the policy `{}`", policy.name()), setup.digest.clone())),
            );
        }
        Ok(uses)
    }

    pub(crate) fn previews_need(&self, need: &Need) -> Result<bool> {
        let sql = "SELECT 1 FROM preview_needs WHERE tenant = ? AND kind = ? AND name = ? LIMIT 1";
        Ok(self.row(sql, need.columns(), |_| Ok(()))?.is_some())
    }

    pub(crate) fn all_preview_needs(&self) -> Result<Vec<Need>> {
        self.rows(
            "SELECT DISTINCT tenant, name, kind = 'plugin' AS is_plugin FROM preview_needs",
            (),
            |row| {
                Ok(if row.get("is_plugin")? {
                    Need::Plugin(scoped_name(row)?)
                } else {
                    Need::Secret(scoped_name(row)?)
                })
            },
        )
    }

    pub(super) fn note_preview_needs(&self, row: &SandboxRow) -> Result<()> {
        self.write("DELETE FROM preview_needs WHERE sandbox = ?", [row.id.as_str()])?;
        for (need, digest) in row.preview_needs() {
            let [tenant, kind, name] = need.columns();
            let sql = "INSERT INTO preview_needs (sandbox, tenant, kind, name, digest) VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
            self.write(sql, [row.id.as_str(), tenant, kind, name, digest.map_or("", Digest::as_str)])?;
        }
        Ok(())
    }
}
