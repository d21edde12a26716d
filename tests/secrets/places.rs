//! Keys in paths, bodies and WebSocket messages, and the shapes of placeholders.

use serde_json::json;

use super::*;

#[test]
fn a_key_goes_into_its_place_in_the_path_and_comes_back_as_the_placeholder() {
    let world = World::start();
    let agent = with_tools(&world, &api_key(&["api"], "path = '/bot{key}/**'"));
    let placeholder = agent.sh("printf $KEY").ok();
    let echoed = agent.sh("curl -sS https://api.example.test/bot$KEY/send/$KEY").json();
    assert_eq!(echoed["target"], format!("/bot{placeholder}/send/{placeholder}"));
    agent.sh("curl -fsS https://api.example.test/files/bot$KEY").ok();
    for path in ["/botown/send", "//botown/send", "/x/../botown/send", "/%62otown/send"] {
        assert_contains(&agent.curl(&format!("--path-as-is https://api.example.test{path}")).ok(), " 403");
    }
    assert_eq!(
        world.internet.requests(),
        [format!("GET /bot{API_KEY}/send/{placeholder}"), format!("GET /files/bot{placeholder}")]
    );
    world.wait_for_log_entry(
        json!({ "path": format!("/bot{placeholder}/send/{placeholder}"), "secrets": ["example"] }),
    );
    world.wait_for_log_entry(json!({ "path": format!("/files/bot{placeholder}"), "secrets": null }));
    assert_nowhere(&agent, API_KEY, &echoed.to_string());
}

#[test]
fn a_key_goes_into_the_named_field_of_a_body_and_no_other() {
    let world = World::start();
    let agent = with_tools(
        &world,
        &(api_key(&["form"], "form = 'secret'") + &api_key(&["json"], "json = '/auth/key'")),
    );
    let placeholder = agent.sh("printf $KEY").ok();
    let post = |host: &str, flags: &str, body: &str| {
        let curl = format!("curl -sS https://{host}.example.test/echo {flags} --data-binary @-");
        agent.exec(&curl).feed(body.replace(['K', 'Q'], &placeholder).as_bytes()).json()
    };
    let json = "-H 'Content-Type: application/json'";
    let multipart = "-H 'Content-Type: multipart/form-data; boundary=b'";
    let parts = |names: [&str; 2], values: [&str; 2]| {
        let part = |index: usize| {
            format!(
                "--b\r\nContent-Disposition: form-data; name={}\r\n\r\n{}\r\n",
                names[index], values[index]
            )
        };
        format!("{}{}--b--\r\n", part(0), part(1))
    };
    // K is the key's place, and Q quotes the placeholder.
    for (host, flags, body) in [
        ("form", "", "note=Q&secret=K&my+secret=Q&a=%20"),
        ("form", "", r#"secret=K&blocks=[{"text": "Q"}]"#),
        ("form", "-H 'Transfer-Encoding: chunked' --http1.1", "%73ecret=K"),
        ("json", json, r#"{ "key": "Q", "auth": {"key":"K", "n": 1.10}, "note": "é Q" }"#),
        ("json", json, r#"{"auth": {"k\u0065y": "K", "key": "K"}}"#),
        ("json", "", r#"{"auth": {"key": "K"}}"#),
        ("json", "-H 'Content-Type: application/octet-stream'", "{Q"),
        ("form", multipart, &parts([r#""note""#, r#""secret""#], ["Q", "K"])),
        ("form", multipart, &parts([r#""note""#, r#""secret"; filename="a""#], ["Q", "Q"])),
    ] {
        let expected = body.replace('Q', &placeholder).replace('K', API_KEY);
        assert_eq!(post(host, flags, body)["sha256"], sha256(&expected), "{body}");
    }
    for (host, flags, body) in [
        ("form", "", "secret=K&secret=own"),
        ("form", multipart, &parts([r#""secret""#, "secret"], ["K", "own"])),
        (
            "form",
            "-H 'Content-Type: multipart/form-data; boundary=b; boundary=c'",
            &parts(["secret"; 2], ["K"; 2]),
        ),
        ("form", "-H 'Content-Encoding: gzip'", "secret=K"),
        ("form", "", r#"{"note": "&secret=Q&"}"#),
        (
            "form",
            "-H 'Content-Type: application/x-www-form-urlencoded' -H 'Content-Type: text/plain'",
            "secret=K",
        ),
        ("json", json, r#"{"auth": {"key": "own"}}"#),
        ("json", json, r#"{"auth": {"key": "own"},}"#),
        ("json", "-H 'Content-Type: text/plain'", r#"{"auth": {"key": "own"}}"#),
    ] {
        assert_eq!(post(host, flags, body)["code"], "egress_denied", "{body}");
    }
    assert_nowhere(&agent, API_KEY, "");
}

#[test]
fn a_key_goes_into_a_websockets_handshake_and_the_named_field_of_its_messages() {
    let world = World::start();
    let agent = with_tools(&world, &(api_key(&["api"], "message = '/token'") + &api_key(&["api"], "")));
    let mut client = start_script(&agent, "/opt/tools/venv/bin/python -uc", "websocket_client.py");
    let (placeholder, masked) = (agent.sh("printf $KEY").ok(), "*".repeat(API_KEY.len()));
    assert_eq!(client.line_with(""), format!("realtime, key.{masked}"));
    for _fragmented in [false, true] {
        assert_eq!(client.line_with(""), format!(r#"{{"token": "{masked}", "say": "{placeholder}"}}"#));
    }
    assert_eq!(
        [client.line_with(""), client.line_with("")],
        [placeholder.clone(), format!("b'{placeholder}'")]
    );
    assert_not_in_memory(&agent, API_KEY, &masked);
    client.type_line("own");
    assert_eq!(client.line_with(""), "closed");
}

#[test]
fn a_websocket_that_has_an_injection_ends_with_its_secret() {
    let world = World::start();
    let agent = with_tools(&world, &(api_key(&["api"], "message = '/token'") + &api_key(&["api"], "")));
    let placeholder = agent.sh("printf $KEY").ok();
    for revoke in [&(|| world.apply(&format!("{ALLOW}{}", api_key(&["api"], "")))) as &dyn Fn(), &|| {
        drop(world.cli("secret pin example other.test").ok())
    }] {
        world.apply(&format!("{ALLOW}{}{}", api_key(&["api"], "message = '/token'"), api_key(&["api"], "")));
        let mut client = start_script(&agent, "/opt/tools/venv/bin/python -uc", "websocket_client.py");
        client.line_with("b'");
        revoke();
        client.type_line(&placeholder);
        assert_eq!(client.line_with(""), "closed");
    }
}

#[test]
fn a_placeholder_takes_its_shape_and_its_variable_cannot_be_set() {
    let world = World::start();
    let agent = with_tools(
        &world,
        &format!("{}placeholder = '123:AA*{{33}}'", api_key(&["api"], "path = '/bot{key}/**'")),
    );
    agent
        .sh("echo $KEY | grep -Ex '123:AA[0-9a-f]{33}' && curl -fsS https://api.example.test/bot$KEY/getMe")
        .ok();
    assert_eq!(world.internet.requests(), [format!("GET /bot{API_KEY}/getMe")]);
    for command in ["sandbox set agent", "sandbox create other --policy test"] {
        world
            .cli(&format!("{command} --env KEY=mine"))
            .refused("KEY holds the placeholder of the injection at policy.toml:");
    }
    world.create("plain", Driver::Process, "--env KEY=mine", "");
    world.cli("sandbox set plain --policy test").refused("KEY holds the placeholder");
}

#[test]
fn a_vms_memory_holds_no_key_and_no_issued_token() {
    let world = World::start();
    let _apis = apis(&world);
    world.set_secret("example", API_KEY);
    let injections = [
        api_key(&["path"], "path = '/{key}'"),
        api_key(&["json"], "json = '/key'"),
        api_key(&["auth"], "form = 'client_secret'"),
    ];
    world.apply(&format!("{ALLOW}{}", injections.concat()));
    let agent = world.create("agent", *VM, "--policy test", "");
    let output = agent
        .sh(r#"set -e; curl -fsS https://path.example.test/$KEY; curl -fsS https://json.example.test/ --json "{\"key\":\"$KEY\"}"
            curl -fsSi https://auth.example.test/token -d "grant_type=client_credentials&client_secret=$KEY"
            grep -q '^@cert-authority' /etc/ssh/ssh_known_hosts2"#)
        .ok();
    for secret in [API_KEY, grants()["tokens"][0].as_str().unwrap()] {
        assert!(!output.contains(secret));
        assert_not_in_memory(&agent, secret, "porthole-sealed-");
    }
}

#[test]
fn plugin_test_shows_paths_bodies_responses_and_messages() {
    let world = World::new();
    let test = |config: &str, flags: &[&str]| {
        let mut command = world.porthole("plugin test api-key --secret key=sample --config");
        command.arg(format!("{{ {config} }}")).args(flags).run().ok()
    };
    assert_contains(
        &test("path = '/{key}'", &["--url", "https://a.test/porthole-placeholder-sample"]),
        "GET /sample",
    );
    assert_contains(
        &test("message = '/k'", &["--message", r#"{"k":"porthole-placeholder-sample"}"#]),
        r#"{"k":"sample"}"#,
    );
    world.write("request", "secret=porthole-placeholder-sample");
    world.write("response", r#"{"refresh_token":"new"}"#);
    let flags = "--url https://a.test/token -X POST -H content-type:application/x-www-form-urlencoded --body request \
        --response-body response --response-header set-cookie:id=1";
    let sign_in = || test("form = 'secret'", &Vec::from_iter(flags.split_whitespace()));
    let output = sign_in();
    assert_contains(&output, "id=porthole-sealed-");
    let sealed = output.split(['"', '\\']).find(|part| part.starts_with("porthole-sealed-")).unwrap();
    world.write("request", &format!("secret=porthole-placeholder-sample&refresh_token={sealed}"));
    assert_contains(&sign_in(), "secret=sample&refresh_token=new");
}

/// `porthole plugin test` of `api-key`, whose upstream responds with `response`.
fn respond(world: &World, request: &str, response: &[u8]) -> Outcome {
    std::fs::write(world.path("response"), response).unwrap();
    let mut command = world
        .porthole(&format!("plugin test api-key --secret key=sample --response-body response {request}"));
    command.run()
}

#[test]
fn a_token_response_that_cannot_be_sealed_is_withheld() {
    let world = World::new();
    let utf16 = Vec::from_iter(r#"{"access_token":"abc"}"#.encode_utf16().flat_map(u16::to_le_bytes));
    let padded = format!(r#"{{"access_token":"abc","state":"{}"}}"#, "a".repeat(2 << 20));
    for (request, response) in [
        ("-X POST --url https://a.test/token", &b"<OAuth><access_token>abc</access_token></OAuth>"[..]),
        ("-X POST --url https://a.test/token", b"access_token: abc"),
        (
            "-X POST --url https://a.test/token --response-header content-type:application/msgpack",
            b"\x81\xacaccess_token\xa3abc",
        ),
        ("-X POST --url https://a.test/token --response-header content-type:text/event-stream", b"data: abc"),
        ("-X POST --url https://a.test/token", &utf16),
        ("--url https://a.test/token?callback=f", br#"f({"token":"abc"})"#),
        ("--url https://a.test/token?scope=a --response-header content-encoding:gzip", b"abc"),
        ("--url https://a.test/token?scope=a", padded.as_bytes()),
    ] {
        respond(&world, request, response).refused("a token response is");
    }
    for (request, response) in [
        ("--url https://a.test/files/token", "Put the access_token here."),
        ("-X POST --url https://a.test/login", "<p>Welcome</p>"),
    ] {
        assert_contains(&respond(&world, request, response.as_bytes()).ok(), response);
    }
}
