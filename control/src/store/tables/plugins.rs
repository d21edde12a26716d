//! Uploaded plugins, and their users. An uploaded plugin overrides a shipped plugin of the same name.

use std::borrow::Cow;
use std::sync::LazyLock;

use jiff::Timestamp;
use porthole_config::plugin::{Digest, Setup};
use porthole_config::{Name, ScopedName};
use porthole_plugin_host::{SHIPPED, digest_of};

use crate::store::error::{Error, Result};
use crate::store::rows::{PreviewDependency, SandboxRow};
use crate::store::sql::row::{name_columns, parsed, scoped_name, time};
use crate::store::transaction::Tx;

static SHIPPED_DIGESTS: LazyLock<Vec<Digest>> =
    LazyLock::new(|| SHIPPED.iter().map(|(_, wasm)| digest_of(wasm)).collect());

/// One version of a plugin.
pub(crate) struct PluginRow {
    pub(crate) name: Name,
    pub(crate) digest: Digest,
    pub(crate) size: u32,
    /// `None` for a shipped plugin.
    pub(crate) added_at: Option<Timestamp>,
    pub(crate) current: bool,
}

impl PreviewDependency {
    fn columns(&self) -> [&str; 3] {
        let (kind, name) = match self {
            Self::Plugin(name) => ("plugin", name),
            Self::Secret(name) => ("secret", name),
        };
        [name.tenant.as_str(), kind, name.name.as_str()]
    }
}

impl Tx<'_> {
    /// Makes this version the current version, and deletes the versions that no policy or preview pins.
    pub(crate) fn put_plugin(&self, name: &ScopedName, digest: &Digest, wasm: &[u8]) -> Result<()> {
        let [tenant, plugin_name] = name_columns(name);
        let sql =
            "INSERT INTO plugins (id, tenant, name, digest, added_at, wasm) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                   ON CONFLICT (tenant, name, digest) DO UPDATE SET id = ?1, added_at = ?5";
        self.write_uncached(
            sql,
            (
                self.next_id("plugins")?,
                tenant,
                plugin_name,
                digest.as_str(),
                Timestamp::now().as_second(),
                wasm,
            ),
        )?;
        let kept: Vec<_> = self
            .plugin_uses(name)?
            .into_iter()
            .filter_map(|(_, digest)| digest)
            .chain([digest.clone()])
            .collect();
        let sql = "SELECT digest FROM plugins WHERE tenant = ? AND name = ?";
        for version in self.rows(sql, name_columns(name), |row| Ok(parsed::<Digest>(row, "digest")?))? {
            if !kept.contains(&version) {
                self.write_uncached(
                    "DELETE FROM plugins WHERE tenant = ? AND name = ? AND digest = ?",
                    [tenant, plugin_name, version.as_str()],
                )?;
            }
        }
        Ok(())
    }

    pub(crate) fn delete_plugin(&self, name: &ScopedName) -> Result<()> {
        let is_shipped = porthole_plugin_host::shipped(name.name.as_str()).is_some();
        let existed =
            self.write_uncached("DELETE FROM plugins WHERE tenant = ? AND name = ?", name_columns(name))?;
        match self.plugin_uses(name)?.into_iter().find(|(_, digest)| !is_shipped || digest.is_some()) {
            _ if !existed && is_shipped => {
                Err(Error::Conflict(format!("the plugin `{}` is shipped", name.name)))
            }
            _ if !existed => Err(Error::missing("plugin", &name.name)),
            Some((user, _)) => Err(Error::Conflict(format!("{user} uses the plugin `{}`", name.name))),
            None => Ok(()),
        }
    }

    /// The tenant's plugins and the shipped plugins, sorted by name. The current version of each name comes first.
    pub(crate) fn plugins(&self, tenant: &Name) -> Result<Vec<PluginRow>> {
        let sql = "SELECT name, digest, added_at, length(wasm) AS size FROM plugins WHERE tenant = ? ORDER BY id DESC";
        let mut plugins = self.rows(sql, [tenant.as_str()], |row| {
            let (name, digest) = (parsed(row, "name")?, parsed(row, "digest")?);
            Ok(PluginRow {
                name,
                digest,
                size: row.get("size")?,
                added_at: Some(time(row, "added_at")?),
                current: false,
            })
        })?;
        for ((name, wasm), digest) in SHIPPED.iter().zip(SHIPPED_DIGESTS.iter().cloned()) {
            plugins.push(PluginRow {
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

    /// The version that `setup` selects: the pinned digest, or else the current version.
    pub(crate) fn digest_for(&self, tenant: &Name, setup: &Setup) -> Result<Digest> {
        let plugins = self.plugins(tenant)?;
        let matches = |plugin: &&PluginRow| {
            plugin.name == setup.plugin && setup.digest.as_ref().is_none_or(|digest| *digest == plugin.digest)
        };
        plugins.iter().find(matches).map(|plugin| plugin.digest.clone()).ok_or_else(|| {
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

    /// The digests of all tenants' plugins, and of the shipped plugins.
    pub(crate) fn plugin_digests(&self) -> Result<Vec<Digest>> {
        Ok([
            self.rows("SELECT digest FROM plugins", (), |row| Ok(parsed(row, "digest")?))?,
            SHIPPED_DIGESTS.clone(),
        ]
        .concat())
    }

    /// The policies and previews that use a plugin: a description of each, and the digest that it pins.
    pub(crate) fn plugin_uses(&self, plugin: &ScopedName) -> Result<Vec<(String, Option<Digest>)>> {
        let sql =
            "SELECT sandboxes.name AS name, digest FROM preview_needs AS need JOIN sandboxes ON id = sandbox
                   WHERE need.tenant = ? AND kind = 'plugin' AND need.name = ?";
        let mut uses = self.rows(sql, name_columns(plugin), |row| {
            Ok((
                format!("a preview of `{}`", row.get::<String>("name")?),
                row.get::<String>("digest")?.parse().ok(),
            ))
        })?;
        for policy in
            self.policies(Some(&plugin.tenant))?.iter().filter_map(|name| self.compiled_policy(name).ok())
        {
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

    pub(crate) fn is_preview_dependency(&self, dependency: &PreviewDependency) -> Result<bool> {
        let sql = "SELECT 1 FROM preview_needs WHERE tenant = ? AND kind = ? AND name = ? LIMIT 1";
        self.exists(sql, dependency.columns())
    }

    pub(crate) fn all_preview_dependencies(&self) -> Result<Vec<PreviewDependency>> {
        self.rows(
            "SELECT DISTINCT tenant, name, kind = 'plugin' AS is_plugin FROM preview_needs",
            (),
            |row| {
                Ok(if row.get("is_plugin")? {
                    PreviewDependency::Plugin(scoped_name(row)?)
                } else {
                    PreviewDependency::Secret(scoped_name(row)?)
                })
            },
        )
    }

    pub(super) fn index_preview_dependencies(&self, row: &SandboxRow) -> Result<()> {
        self.write_uncached("DELETE FROM preview_needs WHERE sandbox = ?", [row.id.as_str()])?;
        for (dependency, digest) in row.preview_dependencies() {
            let [tenant, kind, name] = dependency.columns();
            let sql = "INSERT INTO preview_needs (sandbox, tenant, kind, name, digest) VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
            self.write_uncached(
                sql,
                [row.id.as_str(), tenant, kind, name, digest.map_or("", Digest::as_str)],
            )?;
        }
        Ok(())
    }
}
