//! Certificate authorities. Control generates them, and control, the edge and the gateway issue certificates with them.

mod constraints;

use aws_lc_rs::hmac;
use std::io;
use std::sync::Arc;

use porthole_config::Secret;
use porthole_wire::watch::AuthorityPem;
pub use rcgen::Error;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

use crate::tls;

const ROOT_LIFETIME: Duration = Duration::days(20 * 365);
const LEAF_LIFETIME: Duration = Duration::days(30);
/// Certificates are valid from this far in the past, because the clock of a guest that has slept may lag.
const BACKDATING: Duration = Duration::days(365);

/// A root certificate and its private key, both in PEM.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Authority {
    pub certificate: String,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub key: Secret,
}

/// The keys that are derived from an authority. Guests and browsers depend on them, so the numbers never change.
#[derive(Clone, Copy)]
pub enum DerivedKey {
    SshAuthority = 1,
    SshHost = 2,
    Sealing = 3,
    SignIn = 4,
}

impl From<AuthorityPem> for Authority {
    fn from(AuthorityPem { certificate, key }: AuthorityPem) -> Self {
        Self { certificate, key }
    }
}

impl From<Authority> for AuthorityPem {
    fn from(Authority { certificate, key }: Authority) -> Self {
        Self { certificate, key }
    }
}

/// A server's certificate and key, in DER.
pub struct Leaf {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

impl Authority {
    /// A key for another purpose, which every holder of this authority derives alike.
    pub fn derive_key(&self, purpose: DerivedKey) -> [u8; 32] {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.key.expose().as_bytes());
        hmac::sign(&key, &[purpose as u8]).as_ref().try_into().expect("SHA-256 has 32 bytes")
    }

    /// Generates a key, with a root that is valid for any name.
    pub fn generate(common_name: &str) -> Result<Self, Error> {
        let (key, params) = (KeyPair::generate()?, root_params(common_name)?);
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: Secret::new(key.serialize_pem()) })
    }

    /// Issues a server certificate, in the form that rustls serves.
    pub fn certify(&self, names: Vec<String>) -> io::Result<Arc<CertifiedKey>> {
        let Leaf { certificate, key } = self.issue(names).map_err(io::Error::other)?;
        let (chain, key) = (vec![certificate.into()], PrivateKeyDer::Pkcs8(key.into()));
        CertifiedKey::from_der(chain, key, &tls::PROVIDER).map(Arc::new).map_err(io::Error::other)
    }

    pub fn issue(&self, names: Vec<String>) -> Result<Leaf, Error> {
        let (certificate, key) = self.sign(params(names, "Porthole server", LEAF_LIFETIME)?)?;
        Ok(Leaf { certificate: certificate.der().to_vec(), key: key.serialize_der() })
    }

    /// Issues a certificate for mutual TLS, valid for both clients and servers. Returns it and its key in PEM.
    pub fn issue_for_mutual_tls(
        &self,
        names: Vec<String>,
        lifetime: std::time::Duration,
    ) -> Result<(String, Secret), Error> {
        let mut params = params(names, "Porthole role", lifetime.try_into().unwrap_or(LEAF_LIFETIME))?;
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        self.sign(params).map(|(certificate, key)| (certificate.pem(), Secret::new(key.serialize_pem())))
    }

    /// Each leaf gets a new key, from which rcgen derives the unique serial number that Firefox requires.
    fn sign(&self, mut params: CertificateParams) -> Result<(rcgen::Certificate, KeyPair), Error> {
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(self.key.expose())?)?;
        let key = KeyPair::generate()?;
        // Strict verifiers, such as Python's since 3.13, require all of these extensions.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        Ok((params.signed_by(&key, &issuer)?, key))
    }
}

fn root_params(common_name: &str) -> Result<CertificateParams, Error> {
    let mut params = params(Vec::new(), common_name, ROOT_LIFETIME)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

fn params(names: Vec<String>, common_name: &str, lifetime: Duration) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(names)?;
    let now = OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - BACKDATING, now + lifetime);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}
