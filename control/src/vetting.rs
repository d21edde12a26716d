//! Has each injection's plugin check its own settings.

use porthole_config::document::{Fault, reword};
use porthole_config::policy::Policy;
use porthole_plugin_host::{Error, Plugins};

pub async fn vet_injections(policy: &Policy, plugins: &Plugins) -> Result<(), Fault> {
    let document = &policy.sources().document;
    for (place, injection) in policy.injections() {
        if let Err(error) = plugins.check(injection).await {
            let message = reword(&error.to_string());
            let culprit = match error {
                Error::Refused(_) if message.starts_with("unknown") => message.split('`').nth(1),
                Error::Refused(_) => None,
                _ => Some("plugin"),
            };
            let culprit = culprit.filter(|_| *place.file == document.file);
            let line = culprit.map_or(place.line, |word| document.line_mentioning(word, place.line));
            return Err(Fault { line, ..place.fault(format!("plugin `{}`: {message}", injection.plugin)) });
        }
    }
    Ok(())
}
