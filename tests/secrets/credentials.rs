//! Which headers may receive a key, and what happens to a guest's own credentials.

use serde_json::{Value, json};

use super::*;

const SWAP: &str = "[[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }\nenv = 'API_KEY'\n";

/// Calls the echo API from the sandbox, and returns the request as the API received it.
fn echo(agent: &Sandbox<'_>, arguments: &str) -> Value {
    agent.sh(&format!("curl -sS https://api.example.test/echo{arguments}")).json()
}

fn last_entry(world: &World) -> Value {
    world.log("").into_iter().rfind(|entry| entry["method"].is_string()).unwrap()
}

#[test]
fn a_placeholder_is_swapped_only_in_headers_that_carry_credentials_and_only_then_is_the_secret_logged() {
    let world = World::start();
    let agent = with_tools(&world, SWAP);
    let is_swapped = |header: &str| {
        let seen = echo(&agent, &format!(" -H \"{header}: $API_KEY\""));
        let is_swapped = seen_header(&seen, header) == ["*".repeat(API_KEY.len())];
        assert_eq!(last_entry(&world)["secrets"], if is_swapped { json!(["example"]) } else { Value::Null });
        is_swapped
    };
    let headers = ["x-api-key", "user-agent", "x-amz-meta-api-key", "x-team"];
    assert_eq!(headers.map(is_swapped), [true, false, false, false]);
    world.apply(&format!("{ALLOW}{SWAP}config = {{ headers = ['X-Team'] }}"));
    assert_eq!(headers.map(is_swapped), [true, false, false, true]);

    world.apply(&format!("{ALLOW}{}", SWAP.replace("'API_KEY'", "['FIRST_KEY', 'API_KEY']")));
    assert!(is_swapped("x-api-key"));
}

#[test]
fn a_guests_own_credentials_never_reach_a_host_that_has_an_injection() {
    let world = World::start();
    let agent = agent(&world);
    let narrowed = format!("{INJECT}paths = ['/key']\nports = [443]");
    let unusual = format!("{SWAP}config = {{ header = 'x-team' }}\npaths = ['/key']");
    for (injection, arguments) in [
        (INJECT, "https://api.example.test/never -H 'X-Api-Key: own'"),
        (INJECT, "'https://api.example.test/never?a=1&%6bey=own'"),
        (INJECT, "'https://api.example.test/never?a=1;access_token=own'"),
        (INJECT, "http://api.example.test/never -H 'Authorization: Bearer own'"),
        (SWAP, "https://api.example.test/never -H 'Authorization: Bearer own'"),
        (SWAP, "https://api.example.test/never -H 'X-Api-Key: own' -H \"X-Api-Key: $API_KEY\""),
        (SWAP, "https://api.example.test/never -H \"Authorization: Bearer own, Bearer $API_KEY\""),
        (SWAP, "https://api.example.test/never -u sk_live_0123456789abcdef:$API_KEY"),
        (SWAP, "https://api.example.test/never -H 'Sec-WebSocket-Protocol: realtime, insecure-api-key.own'"),
        (&narrowed, "https://api.example.test/never -H 'Authorization: Bearer own'"),
        (&narrowed, "http://api.example.test/never -u me:own"),
        (&unusual, "https://api.example.test/never -H 'X-Team: own'"),
    ] {
        world.apply(&format!("{ALLOW}{injection}"));
        let response = agent.curl(arguments).ok();
        assert!(
            response.contains("guest_credentials = [") && response.ends_with(" 403"),
            "{arguments}: {response}"
        );
    }
    assert_eq!(world.internet.requests(), [""; 0]);

    world.apply(&format!("{ALLOW}{INJECT}"));
    assert_eq!(
        agent.curl("-H 'Authorization: Bearer dummy' https://api.example.test/key").ok(),
        "accepted 200"
    );
    let seen = echo(&agent, "?pageToken=2 -H 'Idempotency-Key: 1' -b session=own");
    assert_eq!((seen_header(&seen, "idempotency-key"), seen_header(&seen, "cookie")), (vec!["1"], vec![]));
    assert_contains(last_entry(&world)["reason"].as_str().unwrap(), "its cookies were dropped");
    assert_eq!(agent.curl("-u me:own https://www.example.test/respond").ok(), "as asked 200");
}

#[test]
fn an_injection_can_let_a_guests_own_credentials_pass() {
    let world = World::start();
    let agent = with_tools(&world, &format!("{INJECT}guest_credentials = true"));
    let seen = echo(&agent, "?key=own -H 'Authorization: Bearer session' -b a=b");
    assert_eq!(
        [seen_header(&seen, "authorization"), seen_header(&seen, "cookie")],
        [["Bearer session"], ["a=b"]]
    );
    assert_eq!((&seen["target"], &last_entry(&world)["secrets"]), (&json!("/echo?key=own"), &Value::Null));
    for sent in ["", "-H \"Authorization: Bearer $API_KEY\""] {
        assert_eq!(agent.curl(&format!("{sent} https://api.example.test/key")).ok(), "accepted 200");
    }

    world.apply(&format!("{ALLOW}{INJECT}guest_credentials = ['Key']"));
    assert_eq!(
        agent.curl("-H 'Authorization: Bearer dummy' https://api.example.test/key?key=own").ok(),
        "accepted 200"
    );
    assert_contains(&agent.curl("https://api.example.test/key?token=own").ok(), " 403");
}

#[test]
fn a_request_that_is_signed_with_other_aws_keys_is_not_signed_again() {
    let world = World::start();
    let injection =
        "[[inject]]\nhosts = ['api.example.test']\nplugin = 'aws-sigv4'\nenv = 'AWS_ACCESS_KEY_ID'
        secrets = { access_key_id = 'example', secret_access_key = 'example' }\n";
    let agent = with_tools(&world, injection);
    let signed_by = |id: &str| format!(" --aws-sigv4 aws:amz:eu-west-1:sqs -u {id}:secret");
    let authorization = |id: &str| seen_header(&echo(&agent, &signed_by(id)), "authorization")[0].to_owned();
    assert_contains(&authorization("$AWS_ACCESS_KEY_ID"), "AWS4-HMAC-SHA256 ******");
    assert_eq!(echo(&agent, &signed_by("ASIAASSUMED"))["code"], "egress_denied");

    // With both settings the plugin signs unsigned requests, and must not mistake these requests for unsigned.
    let own =
        "X-Amz-Credential=$AWS_ACCESS_KEY_ID/20270101/eu-west-1/sqs/aws4_request&X-Amz-SignedHeaders=host";
    for (service, arguments) in [
        ("sqs", format!("'?'\"{own}\"{}", signed_by("ASIAASSUMED"))),
        (
            "sqs",
            " -H \"Authorization: Bearer $AWS_ACCESS_KEY_ID\" -H 'Authorization: AWS ASIAASSUMED:0'".into(),
        ),
        ("sqs", " -d 'Action=ListQueues&AWSAccessKeyId=ASIAASSUMED&Signature=0'".into()),
        ("sqs", " -d AWSAccessKeyId=ASIAASSUMED -H 'X-Amz-Content-Sha256: UNSIGNED-PAYLOAD'".into()),
        ("sqs", format!(" -d AWSAccessKeyId=ASIAASSUMED{}", signed_by("$AWS_ACCESS_KEY_ID"))),
        ("s3", "'?AWSAccessKeyId=ASIAASSUMED&Signature=0&Expires=1'".into()),
        ("s3", " -F x-amz-credential=ASIAASSUMED -F file=text".into()),
    ] {
        world.apply(&format!("{ALLOW}{injection}config = {{ region = 'eu-west-1', service = '{service}' }}"));
        assert_eq!(echo(&agent, &arguments)["code"], "egress_denied", "{arguments}");
        assert_contains(seen_header(&echo(&agent, " -d a=b"), "authorization")[0], "AWS4-HMAC-SHA256 ******");
    }

    world.apply(&format!("{ALLOW}{injection}guest_credentials = true"));
    assert_contains(&authorization("ASIAASSUMED"), "Credential=ASIAASSUMED/");
}

#[test]
fn an_injection_that_cannot_work_is_refused_with_its_line() {
    let world = World::start();
    let own_variables = world.agent_with_policy("").sh("env | cut -d= -f1 | grep -vx -e _ -e SHLVL").ok();
    let with_variable = |name| (SWAP.replace("API_KEY", name), "`env` cannot be");
    let others = [
        (format!("{SWAP}config = {{ header = 'Host' }}"), "no plugin may set the header \"Host\""),
        (format!("{SWAP}ports = [5432]"), "is for PostgreSQL"),
        (format!("{SWAP}[[allow]]\nhosts = ['api.example.test']\nports = [3306]"), "is for MySQL"),
        ("[[allow]]\nhosts = ['example.com/a']".into(), "paths = [\"/a\", \"/a/**\"]"),
    ];
    for (rules, reason) in own_variables.lines().map(with_variable).chain(others) {
        world.write("bad.toml", &format!("name = 'bad'\n{rules}"));
        for verb in ["check", "apply"] {
            let outcome = world.cli(&format!("policy {verb} bad.toml"));
            assert!(outcome.stderr.contains("bad.toml:"), "{rules}: {outcome:?}");
            outcome.refused(reason);
        }
    }
}

#[test]
fn other_protocols_are_refused_on_a_port_that_an_injection_lists() {
    let world = World::start();
    let agent = with_tools(&world, &format!("{INJECT}ports = [2222]"));
    let script = r"s = create_connection(('api.example.test', 2222)); s.send(b'\0'); assert s.recv(1)";
    assert_ne!(agent.python(script).run().status, 0);
    world.wait_for_log_entry(
        json!({ "port": 2222, "verdict": "denied", "cause": "not_http", "rule": "policy.toml:5" }),
    );
}
