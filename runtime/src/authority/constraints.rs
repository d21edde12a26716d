//! Roots with name constraints.
//!
//! One key can have many roots, each for other names. A certificate verifies under any root that has its issuer's
//! key and subject, so a root can be made again at any time, and copies that clients have saved stay good.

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

/// So that a common name stays within its 64 characters.
const MAX_LABEL_CHARS: usize = 44;

/// What decides which certificates verify under a root.
#[derive(PartialEq)]
struct Anchor {
    subject: Vec<u8>,
    public_key: Vec<u8>,
    constraints: Option<Vec<u8>>,
}

impl Authority {
    /// A new key, whose root is good only for the reserved domain `invalid`.
    pub fn generate_constrained() -> Result<Self, Error> {
        Self::constrained(&KeyPair::generate()?, "invalid", within_domain("invalid"))
    }

    pub fn is_constrained(&self) -> bool {
        anchor_of(&self.certificate).is_some_and(|anchor| anchor.constraints.is_some())
    }

    /// Whether the same certificates verify under that root, which is in PEM.
    pub fn is_equivalent_to(&self, root: &str) -> bool {
        anchor_of(root).is_some_and(|anchor| Some(anchor) == anchor_of(&self.certificate))
    }

    /// This key's root for a domain and the names below it.
    pub fn for_domain(&self, domain: &str) -> Result<Self, Error> {
        self.reissue(domain, within_domain(domain))
    }

    /// This key's root for exactly these names and addresses, of which there must be one of each kind.
    pub fn for_hosts(&self, hosts: &BTreeSet<String>) -> Result<Self, Error> {
        let mut constraints = NameConstraints { permitted_subtrees: vec![], excluded_subtrees: vec![] };
        for host in hosts {
            if let Ok(address) = host.parse::<IpAddr>() {
                constraints
                    .permitted_subtrees
                    .push(subnet(address, if address.is_ipv4() { 32 } else { 128 }));
                continue;
            }
            constraints.permitted_subtrees.push(GeneralSubtree::DnsName(host.clone()));
            // A name permits those below it too, and a machine may be called `dev` or `app`.
            let below = format!(".{host}");
            if !hosts.iter().any(|other| other.ends_with(&below)) {
                constraints.excluded_subtrees.push(GeneralSubtree::DnsName(below));
            }
        }
        self.reissue("API", constraints)
    }

    /// A root without constraints stays as it is, since its clients trust no other.
    fn reissue(&self, label: &str, constraints: NameConstraints) -> Result<Self, Error> {
        match self.is_constrained() {
            true => Self::constrained(&KeyPair::from_pem(self.key.expose())?, label, constraints),
            false => Ok(self.clone()),
        }
    }

    fn constrained(key: &KeyPair, label: &str, constraints: NameConstraints) -> Result<Self, Error> {
        // Verifiers find a root by its subject, which must so differ for each key and label.
        let tag = digest(&SHA256, &[key.public_key_raw(), label.as_bytes()].concat());
        let tag = BASE64_URL_SAFE_NO_PAD.encode(&tag.as_ref()[..6]);
        let mut params = root_params(&format!("Porthole {label:.MAX_LABEL_CHARS$} {tag}"))?;
        params.name_constraints = Some(constraints);
        // The constraints say nothing of mail or of signed code.
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // The default comes from the key, and Firefox refuses two certificates with one issuer and serial number.
        let mut serial = [1; 16];
        aws_lc_rs::rand::fill(&mut serial[1..]).map_err(|_| Error::RingUnspecified)?;
        params.serial_number = Some(serial.to_vec().into());
        Ok(Self { certificate: params.self_signed(key)?.pem(), key: Secret::new(key.serialize_pem()) })
    }
}

/// Constraints on names leave addresses free, unless those are excluded too.
fn within_domain(domain: &str) -> NameConstraints {
    NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName(domain.into())],
        excluded_subtrees: vec![
            subnet(Ipv4Addr::UNSPECIFIED.into(), 0),
            subnet(Ipv6Addr::UNSPECIFIED.into(), 0),
        ],
    }
}

fn subnet(address: IpAddr, prefix: u8) -> GeneralSubtree {
    GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(address, prefix))
}

fn anchor_of(root: &str) -> Option<Anchor> {
    let (_, pem) = parse_x509_pem(root.as_bytes()).ok()?;
    let certificate = pem.parse_x509().ok()?;
    let constraints = certificate.get_extension_unique(&OID_X509_EXT_NAME_CONSTRAINTS).ok()?;
    Some(Anchor {
        subject: certificate.subject().as_raw().into(),
        public_key: certificate.public_key().raw.into(),
        constraints: constraints.map(|extension| extension.value.into()),
    })
}
