//! A test's own machine and internet: two network namespaces, joined by a veth pair and to nothing else.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use porthole_netd::Namespace;
use porthole_wire::authority::Authority;

use super::resolver::Resolver;
use super::{Background, Run, shell};

pub(crate) const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
pub(crate) const API_KEY: &str = "sk-test-4f9a1c7e52b8d306";

/// Where `*.example.test` lives.
pub(crate) const PUBLIC: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
/// A host on which nothing listens.
pub(crate) const BYSTANDER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 11);
const PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 10);
const MACHINE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

/// Moves this thread, and all that it starts from now on, to a machine that has only loopback.
pub(crate) fn enter_new_machine() {
    let machine = Namespace::new().expect("whole-system tests need root: run ./dev test");
    rustix::thread::move_into_link_name_space(machine.as_fd(), None).unwrap();
    shell("ip link set lo up").ok();
}

/// The hosts serve HTTP on 80 and 8080, HTTPS on 443 and 8443, HTTPS with a certificate that nobody
/// trusts on 444, and a banner on 2222.
pub(crate) struct Internet {
    pub(crate) resolver: Resolver,
    _hosts: Background,
}

impl Internet {
    /// Writes the root of the hosts' certificate to `internet-root.pem` in `folder`.
    pub(super) fn start(folder: &Path) -> Self {
        let outside = Namespace::new().unwrap();
        let path = format!("/proc/{}/fd/{}", std::process::id(), outside.as_fd().as_raw_fd());
        shell(&format!(
            "ip link add uplink type veth peer name downlink netns {path}
             ip address add {MACHINE}/24 dev uplink; ip address add 10.9.0.1/24 dev uplink; ip link set uplink up"
        ))
        .ok();

        let [trusted, stranger] = ["internet", "stranger"].map(|name| {
            let authority = Authority::generate(name).unwrap();
            fs::write(folder.join(format!("{name}-root.pem")), &authority.certificate).unwrap();
            fs::write(folder.join(format!("{name}.pem")), identity(&authority, "*.example.test").concat())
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
        ];
        let hosts = outside.enter(|| {
            shell(&format!("for host in {PUBLIC} {BYSTANDER} {PRIVATE}; do ip address add $host/24 dev downlink; done; ip link set downlink up")).ok();
            let mut app = Command::new("/usr/bin/python3");
            app.arg(format!("{FIXTURES}/app.py")).args(listeners.map(|listener| format!("{PUBLIC}:{listener}")));
            Ok(app.arg(format!("{PRIVATE}:80")).env("API_KEY", API_KEY).in_background())
        });
        let hosts = hosts.unwrap();
        hosts.line_with("listening");
        Self {
            resolver: Resolver::start(UdpSocket::bind("127.0.0.1:53").unwrap(), zone).unwrap(),
            _hosts: hosts,
        }
    }

    /// Every request that its hosts have had, as `GET /path`.
    pub(crate) fn requests(&self) -> Vec<String> {
        serde_json::from_value(shell(&format!("curl -sS http://{PUBLIC}/seen")).json()).unwrap()
    }
}

fn zone(name: &str) -> Option<Ipv4Addr> {
    match name {
        "private.test" => Some(PRIVATE),
        "machine.test" => Some(MACHINE),
        "loopback.test" => Some(Ipv4Addr::LOCALHOST),
        _ if name.ends_with(".preview.test") || name.ends_with(".customer.test") => Some(Ipv4Addr::LOCALHOST),
        _ => name.ends_with(".example.test").then_some(PUBLIC),
    }
}

/// A server's certificate and key, in PEM.
pub(crate) fn identity(authority: &Authority, name: &str) -> [String; 2] {
    let leaf = authority.issue(vec![name.into()]).unwrap();
    [("CERTIFICATE", leaf.certificate), ("PRIVATE KEY", leaf.key)].map(|(kind, der)| {
        let lines: Vec<_> = der.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
        format!("-----BEGIN {kind}-----\n{}\n-----END {kind}-----\n", lines.join("\n"))
    })
}
