//! `mcp_tools`, with the MCP project's reference server and its SDKs.

use super::*;

const URL: &str = "https://rpc.example.test/mcp";

fn javascript(agent: &Sandbox<'_>, url: &str, calls: &str) -> String {
    node(agent, &format!("MCP_URL={url} MCP_CALLS='{calls}'"), "mcp-client.js")
}

fn call(tool: &str) -> String {
    json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": tool } }).to_string()
}

#[test]
fn clients_list_and_call_only_the_allowed_tools() {
    let world = World::start();
    let _server = serve(&world, "mcp-server.js");
    let agent =
        world.agent_with_tools("[[allow]]\nhosts = ['rpc.example.test']\nmcp_tools = ['echo', '*-sum']");
    let (calls, expected) = ("echo get-env get-sum", "echo get-sum\necho ok\nget-env refused\nget-sum ok\n");
    assert_eq!(javascript(&agent, URL, calls), expected);
    assert_eq!(javascript(&agent, "https://rpc.example.test/sse", calls), expected);
    let mut python = agent.exec(&format!("MCP_URL={URL} MCP_CALLS='{calls}' /opt/tools/venv/bin/python"));
    assert_eq!(python.feed(&read_fixture("mcp_client.py")).ok(), expected);

    let batch = format!("--json '[{}, {}]'", call("echo"), call("get-env"));
    let twice = format!("--json '{}'", call("echo").replace("\"name\"", "\"name\":\"get-env\",\"name\""));
    let resource =
        r#"--json '{"jsonrpc": "2.0", "id": 1, "method": "resources/read", "params": {"uri": "a:b"}}'"#;
    assert_each_refused(&agent, URL, &[(&batch, "this MCP tool"), (&twice, "duplicate key"), (resource, "")]);
    assert_eq!(world.internet.seen_by_service(), ["echo", "get-sum"].repeat(3));
    world.wait_for_log_entry(json!({ "verdict": "denied", "mcp_tools": ["get-env"] }));
    world.wait_for_log_entry(json!({ "verdict": "allowed", "mcp_tools": ["echo"] }));
    assert!(!world.cli("log --json").ok().contains("hello"));
}

#[test]
fn a_denied_tool_is_hidden_and_an_asked_tool_waits() {
    let world = World::start();
    let _server = serve(&world, "mcp-server.js");
    let rule = |table, tools| format!("[[{table}]]\nhosts = ['rpc.example.test']\n{tools}\n");
    let agent = world.agent_with_tools(
        &[rule("allow", ""), rule("deny", "mcp_tools = ['*-env']"), rule("ask", "mcp_tools = ['get-sum']")]
            .concat(),
    );
    let output = std::thread::scope(|scope| {
        let client = scope.spawn(|| javascript(&agent, URL, "get-env get-sum get-sum echo"));
        let held = world.wait_for_approval(json!({ "mcp_tools": ["get-sum"] }));
        world.cli(&format!("approve {} --for 1h", held["id"].as_str().unwrap())).ok();
        client.join().unwrap()
    });
    let (listed, calls) = output.split_once('\n').unwrap();
    assert!(listed.contains("get-sum") && listed.contains("echo") && !listed.contains("get-env"), "{listed}");
    assert_eq!(calls, "get-env refused\nget-sum ok\nget-sum ok\necho ok\n");
}

#[test]
fn a_policy_learned_in_audit_mode_allows_the_tools_that_were_called() {
    let world = World::start();
    let _server = serve(&world, "mcp-server.js");
    let agent = world
        .agent_with_tools("mode = 'audit'\n[[allow]]\nhosts = ['rpc.example.test']\nmcp_tools = ['echo']");
    assert_contains(&javascript(&agent, URL, "echo get-sum"), "echo ok\nget-sum ok");
    world.wait_for_log_entry(json!({ "verdict": "audited", "mcp_tools": ["get-sum"] }));

    world.write(
        "strict.toml",
        "name = 'test'\n[[allow]]\nhosts = ['rpc.example.test']\nmcp_tools = ['get-sum']",
    );
    assert_contains(&world.cli("policy apply strict.toml --dry-run").ok(), "echo");
    world.write("learned.toml", &world.cli("policy learn agent").ok());
    let name = world.cli("policy apply learned.toml --json").json()["name"].as_str().unwrap().to_owned();
    agent.set(&format!("--policy {name}"));
    assert_eq!(
        javascript(&agent, URL, "echo get-sum get-env"),
        "echo get-sum\necho ok\nget-sum ok\nget-env refused\n"
    );
}
