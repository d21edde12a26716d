//! Decides whether a policy's text is fit to be applied.

use porthole_config::document::{Document, Fault, reword};
use porthole_config::policy::Policy;
use porthole_plugin_host::{Error, Plugins};

/// Reads a policy, and has each injection's plugin check its own settings.
pub async fn vet_policy(document: &Document, plugins: &Plugins) -> Result<Policy, Fault> {
    let policy = Policy::parse(document)?;
    for (line, injection) in policy.injections() {
        if let Err(error) = plugins.check(injection).await {
            let message = reword(&error.to_string());
            let culprit = match error {
                Error::Refused(_) if message.starts_with("unknown") => message.split('`').nth(1),
                Error::Refused(_) => None,
                _ => Some("plugin"),
            };
            let line = culprit.map_or(line, |word| document.line_mentioning(word, line));
            return Err(document.fault(line, &format!("plugin `{}`: {message}", injection.plugin)));
        }
    }
    Ok(policy)
}
