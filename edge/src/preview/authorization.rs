//! The reason why a request was admitted. Each open connection keeps that reason, to be checked again when the
//! sandbox's route changes.

use std::sync::Arc;

use porthole_config::Port;
use porthole_config::policy::PathPattern;
use porthole_runtime::token::Claims;
use porthole_wire::watch::Route;

#[derive(PartialEq, Eq)]
pub(super) struct Authorization {
    pub(super) port: Port,
    pub(super) basis: Basis,
    /// The custom domain that the request came by.
    pub(super) domain: Option<String>,
}

#[derive(PartialEq, Eq)]
pub(super) enum Basis {
    Token(Arc<Claims>),
    /// The fingerprint of a registered key.
    SshKey(String),
    PublicPort,
    /// The request's path.
    PublicPath(String),
}

impl Authorization {
    /// Whether `route` still admits the request.
    pub(super) fn is_valid(&self, route: &Route) -> bool {
        let settings = || route.ports.get(&self.port);
        let routes_here =
            |domain: &String| settings().is_some_and(|port| port.domains.contains(domain.as_str()));
        self.domain.as_ref().is_none_or(routes_here)
            && match &self.basis {
                Basis::Token(claims) => {
                    !claims.is_revoked(&route.revocations) && is_still_shared(claims, route, self.port)
                }
                Basis::SshKey(key) => route.ssh_keys.contains(key),
                Basis::PublicPort => route.is_port_public(self.port),
                Basis::PublicPath(path) => settings().is_some_and(|port| {
                    !port.public_paths.is_empty() && PathPattern::covers(&port.public_paths, path)
                }),
            }
    }

    pub(super) fn claims(&self) -> Option<&Claims> {
        if let Basis::Token(claims) = &self.basis { Some(claims) } else { None }
    }

    pub(super) fn visitor(&self) -> Option<&str> {
        self.claims()?.visitor.as_deref()
    }

    /// The ports that the visitor is known to have access to.
    pub(super) fn ports(&self) -> &[Port] {
        let listing = self.claims().filter(|claims| !claims.all_ports);
        listing.map_or(std::slice::from_ref(&self.port), |claims| &claims.ports)
    }
}

/// False for a token from a sign-in, once `port` is no longer shared with its visitor.
pub(super) fn is_still_shared(claims: &Claims, route: &Route, port: Port) -> bool {
    claims.principals.is_empty()
        || route.ports.get(&port).is_some_and(|port| {
            claims.principals.iter().any(|principal| port.shared_with.contains(principal))
        })
}
