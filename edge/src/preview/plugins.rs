//! The plugins of a preview's port. They run after the check, and before the sandbox is woken.

use std::collections::HashMap;
use std::sync::Arc;

use http::Response;
use porthole_config::Secret;
use porthole_plugin_host::{Exchange, Grant};

use super::access;
use crate::proxy::Body;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::plugins::{Chain, PluginStore, ResolvedPlugin, Stop};

pub(super) fn chain(kit: &PluginStore, granted: &access::Grant) -> Result<Chain, Failure> {
    let (route, pass) = (granted.door().route(), granted.pass());
    let setups = route.ports.get(&pass.port).into_iter().flat_map(|port| &port.plugins);
    let exchange = |(position, setup)| {
        let owner = format!("{} {} {position} {setup:?}", route.id, pass.port);
        let ResolvedPlugin { plugin, memory, secrets } =
            kit.resolve(&route.name, &owner, setup, |name| route.name.sibling(name))?;
        if let Some((_, pinned)) = secrets.iter().find(|(_, secret)| !secret.pins.is_empty()) {
            return Err(format!("the secret `{}` is pinned to hosts", pinned.name.name));
        }
        let secrets: HashMap<String, Secret> =
            secrets.into_iter().map(|(name, secret)| (name, secret.value.clone())).collect();
        let grant = Grant {
            sandbox: route.name.name.to_string(),
            visitor: pass.claims.as_ref().and_then(|claims| claims.visitor.clone()),
            memory,
            share: granted.door().share(),
            services: Arc::new(secrets),
            ..Grant::new(setup)
        };
        Ok(Exchange::new(plugin, grant))
    };
    setups.enumerate().map(exchange).collect::<Result<_, String>>().map(Chain).map_err(|error| {
        tracing::warn!(sandbox = %route.name.name, error, "a plugin cannot run");
        failed()
    })
}

pub(super) fn settle(stop: Stop) -> Result<Response<Body>, Failure> {
    match stop {
        Stop::Responded(answer) => Ok(answer),
        Stop::Refused { reason, response } => {
            response.ok_or_else(|| Code::Forbidden.because(format!("Here {reason}.")))
        }
        Stop::Failed(_) => Err(failed()),
    }
}

fn failed() -> Failure {
    Code::PluginFailed.because("The operator's log says why.")
}
