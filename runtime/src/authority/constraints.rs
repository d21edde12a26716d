//! Root certificates with X.509 name constraints.
//!
//! One key can have many roots, each constrained to different names. A certificate verifies under any root that has its
//! issuer's key and subject, so a root can be reissued at any time, and the copies that clients have saved stay valid.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use porthole_config::Secret;
use rcgen::{CidrSubnet, ExtendedKeyUsagePurpose, GeneralSubtree, KeyPair, NameConstraints};
use x509_parser::oid_registry::OID_X509_EXT_NAME_CONSTRAINTS;
use x509_parser::pem::parse_x509_pem;

use super::{Authority, Error, root_params};

/// Keeps the common name within X.509's limit of 64 characters.
const MAX_LABEL_CHARS: usize = 44;

/// The parts of a root certificate that decide which certificates verify under it.
#[derive(PartialEq)]
struct TrustAnchor {
    subject: Vec<u8>,
    public_key: Vec<u8>,
    constraints: Option<Vec<u8>>,
}

impl Authority {
    /// Generates a key, with a root that is valid only for the reserved domain `invalid`. Usable roots come from
    /// [`Authority::for_domain`] and [`Authority::for_hosts`].
    pub fn generate_constrained() -> Result<Self, Error> {
        Self::constrained(&KeyPair::generate()?, "invalid", within_domain("invalid"))
    }

    pub fn is_constrained(&self) -> bool {
        trust_anchor(&self.certificate).is_some_and(|anchor| anchor.constraints.is_some())
    }

    /// Whether `root`, in PEM, verifies exactly the same certificates as this authority's root.
    pub fn is_equivalent_to(&self, root: &str) -> bool {
        trust_anchor(root).is_some_and(|anchor| Some(anchor) == trust_anchor(&self.certificate))
    }

    /// Issues a root for the same key that is valid for `domain` and its subdomains.
    pub fn for_domain(&self, domain: &str) -> Result<Self, Error> {
        self.reissue(domain, within_domain(domain))
    }

    /// Issues a root for the same key that is valid for exactly these DNS names and IP addresses. `hosts` must hold at
    /// least one name and one address, or the missing kind is left unconstrained.
    pub fn for_hosts(&self, hosts: &BTreeSet<String>) -> Result<Self, Error> {
        let mut constraints = NameConstraints { permitted_subtrees: vec![], excluded_subtrees: vec![] };
        for host in hosts {
            if let Ok(address) = host.parse::<IpAddr>() {
                let prefix = if address.is_ipv4() { 32 } else { 128 };
                constraints.permitted_subtrees.push(subnet(address, prefix));
                continue;
            }
            constraints.permitted_subtrees.push(GeneralSubtree::DnsName(host.clone()));
            // Permitting a name permits its subdomains too, and a machine may be named like a top-level domain, such as
            // `dev`.
            let below = format!(".{host}");
            if !hosts.iter().any(|other| other.ends_with(&below)) {
                constraints.excluded_subtrees.push(GeneralSubtree::DnsName(below));
            }
        }
        self.reissue("API", constraints)
    }

    /// An unconstrained root is returned unchanged, because its clients trust no other root.
    fn reissue(&self, label: &str, constraints: NameConstraints) -> Result<Self, Error> {
        match self.is_constrained() {
            true => Self::constrained(&KeyPair::from_pem(self.key.expose())?, label, constraints),
            false => Ok(self.clone()),
        }
    }

    fn constrained(key: &KeyPair, label: &str, constraints: NameConstraints) -> Result<Self, Error> {
        // Verifiers look a root up by its subject, so the subject must differ for each key and label.
        let tag = digest(&SHA256, &[key.public_key_raw(), label.as_bytes()].concat());
        let tag = BASE64_URL_SAFE_NO_PAD.encode(&tag.as_ref()[..6]);
        let mut params = root_params(&format!("Porthole {label:.MAX_LABEL_CHARS$} {tag}"))?;
        params.name_constraints = Some(constraints);
        // Name constraints would not stop the key from signing e-mail or code.
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // rcgen derives the default serial number from the key, and Firefox refuses two certificates with the same
        // issuer and serial number.
        let mut serial = [1; 16];
        aws_lc_rs::rand::fill(&mut serial[1..]).map_err(|_| Error::RingUnspecified)?;
        params.serial_number = Some(serial.to_vec().into());
        Ok(Self { certificate: params.self_signed(key)?.pem(), key: Secret::new(key.serialize_pem()) })
    }
}

/// Constraints on DNS names do not restrict IP addresses, so all addresses are excluded explicitly.
fn within_domain(domain: &str) -> NameConstraints {
    let excluded_subtrees =
        vec![subnet(Ipv4Addr::UNSPECIFIED.into(), 0), subnet(Ipv6Addr::UNSPECIFIED.into(), 0)];
    NameConstraints { permitted_subtrees: vec![GeneralSubtree::DnsName(domain.into())], excluded_subtrees }
}

fn subnet(address: IpAddr, prefix: u8) -> GeneralSubtree {
    GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(address, prefix))
}

fn trust_anchor(root: &str) -> Option<TrustAnchor> {
    let (_, pem) = parse_x509_pem(root.as_bytes()).ok()?;
    let certificate = pem.parse_x509().ok()?;
    let constraints = certificate.get_extension_unique(&OID_X509_EXT_NAME_CONSTRAINTS).ok()?;
    Some(TrustAnchor {
        subject: certificate.subject().as_raw().into(),
        public_key: certificate.public_key().raw.into(),
        constraints: constraints.map(|extension| extension.value.into()),
    })
}
