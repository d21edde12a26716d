//! Checks of the machine and the settings: the kernel's version, resource limits, DNS and certificates.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use jiff::Timestamp;
use porthole_config::settings::{CertificateFiles, Settings};
use porthole_runtime::tls;
use porthole_vmm_agent::Requirement;
use rustix::process::Resource;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;

use crate::daemon::rootless;

const OLDEST_KERNEL: (u32, u32) = (5, 14);
/// This limit and the next two are enough for a thousand sandboxes.
const DESCRIPTORS: u64 = 16_384;
const TRACKED_CONNECTIONS: u64 = 65_536;
const NAMESPACES: u64 = 2048;
const RESOLVER_TIMEOUT: Duration = Duration::from_secs(2);
const EXPIRY_WARNING: Duration = Duration::from_secs(7 * 86_400);

pub(super) fn kernel() -> Requirement {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
    let (major, minor) = OLDEST_KERNEL;
    let is_recent = numbers.next().zip(numbers.next()) >= Some(OLDEST_KERNEL);
    let advice = format!("this is Linux {release}; upgrade to {major}.{minor} or later");
    Requirement::new("kernel", "every sandbox", is_recent.then_some(()).ok_or(advice))
}

/// Checks whose failure is only a warning: Porthole would start, but fail later.
pub(super) fn warnings(settings: &Settings) -> Vec<Requirement> {
    let (preview, many) = (format!("3000-doctor-check.{}", settings.edge.domain), "a thousand sandboxes");
    let conntrack = sysctl("net.netfilter.nf_conntrack_max", TRACKED_CONNECTIONS);
    let mut all = vec![
        Requirement::new("open files", many, descriptors()),
        Requirement::new("namespace limit", many, sysctl("user.max_net_namespaces", NAMESPACES)),
        Requirement::new("tracked connections", many, conntrack),
        Requirement::new("resolver", "egress by name", resolver(settings)),
        Requirement::new("wildcard in DNS", "previews", wildcard(settings, &preview)),
        Requirement::new("certificate", "previews, the API", certificate(settings, &preview)),
    ];
    let delegated = rootless::delegated_cgroup().ok().filter(|_| !rustix::process::geteuid().is_root());
    all.extend(porthole_vmm_agent::optional_requirements(delegated));
    all
}

fn descriptors() -> Result<()> {
    let limit = rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    ensure!(
        limit >= DESCRIPTORS,
        "the limit is {limit} per process; raise it with `ulimit -Hn`, or LimitNOFILE= in the systemd unit"
    );
    Ok(())
}

fn sysctl(name: &str, minimum: u64) -> Result<()> {
    let value = fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok();
    let value = value.and_then(|value| value.trim().parse().ok()).unwrap_or(minimum);
    ensure!(value >= minimum, "the kernel allows {value}; raise that with: sudo sysctl {name}={minimum}");
    Ok(())
}

fn resolver(settings: &Settings) -> Result<()> {
    ensure!(
        settings.gateway.proxy_resolves
            || send_query(settings, &Query::query(Name::root(), RecordType::NS)).is_some(),
        "none of {:?} responds; name a working resolver in [gateway] resolvers",
        resolvers(settings)
    );
    Ok(())
}

fn wildcard(settings: &Settings, preview: &str) -> Result<()> {
    let (domain, name) = (&settings.edge.domain, Name::from_ascii(preview)?);
    let has = |kind| {
        send_query(settings, &Query::query(name.clone(), kind)).is_some_and(|reply| !reply.answers.is_empty())
    };
    // Browsers resolve `.localhost` without DNS.
    ensure!(
        domain.is_localhost() || has(RecordType::A) || has(RecordType::AAAA),
        "{preview} has no address; add a record for *.{domain} that points to this machine"
    );
    Ok(())
}

fn resolvers(settings: &Settings) -> Vec<SocketAddr> {
    if !settings.gateway.resolvers.is_empty() {
        return settings.gateway.resolvers.iter().map(|resolver| resolver.0).collect();
    }
    let system = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let addresses = system.lines().filter_map(|line| line.strip_prefix("nameserver")?.trim().parse().ok());
    addresses.map(|address| SocketAddr::new(address, 53)).collect()
}

/// Sends `query` to each resolver in turn, and returns the first reply.
fn send_query(settings: &Settings, query: &Query) -> Option<Message> {
    let send_query = |resolver: SocketAddr| {
        let anywhere: IpAddr =
            if resolver.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let (socket, mut message, mut reply) = (UdpSocket::bind((anywhere, 0))?, Message::query(), [0; 512]);
        socket.connect(resolver).and(socket.set_read_timeout(Some(RESOLVER_TIMEOUT)))?;
        message.metadata.recursion_desired = true;
        socket.send(&message.add_query(query.clone()).to_vec()?)?;
        let length = socket.recv(&mut reply)?;
        anyhow::Ok(Message::from_vec(&reply[..length])?)
    };
    resolvers(settings).into_iter().find_map(|resolver| send_query(resolver).ok())
}

fn certificate(settings: &Settings, preview: &str) -> Result<()> {
    let (edge, mut is_covered) = (&settings.edge, false);
    for CertificateFiles { chain, key } in edge.certificates.iter().chain(&settings.api.certificate) {
        let (certificate, file) = (tls::read_certificate(chain, key)?, chain.display());
        let leaf = certificate.end_entity_cert()?;
        let (_, parsed) =
            x509_parser::parse_x509_certificate(leaf).context("cannot parse the certificate")?;
        let expiry = Timestamp::from_second(parsed.validity().not_after.timestamp())?;
        ensure!(expiry > Timestamp::now() + EXPIRY_WARNING, "{file} is valid only until {expiry}; renew it");
        let (leaf, name) = (ParsedCertificate::try_from(leaf)?, ServerName::try_from(preview)?);
        is_covered |= rustls::client::verify_server_name(&leaf, &name).is_ok();
    }
    ensure!(
        is_covered || settings.acme.is_some() || edge.domain.is_localhost(),
        "only the local certificate authority covers *.{}; add [[edge.certificates]] or [acme], or have visitors trust `porthole ca`",
        edge.domain
    );
    Ok(())
}
