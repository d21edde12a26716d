//! Decides whether a policy's text is fit to be applied.

use porthole_config::document::{Document, Fault, reword};
use porthole_config::policy::Policy;
use porthole_plugin_host::Plugins;

/// Reads a policy, and has each injection's plugin check its own settings.
pub async fn vet_policy(document: &Document, plugins: &Plugins) -> Result<Policy, Fault> {
    let policy = Policy::parse(document)?;
    for (line, injection) in policy.injections() {
        if let Err(error) = plugins.check(injection).await {
            return Err(document
                .fault(line, &format!("plugin `{}`: {}", injection.plugin, reword(&error.to_string()))));
        }
    }
    Ok(policy)
}
