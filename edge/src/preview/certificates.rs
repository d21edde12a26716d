//! The certificate that the edge shows.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, fs};

use arc_swap::ArcSwapOption;
use porthole_config::settings;
use porthole_wire::authority::Authority;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::Mint;

pub(super) struct Certificates {
    wildcard: String,
    mint: ArcSwapOption<Mint>,
    /// An edge that starts while control is away needs TLS to say so.
    copy_of_authority: PathBuf,
}

impl Certificates {
    pub(super) fn open(settings: &settings::Edge, folder: PathBuf) -> Self {
        let copy_of_authority = folder.join("authority.json");
        let authority = fs::read(&copy_of_authority).ok().and_then(|json| serde_json::from_slice(&json).ok());
        Self {
            wildcard: format!("*.{}", settings.domain),
            mint: ArcSwapOption::from_pointee(authority.map(Mint::new)),
            copy_of_authority,
        }
    }

    pub(super) fn set_authority(&self, authority: Authority) {
        let json = serde_json::to_vec(&authority).expect("an authority is two strings");
        if let Err(error) = porthole_wire::write_atomically(&self.copy_of_authority, &json) {
            tracing::warn!(%error, "cannot keep a copy of the previews' authority");
        }
        self.mint.store(Some(Arc::new(Mint::new(authority))));
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let issued = self.mint.load().as_ref()?.certificate(&self.wildcard);
        issued.inspect_err(|error| tracing::error!(%error, "cannot issue a certificate")).ok()
    }
}

impl fmt::Debug for Certificates {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Certificates").finish_non_exhaustive()
    }
}
