//! Custom plugins: creating, testing, adding and replacing them, and containing their faults.

#[path = "../../plugins/host/src/tests/wat.rs"]
mod wat;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use self::wat::{EATS_MEMORY, LOOPS, TRAPS, component};
use super::*;

fn add(world: &World, name: &str, wasm: &[u8]) -> Outcome {
    std::fs::write(world.path("plugin.wasm"), wasm).unwrap();
    world.cli(&format!("plugin add plugin.wasm --name {name} --json"))
}

fn inject(host: &str, plugin: &str) -> String {
    format!("[[inject]]\nhosts = ['{host}.example.test']\nplugin = '{plugin}'\n")
}

fn hmac(key: &str, text: &str) -> String {
    shell(&format!("printf '{text}' | openssl dgst -sha256 -r -hmac {key}")).ok()[..64].into()
}

#[test]
fn the_rust_and_python_plugin_templates_sign_requests() {
    let world = World::start();
    let rust = format!("{}/rust_signer.wasm", tools());
    let trial = format!(
        "plugin test {rust} --dir /nowhere --secret key=sample --url https://a.test/x --time 1970-01-01T00:01:00Z"
    );
    assert_contains(&world.cli(&trial).ok(), &format!("x-signature: t=60,s={}", hmac("sample", "GET /x 60")));
    let refused = world.cli(&format!("{trial} -X DELETE"));
    assert_eq!(
        (refused.status, &*refused.stdout),
        (1, "The request is refused: this key is not for deleting\n")
    );
    world.cli(&format!("plugin test {rust}")).refused("it needs a secret");
    world.cli("plugin new state").refused("exists already");

    world.cli(&format!("plugin add {rust}")).ok();
    world.cli(&format!("plugin add {}/python-signer.wasm", tools())).ok();
    let signing =
        |language| inject(language, &format!("{language}-signer")) + "secrets = { key = 'example' }\n";
    let agent = with_tools(&world, &(signing("rust") + &signing("python")));
    for language in ["rust", "python"] {
        let seen = agent.sh(&format!("curl -sS https://{language}.example.test/x")).json();
        let (time, signature) = seen_header(&seen, "x-signature")[0].split_once(",s=").unwrap();
        assert_eq!(signature, hmac(API_KEY, &format!("GET /x {}", &time[2..])), "{language}");
        assert_contains(
            &agent.curl(&format!("-X DELETE https://{language}.example.test/")).ok(),
            "this key is not for deleting",
        );
    }
}

#[test]
fn plugins_run_in_the_order_written() {
    let world = World::start();
    let set = |value: &str| {
        inject("api", "api-key")
            + &format!(
                "secrets = {{ key = 'example' }}\nconfig = {{ header = 'x-key', prefix = '{value}' }}\n"
            )
    };
    let agent = with_tools(&world, &(set("first ") + &set("second ")));
    assert_contains(&agent.curl("https://api.example.test/").ok(), "\"x-key\": [\"second ***");
}

#[test]
fn a_plugin_that_misbehaves_fails_only_its_own_request() {
    let world = World::start();
    add(&world, "junk", b"not wasm").refused("it is not WebAssembly");
    let broken = [
        ("loops", LOOPS, "ran for too long"),
        ("traps", TRAPS, "it aborted"),
        ("eats", EATS_MEMORY, "out of bounds"),
    ];
    let injections = broken.map(|(name, body, _)| {
        add(&world, name, &component(body)).ok();
        inject(name, name)
    });
    let agent = with_tools(&world, &(injections.concat() + INJECT));
    for (name, _, reason) in broken {
        assert_contains(&agent.curl(&format!("https://{name}.example.test/never")).ok(), "plugin_failed");
        assert!(
            world
                .read("log")
                .lines()
                .any(|line| line.contains(&format!("plugin={name}")) && line.contains(reason)),
            "{name}"
        );
    }

    let mut looping = agent
        .exec("curl -s --no-progress-meter --parallel --parallel-immediate 'https://loops.example.test/never?[1-40]'")
        .in_background();
    looping.line_with("plugin_failed");
    assert_eq!(agent.curl("https://api.example.test/key").ok(), "accepted 200");
    assert!(!looping.has_ended());
    assert_eq!(world.internet.requests(), ["GET /key"]);
}

#[test]
fn a_plugin_is_replaced_live_unless_its_digest_is_named_and_is_compiled_once() {
    let mut world = World::start();
    let digest = add(&world, "own", &component("")).json()["digest"].clone();
    let agent =
        with_tools(&world, &format!("{}{}digest = {digest}", inject("latest", "own"), inject("kept", "own")));
    let passes = |agent: &Sandbox<'_>| {
        ["latest", "kept"]
            .map(|host| agent.curl(&format!("https://{host}.example.test/")).ok().ends_with(" 200"))
    };
    assert_eq!(passes(&agent), [true, true]);

    add(&world, "own", &component(TRAPS)).ok();
    assert_eq!(passes(&agent), [false, true]);
    add(&world, "own", porthole_plugin_host::shipped("api-key").unwrap())
        .refused("policy.toml:5: plugin `own`: it needs a secret");
    world.cli("plugin delete own").refused("the policy `test` uses");

    let compilations = world.read("log").matches("compiled a plugin").count();
    world.restart_with_gateway("");
    assert_eq!(
        (passes(&world.sandbox("agent")), world.read("log").matches("compiled a plugin").count()),
        ([false, true], compilations)
    );
    assert_eq!(world.cli("plugin list").ok().matches("own ").count(), 2);
    world.apply(ALLOW);
    world.cli("plugin delete own").ok();
    assert_eq!(
        std::fs::read_dir(world.path("state/control/compiled")).unwrap().count(),
        1,
        "that of api-key"
    );
}

#[test]
fn a_preview_plugins_error_masks_the_secrets_of_the_plugins_before_it() {
    let world = World::start();
    let app = world.app("app");
    // These words are part of the error that the second plugin ends with.
    world.set_secret("words", "private key");
    world.set_secret("signing", "no key at all");
    let port = json!({ "plugins": [
        { "plugin": "api-key", "secrets": { "key": "words" }, "config": { "header": "x-key" } },
        { "plugin": "sign-in", "secrets": { "key": "signing" } },
    ] });
    world.api("PATCH", "/v1/sandboxes/app/ports/3000").data(&port.to_string()).send().ok();
    app.preview("3000 --visitor alice").get("/").assert_refused(502, "plugin_failed");
    eventually("the error is logged", || world.read("log").contains("is not a *** in PEM"));
}

#[test]
fn a_preview_plugin_signs_its_visitor_into_the_app() {
    let world = World::start();
    let app = world.app("app");
    shell(&format!("cd {:?}; openssl genpkey -algorithm ed25519 -out key.pem; openssl pkey -in key.pem -pubout -out key.pub", world.path(""))).ok();
    app.exec("cat >key.pub").feed(world.read("key.pub").as_bytes()).ok();
    world.cli("port app 3000 --plugin sign-in --secret key=signing").refused("is not set");
    world.set_secret("signing", &world.read("key.pem"));
    world.cli("port app 3000 --plugin sign-in --secret key=signing").ok();

    let (alice, nameless) = (app.preview("3000 8080 --visitor alice"), app.preview("3000"));
    assert_eq!(alice.get("/account").ok(), "signed in as alice");
    let assertion = seen_header(&alice.get("/").json(), "x-jwt-assertion").concat();
    let claims: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(assertion.split('.').nth(1).unwrap()).unwrap())
            .unwrap();
    assert_eq!(claims["aud"], json!("app"));
    assert_eq!(
        nameless.request("/account").header(&format!("X-JWT-Assertion: {assertion}")).send().status,
        401
    );
    assert_eq!(alice.at(8080).get("/account").status, 401);
    world.kill("edge");
    assert_eq!(alice.get("/account").ok(), "signed in as alice");
    assert_nowhere(&app, world.read("key.pem").lines().nth(1).unwrap(), "");

    world.set_secret("signing", "no key at all");
    app.act("pause");
    alice.get("/account").assert_refused(502, "plugin_failed");
    app.assert_is("paused", 0);
    world.cli("port app 3000 --no-plugins").ok();
    assert_eq!(alice.get("/account").status, 401);
}
