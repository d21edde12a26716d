//! An ACME server for tests.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use porthole_runtime::authority::Authority;
use serde_json::json;

use super::{Background, Run, World, eventually, fixture, identity, shell};

/// Pebble, Let's Encrypt's test CA, and its mock DNS server.
pub(crate) struct Pebble {
    _servers: Vec<Background>,
    pub(crate) hook_folder: tempfile::TempDir,
}

impl Pebble {
    /// Starts Pebble and Porthole, and makes the test's clients trust Pebble's root.
    pub(crate) fn serve(world: &mut World, lifetime_seconds: u32, hook: &str) -> Self {
        Self::start(world, lifetime_seconds, hook, false)
    }

    /// Like [`Self::serve`], with `acme_front.py` between Porthole and Pebble.
    pub(crate) fn serve_behind_front(world: &mut World) -> Self {
        world.write("acme-requests", "");
        Self::start(world, 86_400, DNS_HOOK, true)
    }

    fn start(world: &mut World, lifetime_seconds: u32, hook: &str, has_front: bool) -> Self {
        let authority = Authority::generate("pebble's own").unwrap();
        world.write("pebble-root.pem", &authority.certificate);
        world.write("pebble.pem", &identity(&authority, "localhost").concat());
        let config = json!({"pebble": {
            "listenAddress": "127.0.0.1:14000", "managementListenAddress": "127.0.0.1:15000", "httpPort": 8080, "tlsPort": 8443,
            "certificate": "pebble.pem", "privateKey": "pebble.pem", "certificateValidityPeriod": lifetime_seconds,
        }});
        world.write("pebble.json", &config.to_string());

        let mut dns = Command::new("pebble-challtestsrv");
        dns.args([
            "-dns01=127.0.0.1:8053",
            "-management=127.0.0.1:8055",
            "-http01=",
            "-https01=",
            "-tlsalpn01=",
            "-defaultIPv6=",
        ]);
        let mut pebble = Command::new("pebble");
        pebble.args(["-config", "pebble.json", "-dnsserver", "127.0.0.1:8053"]).current_dir(world.path(""));
        pebble.envs([("PEBBLE_VA_NOSLEEP", "1"), ("PEBBLE_WFE_NONCEREJECT", "0")]);
        let mut servers = vec![dns.in_background(), pebble.in_background()];
        servers
            .extend(has_front.then(|| fixture("acme_front.py").current_dir(world.path("")).in_background()));
        let directory_port = if has_front { 14001 } else { 14000 };
        for port in [8055, 14000, 15000, directory_port] {
            eventually("pebble listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        }

        // Control runs the hook as a user that cannot enter the test's folder.
        let hook_folder =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
        let path = hook_folder.path().join("hook");
        fs::write(&path, format!("#!/bin/sh\n{hook}\n")).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        let settings = world.read("porthole.toml");
        world.write("porthole.toml", &format!(
            "{settings}\n[acme]\ndirectory = 'https://localhost:{directory_port}/dir'\nemail = 'ops@example.com'\nextra_roots = ['pebble-root.pem']\ndns_hook = {path:?}"
        ));
        world.up();
        world.write(
            "root.pem",
            &world.curl("https://localhost:15000/roots/0").flags("--cacert pebble-root.pem").send().ok(),
        );
        Self { _servers: servers, hook_folder }
    }
}

pub(crate) const DNS_HOOK: &str =
    r#"curl -fsS --noproxy '*' -d "{\"host\": \"$2.\", \"value\": \"$3\"}" http://127.0.0.1:8055/$1-txt"#;

/// The serial number of the certificate that the edge presents for `name`.
pub(crate) fn serial(name: &str) -> String {
    shell(&format!("openssl s_client -connect 127.0.0.1:8443 -servername {name} 2>/dev/null | openssl x509 -noout -serial")).ok()
}
