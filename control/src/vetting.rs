//! Has a plugin check its own settings, so that a slip is refused at once and not at the first request.

use porthole_config::document::{Diagnostic, reword};
use porthole_config::policy::{Injection, Policy};
use porthole_plugin_host::{Error, Exchange, Grant, Plugin};

pub async fn vet_injection(
    policy: &Policy,
    injection: &Injection,
    plugin: Result<Plugin, String>,
) -> Result<(), Diagnostic> {
    let (message, culprit) = match plugin {
        Err(message) => (message, Some("plugin".into())),
        Ok(plugin) => match Exchange::new(plugin, Grant::of(injection)).check().await {
            Ok(()) => return Ok(()),
            Err(Error::Failed(words)) => (
                reword(&words),
                words.split('`').nth(1).filter(|_| words.starts_with("unknown")).map(String::from),
            ),
            Err(error) => (error.to_string(), Some("plugin".into())),
        },
    };
    let (document, place) = (&policy.sources().document, &injection.location);
    let culprit = culprit.filter(|_| *place.file == document.file);
    let line = culprit.map_or(place.line, |word| document.line_mentioning(&word, place.line));
    Err(Diagnostic { line, ..place.diagnostic(format!("plugin `{}`: {message}", injection.setup.plugin)) })
}
