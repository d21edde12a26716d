//! Uploaded plugins, and their users. An uploaded plugin overrides a shipped plugin of the same name.

use std::borrow::Cow;
use std::sync::LazyLock;

use jiff::Timestamp;
use porthole_config::plugin::Setup;
use porthole_config::{Digest, Name, ScopedName};
use porthole_plugin_host::{SHIPPED, digest_of};

use crate::error::{Error, Result};
use crate::store::cache::PluginVersions;
use crate::store::rows::{PreviewDependency, SandboxRow};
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
    fn columns(&self) -> (&Name, &str, &Name) {
        match self {
            Self::Plugin(name) => (&name.tenant, "plugin", &name.name),
            Self::Secret(name) => (&name.tenant, "secret", &name.name),
        }
    }
}

impl Tx<'_> {
    /// Makes this version the current version, and deletes the versions that no policy or preview pins.
    pub(crate) fn put_plugin(&self, name: &ScopedName, digest: &Digest, wasm: &[u8]) -> Result<()> {
        self.invalidate_plugin(name);
        let sql =
            "INSERT INTO plugins (id, tenant, name, digest, added_at, wasm) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                   ON CONFLICT (tenant, name, digest) DO UPDATE SET id = ?1, added_at = ?5";
        self.write(sql, (self.next_id("plugins")?, name, digest, Timestamp::now().as_second(), wasm))?;
        let pinned = Vec::from_iter(self.plugin_uses(name)?.into_iter().filter_map(|(_, digest)| digest));
        let sql = "SELECT digest FROM plugins WHERE tenant = ? AND name = ?";
        for version in self.rows(sql, name, |row| row.parsed::<Digest>("digest"))? {
            if version != *digest && !pinned.contains(&version) {
                let sql = "DELETE FROM plugins WHERE tenant = ? AND name = ? AND digest = ?";
                self.write(sql, (name, &version))?;
            }
        }
        Ok(())
    }

    pub(crate) fn delete_plugin(&self, name: &ScopedName) -> Result<()> {
        self.invalidate_plugin(name);
        let is_shipped = porthole_plugin_host::shipped(name.name.as_str()).is_some();
        let existed = self.write_changed("DELETE FROM plugins WHERE tenant = ? AND name = ?", name)?;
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
        let mut plugins = self.rows(sql, [tenant], |row| {
            let (name, digest) = (row.parsed("name")?, row.parsed("digest")?);
            let (size, added_at) = (row.get("size")?, Some(row.time("added_at")?));
            Ok(PluginRow { name, digest, size, added_at, current: false })
        })?;
        for ((name, wasm), digest) in SHIPPED.iter().zip(SHIPPED_DIGESTS.iter().cloned()) {
            let (name, size) = (name.parse()?, wasm.len() as u32);
            plugins.push(PluginRow { name, digest, size, added_at: None, current: false });
        }
        plugins.sort_by(|one, other| one.name.cmp(&other.name));
        plugins
            .chunk_by_mut(|one, other| one.name == other.name)
            .for_each(|versions| versions[0].current = true);
        Ok(plugins)
    }

    /// Empty if there is no such plugin.
    pub(crate) fn compiled_plugin(&self, name: &ScopedName) -> Result<PluginVersions> {
        if let Some(versions) = self.cache.borrow().plugins.get(name) {
            return Ok(versions.clone());
        }
        let versions = self.plugins(&name.tenant)?.into_iter().filter(|plugin| plugin.name == name.name);
        let compile = |PluginRow { digest, .. }| {
            Ok((digest.clone(), self.compiler.code(&digest, || self.wasm(&digest))?))
        };
        let versions = versions.map(compile).collect::<Result<PluginVersions>>()?;
        self.cache.borrow_mut().plugins.insert(name.clone(), versions.clone());
        Ok(versions)
    }

    fn invalidate_plugin(&self, name: &ScopedName) {
        let mut cache = self.cache.borrow_mut();
        cache.plugins.remove(name);
        cache.has_uncommitted_changes = true;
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
        let sql = "SELECT wasm FROM plugins WHERE digest = ? LIMIT 1";
        let wasm = self.row(sql, [digest], |row| row.get::<Vec<u8>>("wasm"))?;
        wasm.map(Cow::from).ok_or_else(|| Error::NotFound(format!("there is no plugin {digest}")))
    }

    /// The digests of all tenants' plugins, and of the shipped plugins.
    pub(crate) fn plugin_digests(&self) -> Result<Vec<Digest>> {
        let uploaded = self.rows("SELECT digest FROM plugins", (), |row| row.parsed("digest"))?;
        Ok([uploaded, SHIPPED_DIGESTS.clone()].concat())
    }

    /// The policies and previews that use a plugin: a description of each, and the digest that it pins.
    pub(crate) fn plugin_uses(&self, plugin: &ScopedName) -> Result<Vec<(String, Option<Digest>)>> {
        let sql =
            "SELECT sandboxes.name AS name, digest FROM preview_needs AS need JOIN sandboxes ON id = sandbox
                   WHERE need.tenant = ? AND kind = 'plugin' AND need.name = ?";
        let mut uses = self.rows(sql, plugin, |row| {
            let (sandbox, digest): (String, String) = (row.get("name")?, row.get("digest")?);
            Ok((format!("a preview of `{sandbox}`"), digest.parse().ok()))
        })?;
        for policy in self.valid_policies(&self.policies(Some(&plugin.tenant))?) {
            let setups = policy.injections().filter_map(|injection| injection.setup.as_ref());
            for setup in setups.filter(|setup| setup.plugin == plugin.name) {
                uses.push((format!("the policy `{}`", policy.name()), setup.digest.clone()));
            }
        }
        Ok(uses)
    }

    pub(crate) fn is_preview_dependency(&self, dependency: &PreviewDependency) -> Result<bool> {
        let sql = "SELECT 1 FROM preview_needs WHERE tenant = ? AND kind = ? AND name = ? LIMIT 1";
        self.exists(sql, dependency.columns())
    }

    pub(crate) fn all_preview_dependencies(&self) -> Result<Vec<PreviewDependency>> {
        let sql = "SELECT DISTINCT tenant, name, kind = 'plugin' AS is_plugin FROM preview_needs";
        self.rows(sql, (), |row| match row.get("is_plugin")? {
            true => row.scoped_name().map(PreviewDependency::Plugin),
            false => row.scoped_name().map(PreviewDependency::Secret),
        })
    }

    pub(super) fn index_preview_dependencies(&self, row: &SandboxRow) -> Result<()> {
        self.write("DELETE FROM preview_needs WHERE sandbox = ?", [&row.id])?;
        for (dependency, digest) in row.preview_dependencies() {
            let sql = "INSERT INTO preview_needs (sandbox, tenant, kind, name, digest) VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
            self.write(sql, (&row.id, dependency.columns(), digest.map_or("", Digest::as_str)))?;
        }
        Ok(())
    }
}
