//! Chooses the TLS certificate for a server name: from the operator's files, else from ACME, else from the local
//! certificate authority.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use arc_swap::{ArcSwap, ArcSwapOption};
use porthole_config::settings::{self, CertificateFiles};
use porthole_runtime::authority::Authority;
use porthole_runtime::tls;
use porthole_wire::watch::Certificate;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

use super::directory::Directory;
use crate::CertificateIssuer;

const FILE_POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(derive_more::Debug)]
#[debug("Certificates {{ .. }}")]
pub(super) struct Certificates {
    wildcard: String,
    directory: Arc<Directory>,
    files: Vec<(CertificateFiles, ArcSwap<CertifiedKey>)>,
    issued: ArcSwap<HashMap<String, Arc<CertifiedKey>>>,
    local_issuer: ArcSwapOption<CertificateIssuer>,
    challenges: papaya::HashMap<String, String>,
    stored_path: PathBuf,
}

/// The certificates that control has sent. They are stored on disk, because an edge that starts while control is down
/// needs TLS even to report that outage.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct StoredCertificates {
    pub(super) authority: Option<Authority>,
    pub(super) issued: BTreeMap<String, Certificate>,
}

impl Certificates {
    pub(super) fn open(
        settings: &settings::Edge,
        directory: Arc<Directory>,
        folder: PathBuf,
    ) -> Result<Self> {
        let load = |files: &CertificateFiles| Ok((files.clone(), ArcSwap::from_pointee(load(files)?)));
        Ok(Self {
            wildcard: format!("*.{}", settings.domain),
            files: settings.certificates.iter().map(load).collect::<Result<_>>()?,
            issued: ArcSwap::default(),
            local_issuer: ArcSwapOption::empty(),
            challenges: papaya::HashMap::new(),
            stored_path: folder.join("certificates.json"),
            directory,
        })
    }

    pub(super) fn load_stored(&self) {
        if let Ok(stored) = serde_json::from_slice(&fs::read(&self.stored_path).unwrap_or_default()) {
            self.activate(&stored);
        }
    }

    pub(super) fn update(&self, stored: &StoredCertificates) {
        self.activate(stored);
        let json = serde_json::to_vec(stored).expect("certificates are strings");
        if let Err(error) = porthole_runtime::write_atomically(&self.stored_path, &json) {
            tracing::warn!(%error, "cannot store a copy of the certificates");
        }
    }

    pub(super) fn set_challenge(&self, token: String, response: Option<String>) {
        let challenges = self.challenges.pin();
        match response {
            Some(response) => challenges.insert(token, response),
            None => challenges.remove(&token),
        };
    }

    /// The response to a pending ACME HTTP-01 challenge. Other paths under `acme-challenge` go to the app.
    pub(super) fn challenge_response(&self, path: &str) -> Option<String> {
        let token = path.strip_prefix("/.well-known/acme-challenge/")?;
        self.challenges.pin().get(token).cloned()
    }

    /// Reloads the operator's certificate files periodically. If they are unreadable or do not match, as in the
    /// middle of a renewal, the current certificate stays.
    pub(super) async fn watch_files(self: Arc<Self>) {
        let mut last_errors = vec![None; self.files.len()];
        while !self.files.is_empty() {
            tokio::time::sleep(FILE_POLL_INTERVAL).await;
            for ((files, current), last_error) in self.files.iter().zip(&mut last_errors) {
                let reloaded = load(files).map(|loaded| current.store(Arc::new(loaded)));
                let error = reloaded.err().map(|error| format!("{error:#}"));
                if let Some(error) = error.as_ref().filter(|_| error != *last_error) {
                    tracing::warn!("{error}; the certificate in use stays");
                }
                *last_error = error;
            }
        }
    }

    fn activate(&self, stored: &StoredCertificates) {
        let issued = stored.issued.values().filter_map(|Certificate { name, chain, key }| {
            let parsed = parse(chain.as_bytes(), key.expose().as_bytes());
            let parsed =
                parsed.inspect_err(|error| tracing::error!(name, %error, "cannot use a certificate"));
            Some((name.clone(), Arc::new(parsed.ok()?)))
        });
        self.issued.store(Arc::new(issued.collect()));
        self.local_issuer.store(stored.authority.clone().map(CertificateIssuer::new).map(Arc::new));
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let requested = hello.server_name().unwrap_or_default();
        let mut from_files = self.files.iter().map(|(_, current)| current.load_full());
        if let Some(certificate) = from_files.find(|certificate| tls::covers(certificate, requested)) {
            return Some(certificate);
        }
        // An unknown name gets the wildcard certificate, so that a client cannot make the local authority sign
        // arbitrary names.
        let name = if self.directory.by_domain(requested).is_some() { requested } else { &self.wildcard };
        if let Some(issued) = self.issued.load().get(requested).or(self.issued.load().get(name)) {
            return Some(Arc::clone(issued));
        }
        let issued = self.local_issuer.load().as_ref()?.certificate(name);
        issued.inspect_err(|error| tracing::error!(%error, "cannot issue a certificate")).ok()
    }
}

fn load(CertificateFiles { chain, key }: &CertificateFiles) -> Result<CertifiedKey> {
    let load = || parse(&fs::read(chain)?, &fs::read(key)?);
    load().with_context(|| {
        format!("cannot use the certificate {} with the key {}", chain.display(), key.display())
    })
}

fn parse(chain: &[u8], key: &[u8]) -> Result<CertifiedKey> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>()?;
    ensure!(!chain.is_empty(), "there is no certificate in PEM");
    let key = PrivateKeyDer::from_pem_slice(key).context("there is no private key in PEM")?;
    Ok(CertifiedKey::from_der(chain, key, &tls::PROVIDER)?)
}
