//! Client certificates, against a server that requires one and has a self-signed certificate.

use serde_json::json;

use super::*;

const PRESENT: &str = "[[inject]]\nhosts = ['rpc.example.test']\nclient_certificate = 'bank'\n";
const URL: &str = "https://rpc.example.test/client";

/// Also writes the identities `alice.pem` and `bob.pem`, which the server accepts.
fn start_bank(world: &mut World) -> Background {
    world.sh("make() { openssl req -x509 -newkey $2 -nodes -subj /CN=$1 -keyout $1.key -out $1.crt $3 2>/dev/null; cat $1.crt $1.key >$1.pem; }
        make alice rsa:2048; make bob ed25519; make bank rsa:2048 '-addext subjectAltName=DNS:rpc.example.test'
        cat alice.crt bob.crt >clients.pem; cat bank.crt >>internet-root.pem");
    world.up();
    let mut server = fixture("app.py");
    server
        .arg(format!("{SERVICES}:443:bank.pem"))
        .env("CLIENT_ROOTS", "clients.pem")
        .current_dir(world.path(""));
    world.internet.serve(&mut server, 443)
}

#[test]
fn the_gateway_presents_a_certificate_that_the_guest_never_holds() {
    let mut world = World::new();
    let _bank = start_bank(&mut world);
    world.set_secret("bank", &world.read("alice.pem"));
    let agent = with_tools(&world, PRESENT);
    let script = format!("import urllib.request as web; print(web.urlopen('{URL}').read()); input()");
    let client = agent.python(&script).in_background();
    assert_eq!(client.line_with(""), "b'alice'");
    assert_not_in_memory(&agent, world.read("alice.key").lines().nth(5).unwrap(), "b'alice'");
    world.wait_for_log_entry(json!({ "path": "/client", "secrets": ["bank"] }));

    // Neither a pooled connection nor a TLS session carries the old identity on.
    world.set_secret("bank", &world.read("bob.pem"));
    assert_eq!(agent.curl(URL).ok(), "bob 200");
    world.set_secret("theirs", &world.read("alice.pem"));
    assert_eq!(
        world.create("other", Driver::Process, "--policy test --secret bank=theirs", "").curl(URL).ok(),
        "alice 200"
    );
    world.apply(&format!("{ALLOW}{PRESENT}paths = ['/client']\nbudget = {{ requests = 1, per = '1h' }}"));
    assert_eq!(agent.curl(URL).ok(), "bob 200");
    assert_contains(&agent.curl(URL).ok(), " 429");
    assert_contains(
        &agent.curl("https://rpc.example.test/echo").ok(),
        "the server asked for a client certificate",
    );

    world.apply(&format!("{ALLOW}{PRESENT}"));
    world.cli("secret pin bank other.test").ok();
    assert_contains(&agent.curl(URL).ok(), "pinned");
}

#[test]
fn an_identity_works_however_it_was_saved_or_the_error_says_what_is_wrong() {
    let mut world = World::new();
    let _bank = start_bank(&mut world);
    let agent = with_tools(&world, PRESENT);
    assert_contains(&agent.curl(URL).ok(), "the secret `bank` is not set");
    let call = |script: &str| {
        world.porthole("secret set bank").feed(world.sh(script).as_bytes()).ok();
        agent.curl(URL).ok()
    };
    for script in [
        "cat alice.key alice.crt",
        "sed 's/$/\\r/' alice.pem",
        "printf '\\357\\273\\277'; cat alice.pem",
        "sed 's/^/  /; s/$/ /' alice.pem",
        "openssl x509 -text -in alice.crt; openssl rsa -traditional -in alice.key",
    ] {
        assert_eq!(call(script), "alice 200", "{script}");
    }
    for (script, reason) in [
        ("cat alice.crt", "has no unencrypted private key"),
        (
            "cat alice.crt; openssl pkey -in alice.key -aes128 -passout pass:test",
            "has no unencrypted private key",
        ),
        ("cat alice.key", "has no certificate"),
        ("cat bob.crt alice.key", "is not that of its first certificate"),
    ] {
        assert_contains(&call(script), reason);
    }
}
