//! Runs a request through the plugins that its policy names.

use std::sync::Arc;

use http::Method;
use http::request::Parts;
use porthole_config::log::Protocol;
use porthole_config::policy::Cause;
use porthole_plugin_host::Grant;

use super::Shared;
use super::trip::Trip;
use crate::failure::{Code, Failure};

pub(super) async fn run(
    Shared { directory, plugins, .. }: &Shared,
    trip: &mut Trip,
    mut head: Parts,
) -> Result<Parts, Failure> {
    let (rules, has_tls) = (Arc::clone(&trip.rules), trip.event.protocol == Protocol::Https);
    let egress = &rules.egress;
    for injection in rules
        .evaluator
        .injections(&trip.attempt)
        .into_iter()
        .filter(|injection| has_tls || injection.plaintext)
    {
        let plugin = &injection.plugin;
        if head.method == Method::TRACE {
            return Err(trip.refuse(Cause::Unsupported, "TRACE would echo the injected key".into()));
        }
        let secrets = injection.secrets.iter().map(|(alias, stored)| {
            match directory.secret(&egress.name.sibling(stored)) {
                Some(secret) => Ok((alias.clone(), secret)),
                None => Err(trip.fail(
                    Code::PluginFailed,
                    format!("the plugin `{plugin}` needs the secret `{stored}`, which is not set"),
                )),
            }
        });
        let placeholder = injection.env.as_ref().and_then(|variable| egress.placeholders.get(variable));
        let grant = Grant {
            injection,
            secrets: secrets.collect::<Result<_, _>>()?,
            placeholder: placeholder.map(String::as_str),
        };
        trip.event.secrets.extend(injection.secrets.values().cloned());
        head = plugins.on_request(grant, head).await.map_err(|error| {
            tracing::warn!(sandbox = %egress.name.name, %plugin, host = %trip.attempt.host, %error, "a plugin failed");
            trip.fail(Code::PluginFailed, format!("the plugin `{plugin}` failed, and the gateway's output says why"))
        })?;
    }
    Ok(head)
}
