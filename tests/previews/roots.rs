//! The local root certificates: their name constraints and their rotation.

use std::net::TcpStream;
use std::process::Command;

use porthole_config::sandbox::Driver;
use porthole_runtime::authority::Authority;
use serde_json::Value;

use crate::harness::*;

/// Signs a certificate for each name with the edge's CA key. Returns the names that curl accepts under `roots`.
fn forgeable<'a>(world: &World, roots: &str, names: &[&'a str]) -> Vec<&'a str> {
    let kept: Value = serde_json::from_str(&world.read("state/edge/certificates.json")).unwrap();
    let key = serde_json::from_value(kept["authority"]["key"].clone()).unwrap();
    // The forged certificates name the first certificate in `roots` as their issuer.
    let stolen = Authority { certificate: world.read(roots), key };
    let is_accepted = |name: &&str| {
        world.write("forged.pem", &identity(&stolen, name.trim_matches(['[', ']'])).concat());
        let mut server = Command::new("openssl");
        server.args("s_server -www -quiet -accept 127.0.0.1:9443 -cert forged.pem".split(' '));
        let _server = server.current_dir(world.path("")).in_background();
        eventually("the server listens", || TcpStream::connect("127.0.0.1:9443").is_ok());
        let mut curl = world.curl(&format!("https://{name}:9443/")).flags(&format!("--cacert {roots}"));
        let outcome = curl.0.run();
        assert!(outcome.status == 0 || outcome.stderr.contains("subtree violation"), "{name}: {outcome:?}");
        outcome.status == 0
    };
    names.iter().copied().filter(is_accepted).collect()
}

#[test]
fn a_root_is_valid_only_for_its_own_domain() {
    let world = World::start();
    world.web_server(Driver::Process, "");
    world.cli("port web 3000 --domain shop.customer.test").ok();
    world.write("root.pem", &world.cli("ca").ok());
    let names = [
        "a.preview.test",
        "shop.customer.test",
        "bank.test",
        "apreview.test",
        "localhost",
        "127.0.0.1",
        "[::1]",
    ];
    assert_eq!(forgeable(&world, "root.pem", &names), ["a.preview.test"]);
    world.write("shop.pem", &world.cli("ca --domain shop.customer.test").ok());
    assert_eq!(forgeable(&world, "shop.pem", &names), ["shop.customer.test"]);
}

#[test]
fn the_root_follows_the_domain_and_a_restore_does_not_undo_its_rotation() {
    let world = World::start();
    let (web, first) = (world.web_server(Driver::Process, ""), world.read("root.pem"));
    let is_served_under = |roots: &str| {
        world.write("root.pem", roots);
        web.preview("3000").request("/").0.run().status == 0
    };
    let move_to = |settings: &str| {
        world.configure(settings);
        world.cli("reload").ok();
        world.cli("ca").ok()
    };
    assert_eq!(move_to(""), first);
    let second = move_to("domain = 'other.test'");
    assert!(!is_served_under(&first) && is_served_under(&format!("{first}{second}")));
    move_to("");
    assert!(is_served_under(&first));

    ["recovery-key new", "backup saved"].iter().for_each(|command| _ = world.cli(command).ok());
    let new = world.cli("ca rotate").ok();
    assert!(!is_served_under(&first) && is_served_under(&new));
    world.cli("restore saved").ok();
    assert!(!is_served_under(&first) && is_served_under(&new));
}

#[test]
fn the_api_has_its_own_root_which_stays_when_names_are_added() {
    let settings = |names: &str| format!("[api]\nlisten = '0.0.0.0:7070'\nnames = [{names}]");
    let world = World::with_edge(&settings("'api.company.test'"));
    let is_trusted = |host: &str| world.curl(&format!("https://{host}:7070/readyz")).0.run().status == 0;
    let remote_status = || {
        let mut status = world.porthole("status");
        status.env("PORTHOLE_URL", format!("https://{MACHINE}:7070")).env("PORTHOLE_CA", "root.pem");
        status.env("PORTHOLE_API_KEY", world.read("state/control/api-key")).run()
    };
    assert_eq!(forgeable(&world, "root.pem", &["api.company.test", "127.0.0.1"]), [""; 0]);
    let roots = world.read("root.pem");
    world.write("api.pem", &roots[roots.rfind("-----BEGIN").unwrap()..]);
    let constraints =
        shell(&format!("openssl x509 -noout -ext nameConstraints -in {:?}", world.path("api.pem"))).ok();
    for part in
        ["critical", "DNS:api.company.test", "DNS:.localhost", &format!("IP:{MACHINE}/255.255.255.255")]
    {
        assert_contains(&constraints, part);
    }

    shell("ip address add 203.0.113.77/32 dev lo").ok();
    world.configure(&settings("'api.company.test', 'new.company.test'"));
    world.cli("reload").ok();
    let hosts = ["api.company.test", "localhost", "127.0.0.1", "new.company.test"];
    assert_eq!(hosts.map(is_trusted), [true, true, true, false]);
    remote_status().ok();

    let new = world.cli("ca rotate").ok();
    remote_status().refused("set PORTHOLE_CA");
    world.cli("status").ok();
    world.write("root.pem", &new);
    assert_eq!(hosts.map(is_trusted), [true; 4]);
    remote_status().ok();
}
