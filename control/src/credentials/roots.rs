//! The roots of the local certificate authorities, and their name constraints.
//!
//! Edges hold the root key for previews and custom domains. Only controls hold the root key for the API. The root
//! that version 0.1.0 made has no constraints. Clients rely on that root, so it signs for all three uses until the
//! operator rotates it.

use porthole_api::model::RootCertificate;
use porthole_config::HostName;
use porthole_config::settings::Settings;
use porthole_runtime::authority::Authority;

use crate::api_certificates;
use crate::error::Result;
use crate::store::{Purpose, Tx};

/// The root for previews, reissued if `[edge] domain` has changed.
pub(crate) fn for_previews(tx: &Tx<'_>, settings: &Settings) -> Result<Authority> {
    tx.reissue_root(Purpose::Previews, |authority| authority.for_domain(settings.edge.domain.as_str()))
}

/// The root for the API, reissued if this control's names or any control's addresses have changed.
pub(crate) fn for_api(tx: &Tx<'_>, settings: &Settings) -> Result<Authority> {
    let previews = tx.authority(Purpose::Previews)?;
    if !previews.is_constrained() {
        return Ok(previews);
    }
    let mut names = api_certificates::own_names(&settings.api);
    names.extend(tx.machines()?.iter().filter_map(|row| Some(row.member.control?.ip().to_string())));
    tx.reissue_root(Purpose::Api, |authority| authority.for_hosts(&names))
}

/// The roots that `porthole ca` prints. Tenants choose custom domains, so the root for a custom domain is returned
/// only when the caller names that domain.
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
