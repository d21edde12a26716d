//! A test's own machine and internet: two network namespaces, joined by a veth pair and to nothing else.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hickory_proto::rr::RData;
use hickory_proto::rr::rdata::{CNAME, SRV, TXT};
use porthole_netd::Namespace;
use porthole_runtime::authority::Authority;

use super::resolver::Resolver;
use super::{Background, Run, eventually, shell};

pub(crate) const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
pub(crate) const API_KEY: &str = "sk-test-4f9a1c7e52b8d306";
/// The host that the example in README calls. One of the hosts here stands in for it.
const README_API: &str = "api.openai.com";

/// Where `*.example.test` lives.
pub(crate) const PUBLIC: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
/// A host on which nothing listens.
pub(crate) const BYSTANDER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 11);
/// Where a test can start servers of its own.
pub(crate) const SERVICES: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 12);
pub(crate) const PUBLIC_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x10);
pub(crate) const PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 10);
pub(crate) const MACHINE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

/// Moves this thread, and all that it starts from now on, to a machine that has only loopback.
pub(crate) fn enter_new_machine() {
    let machine = Namespace::new().expect("whole-system tests need root: run ./dev test");
    rustix::thread::move_into_link_name_space(machine.as_fd(), None).unwrap();
    shell("ip link set lo up").ok();
}

pub(super) fn path_of(namespace: &Namespace) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), namespace.as_fd().as_raw_fd())
}

/// For the machine that this thread is on.
pub(super) fn start_resolver() -> Resolver {
    Resolver::start(UdpSocket::bind("127.0.0.1:53").unwrap(), zone).unwrap()
}

/// The hosts serve HTTP on 80 and 8080, HTTPS on 443 and 8443, HTTPS with a certificate that nobody
/// trusts on 444, a banner on 2222, and an echo of UDP on 7777.
pub(crate) struct Internet {
    pub(crate) resolver: Resolver,
    pub(super) outside: Namespace,
    _hosts: Background,
}

impl Internet {
    /// Writes the root of the hosts' certificate to `internet-root.pem` in `folder`.
    pub(super) fn start(folder: &Path) -> Self {
        let outside = Namespace::new().unwrap();
        let path = path_of(&outside);
        shell(&format!(
            "ip link add uplink type veth peer name downlink netns {path}
             ip address add {MACHINE}/24 dev uplink; ip address add 10.9.0.1/24 dev uplink
             ip address add 2001:db8::1/64 dev uplink nodad; ip link set uplink up"
        ))
        .ok();

        let [trusted, stranger] = ["internet", "stranger"].map(|name| {
            let authority = Authority::generate(name).unwrap();
            fs::write(folder.join(format!("{name}-root.pem")), &authority.certificate).unwrap();
            fs::write(
                folder.join(format!("{name}.pem")),
                identity_for(&authority, &["*.example.test", README_API, &SERVICES.to_string()]).concat(),
            )
            .unwrap();
            folder.join(format!("{name}.pem")).display().to_string()
        });
        let listeners = [
            "80",
            "8080",
            &format!("443:{trusted}"),
            &format!("8443:{trusted}"),
            &format!("444:{stranger}"),
            "2222:banner",
            "7777:udp",
        ];
        let hosts = outside.enter(|| {
            shell(&format!(
                "for host in {PUBLIC} {BYSTANDER} {SERVICES} {PRIVATE}; do ip address add $host/24 dev downlink; done
                 ip address add {PUBLIC_V6}/64 dev downlink nodad; ip link set downlink up; ip link set lo up"
            ))
            .ok();
            let mut app = fixture("app.py");
            app.args(listeners.map(|listener| format!("{PUBLIC}:{listener}")));
            app.args([format!("{PRIVATE}:80"), format!("{PRIVATE}:7777:udp"), format!("[{PUBLIC_V6}]:80")]);
            Ok(app.in_background())
        });
        let hosts = hosts.unwrap();
        hosts.line_with("listening");
        Self { resolver: start_resolver(), outside, _hosts: hosts }
    }

    /// What `work` starts runs among the hosts.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        self.outside.enter(|| Ok(work())).unwrap()
    }

    /// Starts a server, and waits until it listens on `port` of [`SERVICES`].
    pub(crate) fn serve(&self, server: &mut Command, port: u16) -> Background {
        let mut server = self.enter(|| server.in_background());
        eventually("the server listens", || {
            assert!(!server.has_ended(), "the server has ended");
            std::net::TcpStream::connect((SERVICES, port)).is_ok()
        });
        server
    }

    /// Every request that its hosts have had, as `GET /path`.
    pub(crate) fn requests(&self) -> Vec<String> {
        serde_json::from_value(shell(&format!("curl -sS http://{PUBLIC}/seen")).json()).unwrap()
    }
}

pub(crate) fn fixture(script: &str) -> Command {
    let mut python = Command::new("/usr/bin/python3");
    python.env("API_KEY", API_KEY).arg("-B").arg(format!("{FIXTURES}/{script}"));
    python
}

fn zone(name: &str) -> Vec<RData> {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let at = |address: Ipv4Addr| vec![RData::A(address.into())];
    let text = |length| RData::TXT(TXT::try_from("x".repeat(length)).unwrap());
    match name.strip_suffix(".example.test") {
        Some("npm" | "pypi" | "files" | "git" | "db" | "ssh" | "proxy" | "model" | "auth" | "s3" | "rpc") => {
            at(SERVICES)
        }
        Some("v6") => vec![RData::AAAA(PUBLIC_V6.into())],
        Some("both") => vec![RData::A(PUBLIC.into()), RData::AAAA(PUBLIC_V6.into())],
        Some("mapped") => vec![RData::AAAA(PRIVATE.to_ipv6_mapped().into())],
        Some("_db._tcp.records") => {
            vec![RData::SRV(SRV::new(1, 2, 5432, "db.example.test.".parse().unwrap()))]
        }
        Some("records") => (250..254).map(text).collect(),
        Some("rotating") => {
            let alias = format!("edge{}.cdn.test.", TURN.fetch_add(1, Ordering::Relaxed));
            vec![RData::CNAME(CNAME(alias.parse().unwrap()))]
        }
        Some(_) => at(PUBLIC),
        None if name == "private.test" => at(PRIVATE),
        None if name == "machine.test" => at(MACHINE),
        None if name.ends_with(".cdn.test") || name == README_API => at(PUBLIC),
        None if name == "loopback.test"
            || name.ends_with(".preview.test")
            || name.ends_with(".customer.test") =>
        {
            at(Ipv4Addr::LOCALHOST)
        }
        None => Vec::new(),
    }
}

/// A server's certificate and key, in PEM.
pub(crate) fn identity(authority: &Authority, name: &str) -> [String; 2] {
    identity_for(authority, &[name])
}

fn identity_for(authority: &Authority, names: &[&str]) -> [String; 2] {
    let leaf = authority.issue(names.iter().map(ToString::to_string).collect()).unwrap();
    [("CERTIFICATE", leaf.certificate), ("PRIVATE KEY", leaf.key)].map(|(kind, der)| {
        let lines: Vec<_> = der.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
        format!("-----BEGIN {kind}-----\n{}\n-----END {kind}-----\n", lines.join("\n"))
    })
}
