//! Chooses the certificate for a name: the operator's files first, then one from ACME, then the local
//! authority's.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs};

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

const FILE_POLL: Duration = Duration::from_millis(500);

pub(super) struct Certificates {
    wildcard: String,
    directory: Arc<Directory>,
    files: Vec<(CertificateFiles, ArcSwap<CertifiedKey>)>,
    issued: ArcSwap<HashMap<String, Arc<CertifiedKey>>>,
    mint: ArcSwapOption<CertificateIssuer>,
    challenges: papaya::HashMap<String, String>,
    kept_at: PathBuf,
}

/// What control has given. It is kept on disk, since an edge that starts while control is away needs
/// TLS to say so.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Kept {
    pub(super) authority: Option<Authority>,
    pub(super) issued: BTreeMap<String, Certificate>,
}

impl Certificates {
    pub(super) fn open(
        settings: &settings::Edge,
        directory: Arc<Directory>,
        folder: PathBuf,
    ) -> Result<Self> {
        let files = settings
            .certificates
            .iter()
            .map(|files| Ok((files.clone(), ArcSwap::from_pointee(load(files)?))));
        Ok(Self {
            wildcard: format!("*.{}", settings.domain),
            files: files.collect::<Result<_>>()?,
            issued: ArcSwap::default(),
            mint: ArcSwapOption::empty(),
            challenges: papaya::HashMap::new(),
            kept_at: folder.join("certificates.json"),
            directory,
        })
    }

    pub(super) fn recall(&self) {
        if let Some(kept) = fs::read(&self.kept_at).ok().and_then(|json| serde_json::from_slice(&json).ok()) {
            self.show(&kept);
        }
    }

    pub(super) fn adopt(&self, kept: &Kept) {
        self.show(kept);
        let json = serde_json::to_vec(kept).expect("certificates are strings");
        if let Err(error) = porthole_runtime::write_atomically(&self.kept_at, &json) {
            tracing::warn!(%error, "cannot keep a copy of the certificates");
        }
    }

    pub(super) fn set_challenge(&self, token: String, answer: Option<String>) {
        let challenges = self.challenges.pin();
        match answer {
            Some(answer) => challenges.insert(token, answer),
            None => challenges.remove(&token),
        };
    }

    /// Any other path under `acme-challenge` is the app's.
    pub(super) fn challenge_at(&self, path: &str) -> Option<String> {
        let token = path.strip_prefix("/.well-known/acme-challenge/")?;
        self.challenges.pin().get(token).cloned()
    }

    /// Files that are unreadable or do not match, as in the middle of a renewal, change nothing.
    pub(super) async fn watch_files(self: Arc<Self>) {
        let mut complaints = vec![None; self.files.len()];
        while !self.files.is_empty() {
            tokio::time::sleep(FILE_POLL).await;
            for ((files, current), last_complaint) in self.files.iter().zip(&mut complaints) {
                let complaint = load(files)
                    .map(|loaded| current.store(Arc::new(loaded)))
                    .err()
                    .map(|error| format!("{error:#}"));
                if let Some(complaint) = complaint.as_ref().filter(|_| complaint != *last_complaint) {
                    tracing::warn!("{complaint}; the certificate in use stays");
                }
                *last_complaint = complaint;
            }
        }
    }

    fn show(&self, kept: &Kept) {
        let issued = kept.issued.values().filter_map(|Certificate { name, chain, key }| {
            let parsed = parse(chain.as_bytes(), key.expose().as_bytes());
            let parsed =
                parsed.inspect_err(|error| tracing::error!(name, %error, "cannot use a certificate"));
            Some((name.clone(), Arc::new(parsed.ok()?)))
        });
        self.issued.store(Arc::new(issued.collect()));
        self.mint.store(kept.authority.clone().map(CertificateIssuer::new).map(Arc::new));
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let asked = hello.server_name().unwrap_or_default();
        if let Some(own) =
            self.files.iter().map(|(_, current)| current.load_full()).find(|own| tls::covers(own, asked))
        {
            return Some(own);
        }
        // Strangers cannot have the local authority sign whatever name they like.
        let name = if self.directory.by_domain(asked).is_some() { asked } else { &self.wildcard };
        if let Some(issued) = self.issued.load().get(asked).or(self.issued.load().get(name)) {
            return Some(Arc::clone(issued));
        }
        let minted = self.mint.load().as_ref()?.certificate(name);
        minted.inspect_err(|error| tracing::error!(%error, "cannot issue a certificate")).ok()
    }
}

impl fmt::Debug for Certificates {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Certificates").finish_non_exhaustive()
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
