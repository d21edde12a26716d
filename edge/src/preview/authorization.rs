//! The reason why a request was admitted. Each open connection keeps that reason, to be checked again when the
//! sandbox's route changes.

use std::sync::Arc;

use porthole_config::Port;
use porthole_runtime::token::Claims;
use porthole_wire::watch::Route;

#[derive(PartialEq, Eq)]
pub(super) struct Authorization {
    pub(super) port: Port,
    /// The verified token. With neither a token nor an SSH key, the request was admitted because the port is public.
    pub(super) claims: Option<Arc<Claims>>,
    /// The fingerprint of the registered SSH key that logged in.
    pub(super) ssh_key: Option<String>,
    /// The custom domain that the request came by.
    pub(super) domain: Option<String>,
}

impl Authorization {
    /// Whether `route` still admits the request: the token is not revoked, the key is still registered, or the port
    /// is still public.
    pub(super) fn is_valid(&self, route: &Route) -> bool {
        let routes_here = |domain: &String| {
            route.ports.get(&self.port).is_some_and(|port| port.domains.contains(domain.as_str()))
        };
        self.domain.as_ref().is_none_or(routes_here)
            && match (&self.claims, &self.ssh_key) {
                (Some(claims), _) => !claims.is_revoked(&route.revocations),
                (None, Some(key)) => route.ssh_keys.contains(key),
                (None, None) => is_public(route, self.port),
            }
    }

    /// The ports that the visitor is known to have access to.
    pub(super) fn ports(&self) -> &[Port] {
        self.claims.as_ref().map_or(std::slice::from_ref(&self.port), |claims| &claims.ports)
    }
}

pub(super) fn is_public(route: &Route, port: Port) -> bool {
    route.ports.get(&port).is_some_and(|settings| settings.public)
}
