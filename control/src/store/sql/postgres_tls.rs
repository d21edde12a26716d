//! What libpq's `sslmode` and `sslrootcert` ask of a connection to PostgreSQL. Unlike libpq, control never uses TLS
//! without verifying the certificate, and never falls back to plain text.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use porthole_runtime::tls::{self, PROVIDER};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

#[derive(Debug, PartialEq)]
pub(super) enum Security {
    Plain,
    /// Verifies the chain and the host name, against the system's roots and these files.
    SystemRoots(Vec<PathBuf>),
    /// Verifies the chain and the host name, against these files only.
    OwnRoots(Vec<PathBuf>),
    /// Verifies only the chain, against these files only. Anyone can get a certificate from the system's roots.
    OwnRootsAnyName(Vec<PathBuf>),
}

impl Security {
    /// `roots` is `[store] roots`.
    pub(super) fn choose(
        mode: Option<&str>,
        root_file: Option<&str>,
        roots: &[PathBuf],
        is_local: bool,
    ) -> Result<Self> {
        let with = |file: &str| [&[file.into()], roots].concat();
        Ok(match (mode.unwrap_or("prefer"), root_file) {
            ("disable", Some("system")) => {
                bail!("[store] url cannot have both sslmode=disable and sslrootcert=system")
            }
            ("disable", _) => Self::Plain,
            ("allow" | "prefer", None) if is_local => Self::Plain,
            ("verify-ca", None) if !roots.is_empty() => Self::OwnRootsAnyName(roots.into()),
            ("allow" | "prefer" | "require" | "verify-ca" | "verify-full", None | Some("system")) => {
                Self::SystemRoots(roots.into())
            }
            ("verify-ca", Some(file)) => Self::OwnRootsAnyName(with(file)),
            ("allow" | "prefer" | "require" | "verify-full", Some(file)) => Self::OwnRoots(with(file)),
            _ => bail!(
                "the sslmode in [store] url must be disable, allow, prefer, require, verify-ca or verify-full"
            ),
        })
    }

    pub(super) fn client_config(&self) -> Result<ClientConfig> {
        Ok(match self {
            Self::Plain => tls::client_config(RootCertStore::empty()),
            Self::SystemRoots(files) => tls::client_config(tls::roots_with(files)?),
            Self::OwnRoots(files) => tls::client_config(tls::roots_in(files)?),
            Self::OwnRootsAnyName(files) => {
                let mut config = tls::client_config(RootCertStore::empty());
                config.dangerous().set_certificate_verifier(Arc::new(ChainVerifier(tls::roots_in(files)?)));
                config
            }
        })
    }
}

/// Accepts a valid certificate from these roots, whatever its names.
#[derive(Debug)]
struct ChainVerifier(RootCertStore);

impl ServerCertVerifier for ChainVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let (leaf, algorithms) =
            (ParsedCertificate::try_from(leaf)?, PROVIDER.signature_verification_algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&leaf, &self.0, intermediates, now, algorithms)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, leaf, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, leaf, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::Security::*;
    use super::*;

    #[test]
    fn only_verify_ca_with_the_operators_roots_skips_the_name() {
        let files = |names: &[&str]| Vec::from_iter(names.iter().map(PathBuf::from));
        for (mode, root_file, roots, is_local, chosen) in [
            (None, None, &[][..], true, Some(Plain)),
            (None, None, &[], false, Some(SystemRoots(vec![]))),
            (Some("allow"), None, &[], false, Some(SystemRoots(vec![]))),
            (None, Some("system"), &[], true, Some(SystemRoots(vec![]))),
            (None, Some("a"), &[], true, Some(OwnRoots(files(&["a"])))),
            (Some("require"), None, &["b"], true, Some(SystemRoots(files(&["b"])))),
            (Some("require"), Some("a"), &[], false, Some(OwnRoots(files(&["a"])))),
            (Some("verify-full"), Some("a"), &["b"], false, Some(OwnRoots(files(&["a", "b"])))),
            (Some("verify-ca"), Some("a"), &[], false, Some(OwnRootsAnyName(files(&["a"])))),
            (Some("verify-ca"), None, &["b"], false, Some(OwnRootsAnyName(files(&["b"])))),
            (Some("verify-ca"), None, &[], false, Some(SystemRoots(vec![]))),
            (Some("verify-ca"), Some("system"), &["b"], false, Some(SystemRoots(files(&["b"])))),
            (Some("disable"), Some("a"), &[], false, Some(Plain)),
            (Some("disable"), Some("system"), &[], false, None),
            (Some("verify"), None, &[], true, None),
        ] {
            let security = Security::choose(mode, root_file, &files(roots), is_local);
            assert_eq!(security.ok(), chosen, "{mode:?} {root_file:?}");
        }
    }
}
