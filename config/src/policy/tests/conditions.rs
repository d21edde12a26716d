//! Rules that read a request's query, headers and body.

use super::*;

#[test]
fn a_query_or_header_must_match_in_every_reading_to_pass() {
    let evaluator = evaluator(
        "[[allow]]\nhosts = ['a.test']\nquery = { project = ['acme-*'] }\nheaders = { X-Org = ['acme'] }
         [[deny]]\nhosts = ['a.test']\nquery = { force = [true] }",
    );
    let form = "content-type: application/x-www-form-urlencoded\nx-org: acme";
    assert_requests(
        &evaluator,
        &[
            ("GET a.test/?project=acme-1\nx-org: acme", "allowed p.toml:2"),
            ("GET a.test/?proj%65ct=acme%2D1&project=acme-2\nx-org: acme", "allowed p.toml:2"),
            ("GET a.test/?project=acme-1", "denied Request"),
            ("GET a.test/?Project=acme-1\nx-org: acme", "denied Request"),
            ("GET a.test/?project=acme-1&project=other\nx-org: acme", "denied Request"),
            ("GET a.test/?project=acme-1&PROJECT[]=other\nx-org: acme", "denied Request"),
            ("GET a.test/?project=acme-1;project=other\nx-org: acme", "denied Request"),
            ("GET a.test/?project=acme-1\nx-org: acme\nx_org: other", "denied Request"),
            ("GET a.test/?project=acme-1&force=TRUE\nx-org: acme", "denied DenyRule p.toml:6"),
            (&format!("POST a.test/?project=acme-1\n{form}\n\nproject=other"), "denied Request"),
            (&format!("POST a.test/?project=acme-1\n{form}\n\nforce=true"), "denied DenyRule p.toml:6"),
        ],
    );
}

#[test]
fn json_that_a_server_could_read_differently_is_refused() {
    let evaluator = evaluator(
        "[[allow]]\nhosts = ['a.test']\njson = { '/model' = ['small-*'] }
         [[deny]]\nhosts = ['a.test']\njson = { '/options/n' = [100] }",
    );
    let post = |rest: &str| format!("POST a.test/\n{rest}");
    for (body, expected) in [
        (r#"{"model":"small-1"}"#, "allowed p.toml:2"),
        (r#"{"m\u006fdel":["small\u002d1","small-2"],"a":{"b":1,"B":2}}"#, "allowed p.toml:2"),
        (r#"[{"model":"small-1"},{"model":"big"}]"#, "denied Request"),
        (r#"{"model":["small-1",{"a":1}]}"#, "denied Request"),
        (r#"{"model":null}"#, "denied Request"),
        ("", "denied Request"),
        (r#"{"model":"small-1","options":{"n":1e2}}"#, "denied DenyRule p.toml:5"),
        (r#"{"model":"small-1","options":{"n":"100"}}"#, "denied DenyRule p.toml:5"),
        (r#"{"model":"big","m\u006fdel":"small-1"}"#, "denied Unreadable p.toml:5"),
        (r#"{"model":"small-1","MODEL":"big"}"#, "denied Unreadable p.toml:2"),
        (r#"{"model":"small-1","optionſ":{"n":100}}"#, "denied Unreadable p.toml:5"),
        (r#"{"model":"small-1"} {"model":"big"}"#, "denied Unreadable p.toml:5"),
        ("\u{feff}{\"model\":\"small-1\"}", "denied Unreadable p.toml:5"),
    ] {
        assert_requests(&evaluator, &[(&post(&format!("\n{body}")), expected)]);
    }
    for (kind, body, is_allowed) in [
        ("application/vnd.api+json; charset=\"UTF-8\"", "{}", true),
        ("application/x-www-form-urlencoded", "{}", true),
        ("application/x-www-form-urlencoded", "\"&model=big&\"", false),
        ("application/json; charset=utf-7", "{}", false),
        ("application/json; charset=utf-8; charset=utf-16", "{}", false),
        ("application/json\ncontent-type: text/plain", "{}", false),
        ("multipart/form-data; boundary=a", "{}", false),
    ] {
        let request = post(&format!("content-type: {kind}\n\n{{\"model\":\"small-1\",\"a\":{body}}}"));
        assert_requests(
            &evaluator,
            &[(&request, if is_allowed { "allowed p.toml:2" } else { "denied Unreadable p.toml:5" })],
        );
    }
}

#[test]
fn each_mcp_message_of_a_batch_needs_a_rule() {
    let evaluator = evaluator(
        "[[allow]]\nhosts = ['a.test']\nmcp_tools = ['get_*']
         [[allow]]\nhosts = ['a.test']\nmcp_tools = ['comment']\njson = { '/params/arguments/repo' = ['app'] }
         [[ask]]\nhosts = ['a.test']\nmcp_tools = ['merge']
         [[deny]]\nhosts = ['a.test']\nmcp_tools = ['get_secret']",
    );
    let call = |tool: &str| {
        format!(
            r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{tool}","arguments":{{"repo":"app"}}}}}}"#
        )
    };
    let post = |body: &str| format!("POST a.test/mcp\n\n{body}");
    assert_requests(
        &evaluator,
        &[
            (&post(r#"{"jsonrpc":"2.0","id":1,"method":"initialize"}"#), "allowed p.toml:2"),
            (&post(r#"{"jsonrpc":"2.0","id":1,"result":{}}"#), "allowed p.toml:2"),
            ("GET a.test/mcp", "allowed p.toml:2"),
            ("DELETE a.test/users/1", "denied Request"),
            (&post(r#"{"jsonrpc":"2.0","id":1,"method":"resources/read"}"#), "denied Request"),
            (&post(&format!("[{},{}]", call("get_issue"), call("comment"))), "allowed p.toml:5"),
            (&post(&call("comment").replace("app", "other")), "denied Request"),
            (&post(&format!("[{},{}]", call("get_issue"), call("merge"))), "asked Ask p.toml:9"),
            (&post(&format!("[{},{}]", call("merge"), call("delete"))), "denied Request"),
            (&post(&call("GET_SECRET")), "denied DenyRule p.toml:12"),
            (&post(&call("get_secret ")), "denied Unreadable p.toml:12"),
            (&post(&format!("[[{}]]", call("get_secret"))), "denied Unreadable p.toml:12"),
            (
                &post(&call("get_a").replace("\"arguments", "\"Name\":\"merge\",\"arguments")),
                "denied Unreadable p.toml:12",
            ),
            (
                &format!("POST a.test/mcp\nmcp-name: merge\n\n{}", call("get_a")),
                "denied Unreadable p.toml:12",
            ),
            (
                &format!("POST a.test/mcp\nmcp-name: =?base64?Z2V0X2E=?=\n\n{}", call("get_a")),
                "allowed p.toml:2",
            ),
            ("GET a.test/mcp\nupgrade: websocket", "denied Unreadable p.toml:12"),
        ],
    );
    let stream = request(&evaluator, "GET a.test/mcp");
    let listed = ["get_issue", "comment", "merge", "get_secret", "delete"]
        .map(|tool| evaluator.may_call_tool(&stream, tool));
    assert_eq!(listed, [true, true, true, false, false]);
}

#[test]
fn graphql_is_judged_by_the_fields_that_would_run() {
    let evaluator = evaluator(
        "[[allow]]\nhosts = ['a.test']\ngraphql = { operations = ['query'], fields = ['repository'] }
         [[allow]]\nhosts = ['a.test']\ngraphql.fields = ['viewer']
         [[deny]]\nhosts = ['a.test']\ngraphql.fields = ['secret']",
    );
    let two = "query A { repository { a } } mutation B { repository { a } }";
    let doubling =
        String::from_iter((0..40).map(|n| format!("fragment F{n} on T {{ ...F{0} ...F{0} }} ", n + 1)));
    let (allowed, unlisted, denied, unreadable) =
        ("allowed p.toml:2", "denied Request", "denied DenyRule p.toml:8", "denied Unreadable p.toml:8");
    for (body, expected) in [
        (json!({ "query": "{ __typename r: repository(a: 1) { a } viewer { a } }" }), allowed),
        (json!({ "query": "{ repository: other }" }), unlisted),
        (json!({ "query": "mutation { repository }" }), unlisted),
        (json!({ "query": "{ repository ... on Query { ...F } } fragment F on Query { other }" }), unlisted),
        (json!({ "query": "{ repository { a: secret @skip(if: true) } }" }), denied),
        (json!({ "query": two, "operationName": "A" }), allowed),
        (json!({ "query": two, "operationName": "B" }), unlisted),
        (json!([{ "query": "{ repository }" }, { "query": "{ other }" }]), unlisted),
        (json!({ "query": two }), unreadable),
        (json!({ "query": two.replace('B', "A"), "operationName": "A" }), unreadable),
        (json!({ "query": "{ ...F } fragment F on Q { repository } fragment F on Q { other }" }), unreadable),
        (json!({ "query": "{ ...F } fragment F on Q { repository ...F }" }), unreadable),
        (
            json!({ "query": format!("{{ ...F0 }} {doubling} fragment F40 on T {{ repository }}") }),
            unreadable,
        ),
        (json!({ "query": "{ repository #\r other\n }" }), unreadable),
        (json!({ "query": format!("{{ repository(a: {}) }}", "[".repeat(50_000)) }), unreadable),
        (
            json!({ "query": "{ repository }", "extensions": { "persistedQuery": { "sha256Hash": "a" } } }),
            unreadable,
        ),
        (json!({ "documentId": "a" }), unreadable),
        (json!({ "query": "{ repository }", "variables": "{}" }), unreadable),
    ] {
        assert_requests(&evaluator, &[(&format!("POST a.test/graphql\n\n{body}"), expected)]);
    }
    assert_requests(
        &evaluator,
        &[
            ("GET a.test/graphql?query=%7Brepository%7D&variables=%7B%7D", allowed),
            ("GET a.test/graphql?query=%7Bsecret%7D", denied),
            ("GET a.test/graphql?query=%7Brepository%7D&query=%7Bother%7D", unreadable),
            ("POST a.test/graphql?query=%7Bother%7D\n\n{\"query\":\"{repository}\"}", unreadable),
            ("POST a.test/graphql\ncontent-type: application/graphql\n\n{ repository }", allowed),
            (
                "POST a.test/graphql\ncontent-type: application/x-www-form-urlencoded\n\nquery={repository}",
                unreadable,
            ),
            ("DELETE a.test/users/1?query=%7Brepository%7D", unlisted),
        ],
    );
}

#[test]
fn only_the_requests_that_such_a_rule_covers_are_read() {
    let evaluator = under(
        Some("allow = [{ hosts = ['*'] }]\ndeny = [{ hosts = ['b.test'], mcp_tools = ['a'] }]"),
        "allow = [{ hosts = ['*'] }]\ndeny = [{ hosts = ['a.test'], paths = ['/mcp'], mcp_tools = ['a'] }]",
    );
    let urls = ["a.test/mcp", "a.test/x/../MCP", "b.test/", "a.test/upload", "c.test/mcp"];
    assert_eq!(urls.map(|url| evaluator.reads(&attempt(url)).is_some()), [true, true, true, false, false]);
    // A request that began before the rule was added.
    assert_verdicts(&evaluator, &[("a.test/mcp", "denied Unreadable p.toml:3")]);
}

#[test]
fn mistakes_in_these_keys_are_explained() {
    for (keys, expected) in [
        ("json = { model = ['a'] }", "write \"/model\""),
        ("json = { '/a/*/b' = ['a'] }", "has a wildcard"),
        ("headers = { 'a b' = ['a'] }", "not the name of a header"),
        ("query = { a = 'b' }", "expected a list"),
        ("graphql = { operation = ['query'] }", "the nearest known one is `operations`"),
        ("graphql = {}\nmcp_tools = ['a']", "rules of their own"),
        ("mcp_tools = []", "at least one entry"),
    ] {
        let message = parse(&format!("[[allow]]\nhosts = ['a.test']\n{keys}")).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
