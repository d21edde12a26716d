//! Scrubbing of a key from the responses of an API that leaks the key.

use serde_json::json;

use super::*;

fn stars() -> String {
    "*".repeat(API_KEY.len())
}

#[test]
fn the_key_is_masked_in_headers_and_bodies_in_every_encoding() {
    let world = World::start();
    // The injection matches none of these requests, but the gateway must still scrub its key.
    let (_apis, agent) = (apis(&world), with_tools(&world, &format!("{INJECT}paths = ['/other']")));
    let mut output = String::new();
    for version in ["--http1.1", "--http2"] {
        let leak = |how: &str| {
            let decode = if how == "unknown" { "" } else { "--compressed" };
            agent.curl(&format!("{version} {decode} -i https://model.example.test/leak?how={how}")).ok()
        };
        for how in ["split", "gzip", "deflate"] {
            let response = leak(how);
            assert!(
                response.contains(&format!("</?key={}>", stars()))
                    && response.ends_with(&format!("before {} after 200", stars())),
                "{response}"
            );
            output += &response;
        }
        assert_contains(&leak("base64"), &format!("before dXNlcjp{}Y=", "*".repeat(31)));
        assert!(leak("unknown").ends_with(&format!("before {} after 200", stars())));
    }
    assert_nowhere(&agent, API_KEY, &output);

    let peak = || process_status(world.pid_of("gateway"), "VmHWM").unwrap().parse::<usize>().unwrap();
    let before = peak();
    assert_eq!(
        agent.sh("curl -sS https://model.example.test/leak?how=bomb | gzip -d | wc -c").ok().trim(),
        (256 << 20).to_string()
    );
    assert!(peak() - before < 32 * 1024, "the gateway grew by {} KiB", peak() - before);

    world.apply(&format!("{ALLOW}{INJECT}scrub = false"));
    assert_contains(&agent.curl("https://model.example.test/leak?how=split").ok(), API_KEY);
}

#[test]
fn a_stored_file_keeps_its_bytes_in_any_encoding_unless_it_holds_the_key() {
    let world = World::start();
    let (_apis, agent) = (apis(&world), agent(&world));
    let node = format!("{}/node/bin/node", tools());
    let brotli = "process.stdin.pipe(zlib.createBrotliCompress({params: {1: 1}})).pipe(process.stdout)";
    for (encoding, compress) in
        [("gzip", "gzip"), ("br", &format!("{node} -e '{brotli}'")), ("zstd", "zstd"), ("UTF-8", "cat")]
    {
        let store = |script: &str| {
            shell(&format!("cd {:?}; ({script}) | {compress} >stored; sha256sum <stored", world.path("")))
                .ok()
        };
        let get =
            |flags: &str| format!("curl -sS {flags} https://model.example.test/stored?encoding={encoding}");
        let digest = store("head -c 1M /dev/urandom");
        assert_eq!(agent.sh(&format!("{} | sha256sum", get(""))).ok(), digest, "{encoding}");

        store(&format!("echo before {API_KEY}"));
        assert_eq!(agent.sh(&get("")).ok(), format!("before {}\n", stars()), "{encoding}");
        if compress != "cat" {
            store(&format!("head -c 1M /dev/urandom; echo {API_KEY}"));
            let cut = agent.sh(&get("--compressed"));
            assert!(cut.status != 0 && !cut.stdout.contains(&API_KEY[..10]), "{encoding}");
            assert_contains(&world.cli("log --last 2").ok(), "truncated: it holds a secret");
        }
    }
}

#[test]
fn server_sent_events_are_not_delayed_by_scrubbing() {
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
    let mut server = venv_python();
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
fn a_websocket_gets_the_key_in_its_handshake_and_cannot_leak_it() {
    let world = World::start();
    let script = "import websocket; s = websocket.create_connection('wss://api.example.test/socket', header=['Sec-WebSocket-Extensions: permessage-deflate'])
        print(s.recv()); s.send('sk-test'); print('echo', s.recv())";
    let script: Vec<_> = script.lines().map(str::trim).collect();
    let heard = agent(&world).exec("/opt/tools/venv/bin/python").feed(script.join("\n").as_bytes()).ok();
    assert_contains(&heard, &format!("\"authorization\": [\"Bearer {}\"]", stars()));
    assert!(heard.ends_with("echo sk-test\n") && !heard.contains("deflate"), "{heard}");
}
