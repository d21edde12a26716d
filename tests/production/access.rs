//! API keys, their roles and their tenants.

use std::io::{Read, Write};
use std::net::TcpStream;

use porthole_runtime::authority::Authority;

use super::*;

#[test]
fn each_route_admits_exactly_the_expected_key_roles() {
    const IN_GUEST: [&str; 4] = ["/files", "/processes", "/output", "/refused-changes"];
    let world = World::start();
    let keys =
        ["r --role read-only", "s --role sandboxes", "p --role policy", "t --role admin --for-tenant acme"];
    let keys = keys.map(|flags| (&flags[..1], ApiKey::new(&world, flags)));
    let description: Value = serde_json::from_str(include_str!("../../control/openapi.json")).unwrap();
    for (path, methods) in description["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let starts = |starts: &[&str]| {
                starts.iter().any(|start| path.trim_start_matches("/v1").starts_with(start))
            };
            let expected = match method.as_str() {
                _ if starts(&["/backup", "/hook-secret", "/master-key", "/recovery-key"]) => "",
                _ if starts(&["/keys", "/audit"]) => "t",
                "GET" if starts(&["/metrics", "/stats", "/certificates", "/signing-keys", "/hosts"]) => "rsp",
                _ if IN_GUEST.iter().any(|part| path.contains(part)) => "st",
                _ if path.ends_with("/body") => "pt",
                _ if method == "GET" || path.ends_with("/explain") => "rspt",
                _ if starts(&["/ca", "/ceiling", "/signing-keys", "/hosts", "/tenants"]) => "",
                _ if starts(&["/sandboxes", "/snapshots", "/image"]) => "st",
                _ if starts(&["/quarantine"]) => "spt",
                _ => "pt",
            };
            let admitted =
                keys.iter().filter(|(_, key)| key.call(&method, &path.replace(['{', '}'], "")).status != 403);
            assert_eq!(String::from_iter(admitted.map(|(letter, _)| *letter)), expected, "{method} {path}");
        }
    }
}

#[test]
fn only_the_operator_reaches_the_host() {
    let world = World::with_edge("[api]\nimages = ['/usr/listed']");
    let refusal = "takes an admin key that is not confined";
    let private = "[[allow]]\nhosts = ['private.test']\nprivate = true\n";
    world.apply(private);
    world.create("box", Driver::External, "", "");
    for key in
        ["a --role admin --for-tenant default", "s --role sandboxes"].map(|flags| ApiKey::new(&world, flags))
    {
        for command in
            ["create a --mount /usr:/m", "create a --driver qemu --image /usr", "set box --hook /bin/true"]
        {
            key.cli(&format!("sandbox {command}")).refused(refusal);
        }
        key.cli("sandbox create a --driver external --hook http://127.0.0.1:1/").refused(refusal);
        key.cli("sandbox create a --driver qemu --image /usr/listed").refused("it has no `kernel`");
        key.cli("sandbox set box --policy test").ok();
    }
    let siphon =
        json!({"plugins": [{"plugin": "api-key", "secrets": {"key": "a"}, "config": {"header": "x-key"}}]});
    assert_eq!(
        ApiKey::new(&world, "s2 --role sandboxes")
            .send("PATCH", "/v1/sandboxes/box/ports/80", &siphon.to_string())
            .status,
        403
    );

    let writer = ApiKey::new(&world, "p --role policy");
    let fetching = format!("{INJECTING}\nfetch = ['private.test']\nfetch_private = true");
    let ranges = ["10.9.0.0/24", "127.0.0.1", &MACHINE.to_string()]
        .map(|range| format!("[[allow]]\ncidrs = ['{range}']"));
    for rules in ranges.iter().chain([&fetching, &private.replace("private.test", "machine.test")]) {
        writer.apply("own", rules).refused(refusal);
    }
    writer
        .apply("test", &format!("{private}ports = [22]"))
        .refused("theirs.toml:2: adding or widening a rule");
    writer.apply("test", &format!("{private}[[allow]]\ncidrs = ['{PUBLIC}']")).ok();
    writer.apply("own", "mode = 'audit'\ninclude = ['test']").refused(refusal);
    world.apply(&format!("{private}[[deny]]\nhosts = ['private.test']\nmethods = ['POST']\n{fetching}"));
    writer.apply("test", private).refused(refusal);
    writer
        .cli(&format!("plugin add {}/plugins/dist/api-key.wasm", env!("CARGO_MANIFEST_DIR")))
        .refused(refusal);
    writer.apply("own", "include = ['test']").ok();
    world.cli("policy ceiling own").ok();
    ["own", "test"].into_iter().for_each(|name| writer.apply(name, "").refused("a change of the ceiling"));

    writer.cli("secret set a").ok();
    let put = |body| writer.send("PUT", "/v1/secrets/a", body).status;
    assert_eq!(
        [r#"{"source": {"command": ["id"]}}"#, r#"{"source": {"file": "/etc/passwd"}}"#, r#"{"hosts": []}"#]
            .map(put),
        [403; 3]
    );
}

#[test]
fn a_tenant_sees_and_uses_nothing_of_anothers() {
    let world = World::start();
    let [acme, rival] =
        ["acme", "rival"].map(|name| ApiKey::new(&world, &format!("own --role admin --for-tenant {name}")));
    acme.cli("secret set example").ok();
    acme.apply("agent", INJECTING).ok();
    acme.cli("sandbox create box --policy agent").ok();
    assert_eq!(acme.cli("exec box -- curl -sS https://api.example.test/key").ok(), "accepted");

    for path in ["sandboxes", "policies", "secrets", "usage", "log", "events", "snapshots", "audit"] {
        assert_eq!(rival.call("GET", &format!("/v1/{path}")).ok().trim_matches(['[', ']']), "", "{path}");
    }
    assert_eq!(
        (acme.call("GET", "/v1/log/1/rule").status, rival.call("GET", "/v1/log/1/rule").status),
        (200, 404)
    );
    rival.cli("exec box -- true").refused("there is no sandbox");
    rival.cli("sandbox create box --policy agent").refused("there is no policy");
    for command in [
        "sandbox list --tenant acme",
        "sandbox list --tenant nobody",
        "key create spy --role admin --for-tenant acme",
    ] {
        rival.cli(command).refused("not confined to a tenant");
    }
    rival.apply("agent", INJECTING).ok();
    rival.cli("sandbox create box --policy agent").ok();
    assert_contains(&rival.cli("exec box -- curl -sS https://api.example.test/key").ok(), "plugin_failed");
    assert_eq!(rival.cli("key create sub --role admin --json").json()["tenant"], "rival");
    assert_eq!(names(&rival.cli("tenants --json").json()), ["rival"]);
    rival.cli("key revoke own").ok();

    let tenants = world.cli("tenants --json").json();
    assert_eq!((names(&tenants), &tenants[0]["sandboxes"]), (vec!["acme", "default", "rival"], &json!(1)));
    assert_eq!(tenants[0]["bytes_in"], acme.cli("usage --json").json()[0]["bytes_in"]);
    assert!(tenants[0]["bytes_in"].as_u64() > Some(0) && tenants[1]["bytes_in"] == 0);
    assert_eq!(names(&world.cli("sandbox list --json --tenant acme").json()), ["box"]);
    world.cli("sandbox list --tenant amce").refused("there is no tenant named `amce`");
}

#[test]
fn a_change_is_audited_with_its_key_and_a_revoked_key_is_disconnected() {
    let world = World::start();
    let ci = ApiKey::new(&world, "ci --role sandboxes");
    ci.cli("sandbox create box").ok();
    ci.cli("sandbox pause nothing").refused("there is no sandbox");
    let mut talk = ci.porthole("exec box -- cat").in_background();
    talk.type_line("hello");
    talk.line_with("hello");

    world.cli("key revoke ci").ok();
    assert_eq!(talk.wait(), Some(1));
    ci.cli("sandbox list").refused("does not accept this API key");
    world.cli("key revoke first").refused("control/api-key");
    let audit = world.cli("audit --json").json();
    let told = audit
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| json!([entry["key"], entry["path"], entry["subjects"], entry["status"]]));
    assert_eq!(
        Vec::from_iter(told.take(5)),
        [
            json!(["first", "/v1/keys", ["ci"], 201]),
            json!(["ci", "/v1/sandboxes", ["box"], 201]),
            json!(["ci", "/v1/sandboxes/nothing/state", [], 404]),
            json!(["ci", "/v1/sandboxes/box/exec", [], 200]),
            json!(["first", "/v1/keys/ci", [], 200]),
        ]
    );
    assert_eq!(shell(&format!("grep -rlF {} {}", ci.1, world.path("state/control").display())).status, 1);
}

#[test]
fn a_request_whose_key_is_revoked_before_its_body_arrives_has_no_effect() {
    let world = World::start();
    let (leaked, body) = (ApiKey::new(&world, "leaked --role admin"), r#"{"name": "heir", "role": "admin"}"#);
    let mut call = TcpStream::connect("127.0.0.1:7070").unwrap();
    let head = format!("Host: api\r\nAuthorization: Bearer {}\r\nContent-Length: {}", leaked.1, body.len());
    write!(call, "POST /v1/keys HTTP/1.1\r\n{head}\r\nConnection: close\r\n\r\n").unwrap();
    eventually("the call has begun", || world.cli("audit").ok().contains("leaked  -"));
    world.cli("key revoke leaked").ok();
    let _ = (call.write_all(body.as_bytes()), call.read_to_end(&mut Vec::new()));
    assert_eq!(names(&world.cli("key list --json").json()), ["first"]);
    world
        .porthole("key list")
        .env("PORTHOLE_API_KEY", &leaked.1)
        .run()
        .refused("does not accept this API key");
}

#[test]
fn off_loopback_the_api_speaks_only_tls() {
    let mut world = World::new();
    let authority = Authority::generate("company").unwrap();
    world.write("company.pem", &authority.certificate);
    world.write("api.pem", &identity(&authority, "api.company.test").concat());
    world.configure("[api]\nlisten = '0.0.0.0:7070'\ncertificate = { chain = 'api.pem', key = 'api.pem' }");
    world.up();

    let remote = |roots: &str| {
        let mut status = world.porthole("status");
        status.env("PORTHOLE_URL", format!("https://{MACHINE}:7070")).env("PORTHOLE_CA", roots);
        status.env("PORTHOLE_API_KEY", world.read("state/control/api-key")).run()
    };
    remote("root.pem").ok();
    remote("").refused("set PORTHOLE_CA");
    assert_eq!(
        world.curl("https://api.company.test:7070/readyz").flags("--cacert company.pem").send().ok(),
        "ready\n"
    );
    assert_ne!(world.curl("http://127.0.0.1:7070/readyz").0.run().status, 0);
}
