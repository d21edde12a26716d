//! Has a plugin validate the settings of an injection, so that a mistake is refused when the policy is applied and
//! not at the first request.

use porthole_config::document::{Diagnostic, reword};
use porthole_config::policy::{Injection, Policy};

use crate::{Error, Grant, Invocation, Plugin};

/// `plugin` is the injection's plugin, or the reason why it could not be loaded. The diagnostic names the faulty line.
pub async fn validate_injection(
    policy: &Policy,
    injection: &Injection,
    plugin: Result<Plugin, String>,
) -> Result<(), Diagnostic> {
    let Some(setup) = &injection.setup else { return Ok(()) };
    let (message, key) = match plugin {
        Err(message) => (message, Some("plugin".into())),
        Ok(plugin) => match Invocation::new(plugin, Grant::of(injection, setup)).check().await {
            Ok(()) => return Ok(()),
            Err(Error::Failed(reason)) => (
                reword(&reason),
                reason.split('`').nth(1).filter(|_| reason.starts_with("unknown")).map(String::from),
            ),
            Err(error) => (error.to_string(), Some("plugin".into())),
        },
    };
    let (document, location) = (&policy.sources().document, &injection.location);
    let key = key.filter(|_| *location.file == document.file);
    let line = key.map_or(location.line, |word| document.line_mentioning(&word, location.line));
    Err(Diagnostic { line, ..location.diagnostic(format!("plugin `{}`: {message}", setup.plugin)) })
}
