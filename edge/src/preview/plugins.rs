//! Builds the plugin chain of a preview's port. The plugins run after the access check, and before the sandbox is
//! woken.

use std::collections::HashMap;
use std::sync::Arc;

use http::Response;
use porthole_config::Secret;
use porthole_plugin_host::{Grant as PluginGrant, Invocation};

use super::access::Grant;
use crate::proxy::Body;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::plugins::{Chain, PluginRegistry, ResolvedPlugin, Stop};

pub(super) fn chain(registry: &PluginRegistry, grant: &Grant) -> Result<Chain, Failure> {
    let (route, authorization) = (grant.backend().route(), grant.authorization());
    let setups = route.ports.get(&authorization.port).into_iter().flat_map(|port| &port.plugins);
    let append = |mut chain: Vec<_>, (position, setup)| {
        let owner = format!("{} {} {position} {setup:?}", route.id, authorization.port).into();
        let ResolvedPlugin { plugin, memory, secrets } =
            registry.resolve(&route.name, &owner, setup, |name| route.name.sibling(name))?;
        if let Some((_, pinned)) = secrets.iter().find(|(_, secret)| !secret.pins.is_empty()) {
            return Err(format!("the secret `{}` is pinned to hosts", pinned.name.name));
        }
        let secrets: HashMap<String, Secret> =
            secrets.into_iter().map(|(name, secret)| (name, secret.value.clone())).collect();
        let plugin_grant = PluginGrant {
            sandbox: route.name.name.to_string(),
            visitor: authorization.visitor().map(str::to_owned),
            ..PluginGrant::with_state(setup, memory, grant.backend().share(), Arc::new(secrets))
        };
        chain.push(Invocation::after(&chain, plugin, plugin_grant));
        Ok(chain)
    };
    setups.enumerate().try_fold(Vec::new(), append).map(Chain).map_err(|error| {
        tracing::warn!(sandbox = %route.name.name, error, "a plugin cannot run");
        plugin_failed()
    })
}

pub(super) fn into_response(stop: Stop) -> Result<Response<Body>, Failure> {
    match stop {
        Stop::Responded(response) => Ok(response),
        Stop::Refused { reason, response } => {
            response.ok_or_else(|| Code::Forbidden.because(format!("The request is refused: {reason}.")))
        }
        Stop::Failed(_) => Err(plugin_failed()),
    }
}

fn plugin_failed() -> Failure {
    Code::PluginFailed.because("The operator's log says why.")
}
