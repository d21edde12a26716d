//! `query`, `headers` and `json`.

use super::*;

const URL: &str = "https://api.example.test/run";
const SMALL_MODELS: &str = "[[allow]]\nhosts = ['api.example.test']\njson = { '/model' = ['small-*'] }\n";

#[test]
fn the_query_and_the_headers_must_match_in_every_reading() {
    let world = World::start();
    let agent = world.agent_with_policy(
        "[[allow]]\nhosts = ['api.example.test']\nquery = { project = ['acme-*'] }\nheaders = { x-org = ['acme'] }",
    );
    assert_contains(
        &agent.curl(&format!("-H 'X-Org: acme' -G -d project=acme%2Dweb -d page=2 {URL}")).ok(),
        " 200",
    );
    let calls = [
        "-H 'X-Org: acme'",
        "-G -d project=acme-web",
        "-H 'X-Org: acme' -G -d project=acme-web -d project=rival",
        "-H 'X-Org: acme' -G -d 'project=acme-web&x=1;project=rival'",
        "-H 'X-Org: acme' --url-query project=acme-web -d project=rival",
        "-H 'X-Org: acme' --url-query project=acme-web -F project=rival",
        "-H 'X-Org: acme' --url-query project=acme-web -d $(seq -s '&' 3000)",
        "-H 'X-Org: acme' -H 'X-Org: rival' -G -d project=acme-web",
        "-H 'X-Org: acme' -H 'X_Org: rival' -G -d project=acme-web",
        "-H 'X-Org: acme' -H 'Connection: x-org' --http1.1 -G -d project=acme-web",
    ];
    assert_each_refused(&agent, URL, &calls.map(|call| (call, "")));
    assert_eq!(world.internet.requests().len(), 1);

    let handshake =
        "--http1.1 -H 'X-Org: acme' -H 'Connection: upgrade' -H 'Upgrade: websocket' -G -d project=acme-web";
    assert_contains(&agent.curl(&format!("{handshake} {URL}")).ok(), " 200");
}

#[test]
fn a_json_body_is_judged_as_the_server_will_read_it_or_is_refused() {
    let world = World::start();
    let agent = world.agent_with_policy(SMALL_MODELS);
    agent
        .sh(r#"(printf '{"text": "'; head -c 20M /dev/zero | tr '\0' x; printf '", "model": "small-1"}') >large
               gzip -k large; cat large large >too-large; gzip -k too-large; echo '{"model": "big"}' | gzip >big.gz
               echo '{"model": "small-1"}' | iconv -t utf-16 >wide"#)
        .ok();
    for (flags, file) in [
        ("", "large"),
        ("--http1.1 -H 'Transfer-Encoding: chunked'", "large"),
        ("-H 'Content-Encoding: gzip'", "large.gz"),
    ] {
        let digest = agent.sh(&format!("sha256sum <{file}")).ok();
        assert_contains(&agent.curl(&format!("{flags} --json @{file} {URL}")).ok(), &digest[..64]);
    }
    assert_each_refused(
        &agent,
        URL,
        &[
            (r#"--json '{"model": "big"}'"#, "values in this JSON"),
            (r#"--json '{"other": {"model": "small-1"}}'"#, "values in this JSON"),
            ("-H 'Content-Encoding: gzip' --json @big.gz", "values in this JSON"),
            (r#"--json '{"model": "small-1", "mod\u0065l": "big"}'"#, "duplicate key"),
            (r#"--json '{"model": "small-1", "Model": "big"}'"#, ""),
            (r#"--json '{"model": "small-1"} {"model": "big"}'"#, "JSON"),
            (r#"-d '{"model": "small-1", "x": "&model=big&"}'"#, ""),
            ("-H 'Content-Type: application/json; charset=utf-16' --data-binary @wide", "charset"),
            ("--json @too-large", "more than 32 MiB"),
            ("-H 'Content-Encoding: gzip' --json @too-large.gz", "more than 32 MiB"),
        ],
    );
    assert_eq!(world.internet.requests().len(), 3);
    world.wait_for_log_entry(json!({ "cause": "unreadable" }));
    assert!(!world.cli("log --json").ok().contains("big"));
}

#[test]
fn a_deny_rule_that_cannot_read_a_body_refuses_it_and_other_hosts_still_stream() {
    let world = World::start();
    let agent = world.agent_with_policy(
        "[[allow]]\nhosts = ['*.example.test']\n[[deny]]\nhosts = ['api.example.test']\njson = { '/force' = [true] }",
    );
    for allowed in ["", r#"--json '{"force": false}'"#] {
        assert_contains(&agent.curl(&format!("{allowed} {URL}")).ok(), " 200");
    }
    assert_each_refused(
        &agent,
        URL,
        &[(r#"--json '{"force": true}'"#, ""), ("--json '{force: true}'", "JSON"), ("-d force=true", "")],
    );
    let upload = agent.sh("head -c 200M /dev/zero | curl -sS -T - https://other.example.test/").json();
    assert_eq!(upload["length"], 200 << 20);
}

#[test]
fn explain_takes_headers_and_a_body_and_the_ceiling_reads_them_too() {
    let world = World::start();
    world.write("ceiling.toml", &format!("name = 'ceiling'\n{SMALL_MODELS}"));
    world.cli("policy apply ceiling.toml").ok();
    world.cli("policy ceiling ceiling").ok();
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['api.example.test']");
    for (model, verdict, status) in [("small-1", "allowed", " 200"), ("big", "denied", " 403")] {
        let body = format!(r#"{{"model":"{model}"}}"#);
        let explained = world
            .cli(&format!("policy explain agent {URL} -H content-type:application/json -d {body} --json"));
        assert_contains(&explained.stdout, &format!("\"{verdict}\""));
        assert_contains(&agent.curl(&format!("--json '{body}' {URL}")).ok(), status);
    }
}
