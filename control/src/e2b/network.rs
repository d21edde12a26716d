//! E2B's network options, as a restriction that narrows the sandbox's policy.

use std::sync::Arc;

use http::StatusCode;
use porthole_config::policy::Restriction;
use porthole_config::settings::Network;
use porthole_wire::host::Refusal;

use super::call::{Call, find};
use super::model::{self, is_empty};
use crate::error::{Error, Result};
use crate::http::extract::{Body, Id};

const MAX_ENTRIES: usize = 1024;

/// Replaces the sandbox's options.
pub(super) async fn update(
    call: Call,
    Id(id): Id,
    Body(options): Body<model::Network>,
) -> Result<StatusCode> {
    if options.allow_public_traffic.is_some() {
        return Err(Error::Invalid(
            "allowPublicTraffic is set at creation; later, use `porthole port`".into(),
        ));
    }
    let (restriction, tenant) = (restriction(options)?, call.tenant);
    let applied = call.e2b.leader.queue.apply(move |tx, changes| {
        let mut row = find(tx, &tenant, &id)?.row;
        row.settings.restriction = restriction;
        tx.update_sandbox(&row).and_then(|()| changes.update_sandbox(tx, &row))
    });
    // E2B's API cannot say that a change is stored but not yet in force.
    if applied.await?.unconfirmed.is_empty() {
        Ok(StatusCode::NO_CONTENT)
    } else {
        Err(Refusal::HostUnavailable.into())
    }
}

/// `None` if the options deny nothing.
pub(super) fn restriction(options: model::Network) -> Result<Option<Arc<Restriction>>> {
    let model::Network { allow_public_traffic: _, allow_out, deny_out, allow_internet_access, others } =
        options;
    // Previews always reach the servers on a guest's loopback.
    let mut unsupported =
        others.iter().filter(|(name, value)| !is_empty(value) && *name != "exposeLocalhostPorts");
    if let Some((name, _)) = unsupported.next() {
        return Err(Error::Invalid(format!(
            "the network option {name:?} is not supported: {}",
            alternative_to(name)
        )));
    }
    let (allowed, denied) = (allow_out.unwrap_or_default(), deny_out.unwrap_or_default());
    if allowed.len() + denied.len() > MAX_ENTRIES {
        return Err(Error::Invalid(format!("allowOut and denyOut can have {MAX_ENTRIES} entries together")));
    }
    let deny = denied.iter().map(|entry| entry.parse()).collect::<Result<_, _>>();
    let deny = deny.map_err(|error| Error::Invalid(format!("denyOut: {error}")))?;
    let mut restriction = Restriction { deny, ..Restriction::default() };
    restriction.deny.extend((allow_internet_access == Some(false)).then_some(Network::ALL));
    for entry in allowed {
        match entry.parse() {
            Ok(network) => restriction.allow_cidrs.push(network),
            Err(error) if entry.contains('/') && !entry.contains("://") => return Err(error.into()),
            Err(_) => restriction.allow_hosts.push(entry.parse()?),
        }
    }
    if !restriction.allow_hosts.is_empty() && !restriction.denies_all() {
        return Err(Error::Invalid("host names in allowOut need \"0.0.0.0/0\" in denyOut".into()));
    }
    Ok((!restriction.deny.is_empty()).then(|| Arc::new(restriction)))
}

fn alternative_to(option: &str) -> &'static str {
    match option {
        "rules" => "add headers with an [[inject]] table in the sandbox's policy",
        "egressProxy" => "set [gateway] proxy in Porthole's settings",
        "dnsServers" => "set [gateway] resolvers in Porthole's settings",
        "maskRequestHost" => "leave it out, since a preview finds the Host header that its server accepts",
        "httpsPorts" => "leave it out, since a preview finds out that its server speaks TLS",
        _ => "write the rule in the sandbox's policy",
    }
}
