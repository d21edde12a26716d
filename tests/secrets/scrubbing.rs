//! An API that gives the key back.

use serde_json::json;

use super::*;

fn stars() -> String {
    "*".repeat(API_KEY.len())
}

#[test]
fn the_key_is_masked_in_headers_and_bodies_however_they_come() {
    let world = World::start();
    // The injection runs on none of these requests, and its key is looked for all the same.
    let (_apis, agent) = (apis(&world), with_tools(&world, &format!("{INJECT}paths = ['/other']")));
    let mut output = String::new();
    for version in ["--http1.1", "--http2"] {
        let leak = |how: &str| {
            agent.curl(&format!("{version} --compressed -i https://model.example.test/leak?how={how}")).ok()
        };
        for how in ["split", "gzip", "deflate"] {
            let answer = leak(how);
            assert!(
                answer.contains(&format!("</?key={}>", stars()))
                    && answer.ends_with(&format!("before {} after 200", stars())),
                "{answer}"
            );
            output += &answer;
        }
        assert_contains(&leak("base64"), &format!("before dXNlcjp{}Y=", "*".repeat(31)));
        assert_contains(&leak("br"), "cannot be scrubbed");
    }
    assert_nowhere(&agent, API_KEY, &output);

    let peak = || process_status(world.pid_of("gateway"), "VmHWM").unwrap().parse::<usize>().unwrap();
    let before = peak();
    assert_eq!(
        agent.sh("curl -sS https://model.example.test/leak?how=bomb | wc -c").ok().trim(),
        (256 << 20).to_string()
    );
    assert!(peak() - before < 32 * 1024, "the gateway grew by {} KiB", peak() - before);

    world.apply(&format!("{ALLOW}{INJECT}scrub = false"));
    assert_contains(&agent.curl("https://model.example.test/leak?how=split").ok(), API_KEY);
}

#[test]
fn events_pass_at_once() {
    let world = World::start();
    let agent = agent(&world);
    let stream = agent.exec("curl -sN -D- https://api.example.test/events").in_background();
    stream.line_with("text/event-stream");
    agent.curl("https://api.example.test/release").ok();
    stream.line_with("data: tick");
}

#[test]
fn grpc_streams_both_ways_with_the_key_added_and_masked() {
    let world = World::start();
    let mut server = Command::new(format!("{}/venv/bin/python", tools()));
    server
        .arg(format!("{FIXTURES}/grpc_echo.py"))
        .arg(format!("{SERVICES}:443"))
        .arg(world.path("internet.pem"));
    let _server = world.internet.serve(&mut server, 443);
    let heard = agent(&world)
        .exec("/opt/tools/venv/bin/python - rpc.example.test")
        .feed(&read_fixture("grpc_echo.py"))
        .ok();
    let heard: Vec<serde_json::Value> =
        heard.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let masked = format!("Bearer {}", stars());
    assert_eq!(
        heard,
        [
            json!({"answers": ["ONE", "TWO"], "heard": "2", "refusal": ["NOT_FOUND", "no such thing"]}),
            json!([masked, masked])
        ]
    );
}

#[test]
fn a_websocket_gets_the_key_in_its_handshake_and_cannot_give_it_back() {
    let world = World::start();
    let script = "import websocket; s = websocket.create_connection('wss://api.example.test/socket', header=['Sec-WebSocket-Extensions: permessage-deflate'])
        print(s.recv()); s.send('sk-test'); print('echo', s.recv())";
    let script: Vec<_> = script.lines().map(str::trim).collect();
    let heard = agent(&world).exec("/opt/tools/venv/bin/python").feed(script.join("\n").as_bytes()).ok();
    assert_contains(&heard, &format!("\"authorization\": [\"Bearer {}\"]", stars()));
    assert!(heard.ends_with("echo sk-test\n") && !heard.contains("deflate"), "{heard}");
}
