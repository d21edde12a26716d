//! Common clients trust the gateway with no set-up.

use std::process::Command;

use porthole_config::sandbox::Driver;
use serde_json::json;

use super::*;

const URL: &str = "https://npm.example.test/respond";

/// Runs each `(script, expected)` in a sandbox. Asserts that the script prints `expected`, and that the gateway
/// inspected its TLS.
fn assert_trusted_by(clients: &[(&str, &str)]) {
    let world = World::start();
    let mut server = fixture("registry.py");
    server.arg(format!("{SERVICES}:443:{}", world.path("internet.pem").display()));
    let _server = world.internet.serve(&mut server, 443);
    world.apply("[[allow]]\nhosts = ['npm.example.test', 'files.example.test']");
    let agent = world.create(
        "agent",
        Driver::Process,
        &format!("--policy test --mount {}:/opt/tools:ro", tools()),
        "",
    );
    let path = "PATH=/opt/tools/venv/bin:/opt/tools/node/bin:$PATH:/opt/tools/runtimes/bin";
    for (script, expected) in clients {
        let outcome = agent.sh(&format!("{path}; cd $(mktemp -d); {}", script.replace("URL", URL)));
        assert!(outcome.stdout.contains(expected), "{script}: {outcome:#?}");
    }
    world.wait_for_log_entry(json!({ "protocol": "https", "verdict": "allowed" }));
    assert!(world.log("--verdict allowed").iter().all(|entry| entry["protocol"] != "tls"));
}

#[test]
fn chromium_trusts_the_gateway_by_its_database_and_by_its_policy() {
    let flags = "--no-sandbox --disable-gpu --disable-background-networking --disable-component-update --dump-dom URL";
    assert_trusted_by(&[
        (&format!("chromium-headless-shell {flags}"), "as asked"),
        (&format!("HOME=$PWD chromium --headless {flags}"), "as asked"),
    ]);
}

#[test]
fn an_empty_nss_database_gains_the_root_and_one_with_certificates_is_kept() {
    let world = World::start();
    let agent = world.agent_with_policy("");
    agent.exec("cat >own.pem").feed(world.read("untrusted-root.pem").as_bytes()).ok();
    let certutil = "certutil -d sql:.pki/nssdb";
    for (add, expected) in
        [("true".into(), "Porthole"), (format!("{certutil} -A -n own -t C,, -i own.pem"), "own")]
    {
        agent.sh(&format!("rm .pki/nssdb/*; {certutil} -N --empty-password; {add}")).ok();
        agent.act("stop");
        assert_contains(&agent.sh(&format!("{certutil} -L -X | grep C,,")).ok(), expected);
    }
}

#[test]
fn the_usual_libraries_of_python_and_node_trust_the_gateway() {
    assert_trusted_by(&[
        ("python -c 'import requests; print(requests.get(\"URL\").text)'", "as asked"),
        ("python -c 'import httpx; print(httpx.get(\"URL\").text)'", "as asked"),
        ("python -c 'import urllib3; print(urllib3.request(\"GET\", \"URL\").data)'", "as asked"),
        (
            "env -i /usr/bin/python3 -c 'import urllib.request as r; print(r.urlopen(\"URL\").read())'",
            "as asked",
        ),
        ("node -e 'fetch(\"URL\").then((answer) => answer.text()).then(console.log)'", "as asked"),
        ("node -e 'https.get(\"URL\", (answer) => answer.pipe(process.stdout))'", "as asked"),
    ]);
}

#[test]
fn slow_other_runtimes_trust_the_gateway() {
    let fetch = "'console.log(await (await fetch(\"URL\")).text())'";
    assert_trusted_by(&[
        (&format!("deno eval {fetch}"), "as asked"),
        (&format!("bun -e {fetch}"), "as asked"),
        (
            "uv pip install -q tiny --python /usr/bin/python3 --default-index https://npm.example.test/simple --target . && ls",
            "tiny.py",
        ),
        ("GOSUMDB=off GOPROXY=https://npm.example.test/go go list -m -versions example.test/tiny", "v1.0.0"),
        ("cargo search tiny --index sparse+https://npm.example.test/cargo/", "tiny = \"1.0.0\""),
    ]);
}

#[test]
fn a_vm_adds_the_root_to_its_images_own_stores_once() {
    let world = World::start();
    world.apply("[[allow]]\nhosts = ['www.example.test']");
    let vm = world.create("vm", Driver::Qemu, "--policy test", "");
    let store = "/etc/ssl/certs/ca-certificates.crt";
    vm.exec(&format!("mkdir /etc/sudoers.d; rm {store}; cat >{store}"))
        .feed(world.read("untrusted-root.pem").as_bytes())
        .ok();
    for _ in 0..2 {
        vm.act("stop");
        assert_eq!(vm.sh(&format!("grep -c BEGIN {store}")).ok(), "2\n");
    }
    // Verify first with only the bundle, then with only OpenSSL's hashed certificate folder.
    for roots in ["--capath /none", "--cacert /tmp/other.pem --capath /etc/ssl/certs"] {
        let script = format!(
            "sed '/END/q' {store} >/tmp/other.pem; env -i /usr/bin/curl -sS {roots} https://www.example.test/respond"
        );
        assert_eq!(vm.sh(&script).ok(), "as asked");
    }
    assert_contains(&vm.sh("cat /usr/local/share/ca-certificates/porthole.crt").ok(), "BEGIN CERTIFICATE");
    let sudoers = vm.sh("cat /etc/sudoers.d/porthole").ok();
    assert_contains(&sudoers, " NODE_EXTRA_CA_CERTS ");
    Command::new("visudo").args(["--check", "--file", "-"]).feed(sudoers.as_bytes()).ok();
}

#[test]
fn git_uses_http_1_1_unless_it_is_told_otherwise() {
    let world = World::start();
    let agent = world.agent_with_policy("");
    assert_eq!(agent.sh("git config http.version").ok(), "HTTP/1.1\n");
    assert_eq!(agent.sh("git -c http.version=HTTP/2 config http.version").ok(), "HTTP/2\n");
}
