//! Checks that a tenant controls a custom domain, by a TXT record at the domain or at one of its parents.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::join_all;
use hickory_resolver::TokioResolver;
use hickory_resolver::proto::rr::{RData, Record};
use porthole_api::model::DomainProof;
use porthole_config::{HostName, Name};
use tokio::time::timeout;

use crate::auth::rights::Right;
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::store::ApiKeyRow;

const LABEL: &str = "_porthole-proof";
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn record_for(leader: &Leader, tenant: Name, domain: &HostName) -> Result<DomainProof> {
    let value = leader.queue.transact(move |tx| tx.domain_proof(&tenant)).await?;
    Ok(DomainProof { name: format!("{LABEL}.{domain}"), value })
}

/// The operator needs no proof in the default tenant, whose domains are the operator's own.
pub(super) async fn require(
    leader: &Leader,
    key: &ApiKeyRow,
    tenant: &Name,
    domains: &[&HostName],
) -> Result<()> {
    let is_own = *tenant == Name::default_tenant() && Right::Operate.is_held_by(key);
    let Some(first) = domains.first().filter(|_| !is_own) else { return Ok(()) };
    let DomainProof { value, .. } = record_for(leader, tenant.clone(), first).await?;
    let (resolver, mut proven) = (&leader.installation.resolver, HashSet::new());
    // The record may have been added since a check that failed.
    resolver.clear_cache();
    for domain in domains {
        let zones = Vec::from_iter(
            [domain.as_str()]
                .into_iter()
                .chain(domain.parents())
                .filter(|zone| zone.contains('.') || *zone == domain.as_str()),
        );
        if zones.iter().any(|zone| proven.contains(zone)) {
            continue;
        }
        let found = join_all(zones.iter().map(|zone| records_at(resolver, zone))).await;
        let Some(index) =
            found.iter().rposition(|records| records.iter().flatten().any(|text| *text == value))
        else {
            let cause = match &found[0] {
                None => "DNS does not answer for the record",
                Some(records) if records.is_empty() => "the record does not exist",
                Some(_) => "the record has another value",
            };
            return Err(Error::DomainUnproven(format!(
                "cannot prove that the tenant `{tenant}` controls {domain}: {cause}. It must be `{LABEL}.{domain} TXT \"{value}\"`"
            )));
        };
        proven.insert(zones[index]);
    }
    Ok(())
}

/// The values, without what DNS panels and people add to them. `None` if DNS gives no answer.
async fn records_at(resolver: &TokioResolver, zone: &str) -> Option<Vec<String>> {
    let value = |record: &Record| match &record.data {
        RData::TXT(text) => Some(text.to_string().trim_matches([' ', '"', '.']).to_ascii_lowercase()),
        _ => None,
    };
    match timeout(LOOKUP_TIMEOUT, resolver.txt_lookup(format!("{LABEL}.{zone}."))).await.ok()? {
        Ok(found) => Some(found.answers().iter().filter_map(value).collect()),
        Err(error) => error.is_no_records_found().then(Vec::new),
    }
}
