//! A test's machine and its mock internet: two network namespaces, joined by a veth pair and to nothing else.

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
use parking_lot::Mutex;
use porthole_netd::Namespace;
use porthole_runtime::authority::Authority;

use super::resolver::Resolver;
use super::{Background, Run, eventually, shell};

pub(crate) const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
pub(crate) const API_KEY: &str = "sk-test-4f9a1c7e52b8d306";
/// The API host that README's example calls. The mock internet serves this name.
const README_API: &str = "api.openai.com";

/// The address of most names under `example.test`.
pub(crate) const PUBLIC: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
/// An address on which nothing listens.
pub(crate) const UNUSED_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 11);
/// The address on which a test can start its own servers.
pub(crate) const SERVICES: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 12);
pub(crate) const PUBLIC_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x10);
pub(crate) const PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 10);
pub(crate) const MACHINE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

static PUBLISHED: Mutex<Vec<(String, String)>> = Mutex::new(Vec::new());

/// Moves this thread, and the processes that it later starts, into a new network namespace with only loopback.
pub(crate) fn enter_new_machine() {
    let machine = Namespace::new().expect("whole-system tests need root: run ./dev test");
    rustix::thread::move_into_link_name_space(machine.as_fd(), None).unwrap();
    shell("ip link set lo up").ok();
}

pub(super) fn path_of(namespace: &Namespace) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), namespace.as_fd().as_raw_fd())
}

/// Starts the mock DNS server in this thread's network namespace.
pub(super) fn start_resolver() -> Resolver {
    Resolver::start(UdpSocket::bind("127.0.0.1:53").unwrap(), zone).unwrap()
}

/// The mock internet. It serves HTTP on 80 and 8080, HTTPS on 443 and 8443, HTTPS with an untrusted certificate on 444,
/// a TCP banner on 2222, and a UDP echo on 7777.
pub(crate) struct Internet {
    pub(crate) resolver: Resolver,
    pub(super) outside: Namespace,
    /// The PEM file with the trusted certificate and its key.
    identity: String,
    _hosts: Background,
}

impl Internet {
    /// Starts the servers, and writes their root certificate to `internet-root.pem` in `folder`.
    pub(super) fn start(folder: &Path) -> Self {
        let outside = Namespace::new().unwrap();
        let path = path_of(&outside);
        shell(&format!(
            "ip link add uplink type veth peer name downlink netns {path}
             echo 0 >/proc/sys/net/ipv6/conf/uplink/accept_dad
             ip address add {MACHINE}/24 dev uplink; ip address add 10.9.0.1/24 dev uplink
             ip address add 2001:db8::1/64 dev uplink nodad; ip link set uplink up"
        ))
        .ok();

        let [trusted, untrusted] = ["internet", "untrusted"].map(|name| {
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
            &format!("444:{untrusted}"),
            "2222:banner",
            "7777:udp",
        ];
        let hosts = outside.enter(|| {
            shell(&format!(
                "for host in {PUBLIC} {UNUSED_ADDRESS} {SERVICES} {PRIVATE}; do ip address add $host/24 dev downlink; done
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
        // Chromium aborts its requests when an address appears, and the link-local address comes last.
        let link_local = "ip -6 address show dev uplink scope link -tentative";
        eventually("the uplink has settled", || !shell(link_local).ok().is_empty());
        Self { resolver: start_resolver(), outside, identity: trusted, _hosts: hosts }
    }

    /// Runs `work` in the mock internet's network namespace.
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

    /// Starts a fixture that serves HTTPS on [`SERVICES`], and takes that address and a PEM file as its arguments.
    pub(crate) fn serve_https(&self, server: &mut Command) -> Background {
        self.serve(server.arg(SERVICES.to_string()).arg(&self.identity), 443)
    }

    /// What the fixture on [`SERVICES`] has been asked for.
    pub(crate) fn seen_by_service(&self) -> Vec<String> {
        serde_json::from_value(shell(&format!("curl -sSk https://{SERVICES}/seen")).json()).unwrap()
    }

    /// Every request that the mock internet's HTTP servers have received, as `GET /path`.
    pub(crate) fn requests(&self) -> Vec<String> {
        serde_json::from_value(shell(&format!("curl -sS http://{PUBLIC}/seen")).json()).unwrap()
    }
}

pub(crate) fn fixture(script: &str) -> Command {
    let mut python = Command::new("/usr/bin/python3");
    python.env("API_KEY", API_KEY).arg("-B").arg(format!("{FIXTURES}/{script}"));
    python
}

pub(crate) fn read_fixture(name: &str) -> Vec<u8> {
    fs::read(format!("{FIXTURES}/{name}")).unwrap()
}

/// Adds a TXT record to every test's DNS, so use a name that no other test does.
pub(crate) fn publish_txt(name: &str, text: &str) {
    PUBLISHED.lock().push((name.into(), text.into()));
}

fn zone(name: &str) -> Vec<RData> {
    let published = PUBLISHED.lock().clone().into_iter().filter(|(own, _)| own == name);
    published.map(|(_, text)| RData::TXT(TXT::try_from(text).unwrap())).chain(fixed_records(name)).collect()
}

fn fixed_records(name: &str) -> Vec<RData> {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let at = |address: Ipv4Addr| vec![RData::A(address.into())];
    let text = |length| RData::TXT(TXT::try_from("x".repeat(length)).unwrap());
    match name.strip_suffix(".example.test") {
        Some(
            "npm" | "pypi" | "files" | "git" | "db" | "ssh" | "proxy" | "model" | "auth" | "s3" | "rpc"
            | "registry",
        ) => at(SERVICES),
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

/// Issues a server certificate for `name`. Returns the certificate and its key, in PEM.
pub(crate) fn identity(authority: &Authority, name: &str) -> [String; 2] {
    identity_for(authority, &[name])
}

pub(crate) fn identity_for(authority: &Authority, names: &[&str]) -> [String; 2] {
    let leaf = authority.issue(names.iter().map(ToString::to_string).collect()).unwrap();
    [("CERTIFICATE", leaf.certificate), ("PRIVATE KEY", leaf.key)].map(|(kind, der)| {
        let lines: Vec<_> = der.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
        format!("-----BEGIN {kind}-----\n{}\n-----END {kind}-----\n", lines.join("\n"))
    })
}
