//! Certificates from files and from ACME, and custom domains.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jiff::Timestamp;
use porthole_runtime::authority::Authority;

use crate::harness::*;

const CUSTOM: &str = "https://shop.customer.test:8443";

fn verifies(mut request: Curl) -> bool {
    request.0.run().status == 0
}

#[test]
fn certificate_files_are_read_again_when_they_change_and_a_broken_pair_changes_nothing() {
    let mut world = World::new();
    let authority = Authority::generate("the operator's").unwrap();
    let [[first_chain, first_key], [second_chain, second_key]] =
        [(); 2].map(|()| identity(&authority, "*.preview.test"));
    world.write("chain.pem", &first_chain);
    world.write("key.pem", &second_key);
    fs::set_permissions(world.path("key.pem"), Permissions::from_mode(0o600)).unwrap();
    world.configure("[[edge.certificates]]\nchain = 'chain.pem'\nkey = 'key.pem'");
    world.cli("up --config porthole.toml").refused("cannot use the certificate");

    world.write("key.pem", &first_key);
    world.up();
    world.write("root.pem", &authority.certificate);
    let preview = world.app("app").preview("3000");
    let (mut socket, first) = (preview.socket(), serial("a.preview.test"));

    world.write("chain.pem", &second_chain);
    eventually("the mismatch is reported", || world.read("log").contains("the certificate in use stays"));
    assert_eq!(serial("a.preview.test"), first);
    world.write("key.pem", &second_key);
    eventually("the new one is shown", || serial("a.preview.test") != first);
    preview.get("/").ok();
    assert!(echoes(&mut socket));
}

#[test]
fn a_custom_domain_routes_to_one_port_and_shares_its_access_rules() {
    let world = World::start();
    let app = world.app("app");
    world.create("other", Default::default(), "", "");
    let custom = Preview { origin: CUSTOM.into(), ..app.preview("3000 8080") };
    world.write("root.pem", &world.cli("ca --domain shop.customer.test").ok());
    assert!(!verifies(custom.request("/")));

    world.cli("port app 3000 --domain Shop.Customer.test --host public").ok();
    custom.anonymous("/").send().assert_refused(401, "token_missing");
    assert_eq!(seen_header(&custom.get("/").json(), "host"), [custom.authority()]);
    let opened = custom.anonymous(&format!("/a?porthole_token={}", custom.token)).navigated().send();
    assert_eq!(opened.header("location"), [format!("{CUSTOM}/a")]);

    for taken in ["other 3000", "app 8080"] {
        world.cli(&format!("port {taken} --domain shop.customer.test")).refused("already leads to another");
    }
    world.cli("port other 3000 --domain 3000-x.preview.test").refused("belong to previews");
    let many = String::from_iter((0..1000).map(|number| format!(" --domain n{number}.customer.test")));
    world.cli(&format!("port app 8080{many}")).refused("can have 1000 domains");
    let mut socket = custom.socket();
    world.cli("port app 3000 --remove-domain shop.customer.test").ok();
    assert!(!echoes(&mut socket));
    custom.request("/").flags("-k").send().assert_refused(404, "sandbox_not_found");

    world.cli("port other 3000 --domain shop.customer.test").ok();
    custom.get("/").assert_refused(403, "forbidden");
    world.sandbox("other").act("delete");
    world.cli("port app 3000 --domain shop.customer.test").ok();
}

#[test]
fn acme_issues_wildcard_and_custom_domain_certificates_that_survive_restarts() {
    let mut world = World::new();
    // A recent Pebble suggests renewing a certificate of one day at once.
    let pebble = Pebble::serve(&mut world, 90 * 86_400, DNS_HOOK);
    let app = world.app("app");
    let preview = app.preview("3000");
    eventually("the wildcard is shown", || verifies(preview.request("/")));
    assert_ne!(
        shell("busybox nslookup -type=txt _acme-challenge.preview.test 127.0.0.1:8053 | grep text").status,
        0,
        "the record is cleared"
    );

    app.act("pause");
    world.cli("port app 3000 --domain shop.customer.test").ok();
    let custom = Preview { origin: CUSTOM.into(), ..preview.clone() };
    eventually("the customer's is shown", || verifies(custom.anonymous("/")));
    app.assert_is("paused", 0);
    custom.get("/").ok();

    let serials = || ["a.preview.test", "shop.customer.test"].map(serial);
    let before = serials();
    fs::remove_file(pebble.hook_folder.path().join("hook")).unwrap();
    world.kill("control");
    world.kill("edge");
    assert_eq!(serials(), before);
    let listed = world.cli("certificates --json").json();
    assert!(
        listed
            .as_array()
            .unwrap()
            .iter()
            .all(|status| status["expires_at"].is_string() && status["failure"].is_null()),
        "{listed}"
    );
    assert_eq!([&listed[0]["name"], &listed[1]["name"]], ["*.preview.test", "shop.customer.test"]);
}

#[test]
fn acme_renews() {
    let mut world = World::new();
    let _pebble = Pebble::serve(&mut world, 21, DNS_HOOK);
    let is_from_pebble = || verifies(world.curl("https://1-a.preview.test:8443/"));
    eventually("there is a first certificate", is_from_pebble);
    let first = serial("a.preview.test");
    eventually("there is a second", || serial("a.preview.test") != first && is_from_pebble());
}

#[test]
fn acme_renews_early_when_the_authority_asks_and_names_the_replaced_certificate() {
    let mut world = World::new();
    world.write("window", r#"{"start": "2020-01-01T00:00:00Z", "end": "2020-01-02T00:00:00Z"}"#);
    let _pebble = Pebble::serve_behind_front(&mut world);
    let requests = || Vec::from_iter(world.read("acme-requests").lines().map(String::from));
    eventually("the first certificate is polled", || requests().len() >= 2);
    let (first, id) = (serial("a.preview.test"), requests()[1].strip_prefix("poll ").unwrap().to_owned());
    let polled = BASE64_URL_SAFE_NO_PAD.decode(id.split_once('.').unwrap().1).unwrap();
    let polled = String::from_iter(polled.iter().map(|byte| format!("{byte:02X}")));
    assert!(polled.ends_with(first.trim().trim_start_matches("serial=")), "{polled} {first}");

    // Only the control that ordered a certificate keeps it for an hour.
    world.kill("control");
    eventually("the second certificate is polled", || requests().len() >= 5);
    assert_eq!(requests()[2..4], [format!("poll {id}"), format!("order *.preview.test {id}")]);
    let second = serial("a.preview.test");
    assert_ne!(second, first);

    // An authority that cannot find the replaced certificate still gets an order.
    world.write("forgetful", "");
    world.kill("control");
    eventually("there is a third certificate", || serial("a.preview.test") != second);
}

#[test]
fn acme_waits_for_retry_after_until_a_reload() {
    let mut world = World::new();
    world.write("refusal", "429 7200");
    let _pebble = Pebble::serve_behind_front(&mut world);
    let minutes_to_wait = |index: usize| {
        let failure = || world.cli("certificates --json").json()[index]["failure"].as_str().map(String::from);
        eventually("the order has failed", || failure().is_some());
        let failure = failure().unwrap();
        let next: Timestamp =
            failure.split_once("next attempt at ").unwrap().1.trim_end_matches(')').parse().unwrap();
        next.duration_since(Timestamp::now()).as_mins()
    };
    assert!((115..=120).contains(&minutes_to_wait(0)));

    // One name's rate limit does not hold up another name.
    world.write("refusal", "503 18000");
    world.create("app", Default::default(), "", "");
    world.cli("port app 3000 --domain shop.customer.test").ok();
    assert!((295..=300).contains(&minutes_to_wait(1)));
    assert_eq!(world.read("acme-requests"), "order *.preview.test new\norder shop.customer.test new\n");

    fs::remove_file(world.path("refusal")).unwrap();
    world.cli("reload").ok();
    eventually("the wildcard is shown", || verifies(world.curl("https://1-a.preview.test:8443/")));
}

#[test]
fn an_acme_failure_is_reported_and_previews_still_work() {
    for (hook, reason) in
        [("echo no such zone >&2; exit 1", "no such zone"), ("true", "could not validate the name")]
    {
        let mut world = World::new();
        let _pebble = Pebble::serve(&mut world, 86_400, hook);
        eventually("the failure is shown", || world.cli("certificates").ok().contains(reason));
        world.write("root.pem", &world.cli("ca").ok());
        world.app("app").preview("3000").get("/").ok();
    }
}
