//! Lists, adds and deletes plugins.

use std::sync::Arc;

use bytes::Bytes;
use porthole_api::model::{Applied, Named, PluginInfo};
use porthole_config::{Name, ScopedName};
use porthole_plugin_host::{Plugin, digest_of};

use crate::auth::rights::Right;
use crate::error::{Error, Result};
use crate::plugin_loader::PluginLoader;
use crate::store::{ApiKeyRow, PluginRow};
use crate::write_queue::WriteQueue;

pub(crate) async fn list(queue: &Arc<WriteQueue>, tenant: Name) -> Result<Vec<PluginInfo>> {
    Ok(queue.read(move |tx| tx.plugins(&tenant)).await?.into_iter().map(to_api).collect())
}

pub(crate) async fn add(
    plugins: &PluginLoader,
    key: &ApiKeyRow,
    name: ScopedName,
    wasm: Bytes,
) -> Result<Applied<PluginInfo>> {
    let (queue, digest) = (&plugins.queue, digest_of(&wasm));
    let added = async {
        let plugin = plugins.load(digest.clone(), wasm.to_vec().into()).await?;
        validate_injections(queue, key, name.clone(), plugin).await?;
        let added = queue.apply(move |tx, changes| {
            tx.put_plugin(&name, &digest, &wasm)?;
            changes.update_plugin(tx, &name)?;
            let current = tx.plugins(&name.tenant)?.into_iter().find(|plugin| plugin.name == name.name);
            Ok(to_api(current.ok_or(Error::missing("plugin", &name.name))?))
        });
        added.await
    };
    let added = added.await;
    prune_compiled(queue).await.and(added)
}

pub(crate) async fn delete(queue: &Arc<WriteQueue>, name: ScopedName) -> Result<Applied<Named>> {
    let deleted = queue.apply(move |tx, changes| {
        tx.delete_plugin(&name)?;
        changes.update_plugin(tx, &name)?;
        Ok(Named { name: name.name })
    });
    let deleted = deleted.await;
    prune_compiled(queue).await.and(deleted)
}

/// Checks that a new version of a plugin accepts the settings of every injection that would use it.
async fn validate_injections(
    queue: &Arc<WriteQueue>,
    key: &ApiKeyRow,
    name: ScopedName,
    plugin: Plugin,
) -> Result<()> {
    let tenant = name.tenant;
    let policies = queue.read(move |tx| Ok(tx.valid_policies(&tx.policies(Some(&tenant))?)));
    for policy in policies.await? {
        for injection in policy.injections() {
            if injection
                .setup
                .as_ref()
                .is_some_and(|setup| setup.plugin == name.name && setup.digest.is_none())
            {
                if injection.fetch_policy.as_ref().is_some_and(|fetch| !fetch.private_rules(&[]).is_empty()) {
                    let action =
                        format!("{}: replacing a plugin that has `fetch_private`", injection.location);
                    Right::Operate.require(key, &action)?;
                }
                porthole_plugin_host::validate_injection(&policy, injection, Ok(plugin.clone())).await?;
            }
        }
    }
    Ok(())
}

async fn prune_compiled(queue: &Arc<WriteQueue>) -> Result<()> {
    queue.transact(|tx| tx.compiler.keep_only(&tx.plugin_digests()?)).await
}

fn to_api(PluginRow { name, digest, size, added_at, current }: PluginRow) -> PluginInfo {
    PluginInfo { name, digest, size, added_at, current }
}
