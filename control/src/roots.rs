//! The local authorities' roots, and the names to which each is constrained.
//!
//! Edges hold the key for previews and customers' domains, and only controls hold the API's. The root that version
//! 0.1.0 made has no constraints. Clients rely on it, so it serves all three until the operator replaces it.

use std::sync::Arc;

use porthole_api::model::RootCertificate;
use porthole_config::HostName;
use porthole_config::settings::Settings;
use porthole_runtime::authority::Authority;

use crate::error::Result;
use crate::feed::Pending;
use crate::service::Service;
use crate::store::{Purpose, Tx};
use crate::{cluster, identity};

/// Brings the stored roots in line with the settings, and has every control's API use them.
pub(crate) async fn install(service: &Arc<Service>) -> Result<Vec<Pending>> {
    let installed = service.with_store(|service, store| {
        let settings = &service.settings;
        let api = store.transact(|tx| for_previews(tx, settings).and_then(|_| for_api(tx, settings)))?;
        if !api.is_constrained() {
            tracing::warn!("the local root can sign for any name; `porthole ca rotate` replaces it");
        }
        service.identity.issue_from(&api)?;
        Ok(if service.is_cluster() {
            service.feeds.tell_all(&[cluster::keys(service, store)?])
        } else {
            vec![]
        })
    });
    installed.await
}

/// Follows a change of `[edge] domain`.
pub(crate) fn for_previews(tx: &Tx<'_>, settings: &Settings) -> Result<Authority> {
    tx.reissue_root(Purpose::Previews, |authority| authority.for_domain(settings.edge.domain.as_str()))
}

/// Follows changes of this control's names and addresses, and of the addresses of a cluster's other controls.
pub(crate) fn for_api(tx: &Tx<'_>, settings: &Settings) -> Result<Authority> {
    let previews = tx.authority(Purpose::Previews)?;
    if !previews.is_constrained() {
        return Ok(previews);
    }
    let mut names = identity::own_names(&settings.api);
    names.extend(tx.machines()?.iter().filter_map(|row| Some(row.member.control?.ip().to_string())));
    tx.reissue_root(Purpose::Api, |authority| authority.for_hosts(&names))
}

/// What `porthole ca` prints. Tenants choose customers' domains, so a root for one is given only to whoever names it.
pub(crate) fn to_trust(
    tx: &Tx<'_>,
    settings: &Settings,
    domain: Option<&HostName>,
) -> Result<RootCertificate> {
    let previews = for_previews(tx, settings)?;
    let is_constrained = previews.is_constrained();
    let pem = match domain {
        Some(domain) => previews.for_domain(domain.as_str()).map_err(anyhow::Error::new)?.certificate,
        None if is_constrained && settings.api.has_tls() => {
            previews.certificate + &for_api(tx, settings)?.certificate
        }
        None => previews.certificate,
    };
    Ok(RootCertificate { pem, constrained: is_constrained })
}
