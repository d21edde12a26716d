//! `graphql`, with graphql-http's server and client.

use super::*;

const URL: &str = "https://rpc.example.test/graphql";
const READ_REPOSITORIES: &str =
    "[[allow]]\nhosts = ['rpc.example.test']\ngraphql = { operations = ['query'], fields = ['repository'] }
    [[deny]]\nhosts = ['rpc.example.test']\ngraphql = { fields = ['secret'] }\n";
const READ: &str = r#"query Read { repository(name: "app") { name } }"#;
const DESTROY: &str = r#"mutation Destroy { repository: deleteRepository(name: "app") }"#;

fn post(body: serde_json::Value) -> String {
    format!("--json '{body}'")
}

#[test]
fn only_the_allowed_operations_and_fields_reach_the_server() {
    let world = World::start();
    let _server = serve(&world, "graphql-server.js");
    let agent = world.agent_with_tools(READ_REPOSITORIES);
    let client =
        |query| node(&agent, &format!("GRAPHQL_URL={URL} GRAPHQL_QUERY='{query}'"), "graphql-client.js");
    assert_eq!([READ, DESTROY].map(client), ["{\"repository\":{\"name\":\"app\"}}\n", "refused\n"]);

    let both = |name| post(json!({ "query": format!("{READ} {DESTROY}"), "operationName": name }));
    let query = |text| post(json!({ "query": text }));
    for (file, text) in [("read", READ), ("destroy", DESTROY)] {
        agent.sh(&format!("echo '{}' | gzip >{file}.gz", json!({ "query": text }))).ok();
    }
    let allowed = [
        both("Read"),
        query(
            r#"{ ...Outer } fragment Outer on Query { ... { viewer: repository(name: "app") { secret: name } } }"#,
        ),
        format!("-G --data-urlencode 'query={READ}'"),
        "-H 'Content-Encoding: gzip' --json @read.gz".into(),
    ];
    for arguments in &allowed {
        assert_contains(&agent.curl(&format!("{arguments} {URL}")).ok(), "\"app\"}}} 200");
    }

    let persisted = json!({ "persistedQuery": { "version": 1, "sha256Hash": "ab" } });
    assert_each_refused(
        &agent,
        URL,
        &[
            (&both("Destroy"), "deleteRepository"),
            (&query("{ repository: viewer { login } }"), "viewer"),
            (&query(r#"{ repository(name: "a") { ...F } } fragment F on Repository { name: secret }"#), ""),
            (&post(json!([{ "query": READ }, { "query": DESTROY }])), "deleteRepository"),
            ("-G --data-urlencode 'query={ viewer { login } }'", "viewer"),
            ("-H 'Content-Encoding: gzip' --json @destroy.gz", "deleteRepository"),
            (&format!("{} --url-query 'query={DESTROY}'", query(READ)), ""),
            (&query(&format!("{READ} {DESTROY}")), "operationName"),
            (&query("{ ...A } fragment A on Query { ...A }"), ""),
            (&post(json!({ "extensions": persisted })), "persisted"),
            (&post(json!({ "query": READ, "extensions": persisted })), "persisted"),
        ],
    );
    assert_eq!(world.internet.seen_by_service(), ["repository"].repeat(1 + allowed.len()));
    world.wait_for_log_entry(json!({ "verdict": "denied", "graphql": ["mutation deleteRepository"] }));
    assert!(!world.cli("log --json").ok().contains("app\\\""));
}

#[test]
fn a_grant_for_one_mutation_does_not_cover_another() {
    let world = World::start();
    let _server = serve(&world, "graphql-server.js");
    let agent = world.agent_with_policy(
        "[[allow]]\nhosts = ['rpc.example.test']\n[[ask]]\nhosts = ['rpc.example.test']\ngraphql = { operations = ['mutation'] }",
    );
    let call = |text: &str| format!("{} {URL}", post(json!({ "query": text })));
    assert_contains(&agent.curl(&call(READ)).ok(), " 200");
    let held = agent.held_curl(&call(r#"mutation { createIssue(title: "one") }"#));
    assert_eq!(held.shown["graphql"], json!(["mutation createIssue"]));
    world.cli(&format!("approve {} --for 1h", held.id)).ok();
    held.ends_with(200);
    assert_contains(&agent.curl(&call(r#"mutation { createIssue(title: "two") }"#)).ok(), " 200");
    agent.held_curl(&call(r#"mutation { createIssue(title: "three") deleteRepository(name: "app") }"#));
    assert_eq!(world.internet.seen_by_service(), ["repository", "createIssue", "createIssue"]);
}
