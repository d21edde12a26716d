//! A client that disconnects during an upload leaks no resources, even if the server never reads.

use super::*;

#[test]
fn abandoned_uploads_free_their_connections_and_the_sandbox_sleeps() {
    const CONNECTIONS: usize = 7;
    let world = World::with_edge(&format!("{PLAIN}\nconnections_per_sandbox = {CONNECTIONS}"));
    let app = world.app("app");
    let preview = app.preview("3000");
    let script = "abandon('plain', 'answered', 'websocket', 'upgrade', 'h2', 'h2 websocket')";
    let mut visitors = at_edge(&preview, script).in_background();
    assert_eq!(visitors.line_with("stalled"), "stalled 6");
    let mut over_http3 = preview.http3("POST", "/unread_body", 3_000_000);
    let mut over_http3 = over_http3.arg(format!("x-porthole-token={}", preview.token)).in_background();
    over_http3.line_with("stalled");
    assert_eq!(app.requests().len(), CONNECTIONS);

    visitors.type_line("");
    over_http3.type_line("");
    let established = "awk '$2 ~ /:0BB8$/ && $4 == \"01\"' /proc/net/tcp";
    eventually("the connections to port 3000 have ended", || app.sh(established).ok().is_empty());
    eventually("every connection is free", || {
        let mut streams = [(); CONNECTIONS].map(|()| send_get(&preview, "/events"));
        streams.iter_mut().all(|stream| status_on(stream) == Some(200))
    });
    app.set("--pause-after 1s");
    app.wait_for_state("paused");
}

#[test]
fn a_visitor_who_waits_for_a_slow_app_gets_the_complete_response() {
    const LENGTH: usize = 8 << 20;
    let world = World::with_edge(PLAIN);
    let preview = world.app("app").preview("3000");
    let more = format!("\r\nConnection: close\r\nContent-Length: {LENGTH}\r\n\r\n");
    let request = head(&preview, "/unread_body").replace("GET", "POST").replace("\r\n\r\n", &more);
    let (visitor, mut response) = (connect(), String::new());
    std::thread::scope(|scope| {
        scope.spawn(|| (&visitor).write_all(&[request.as_bytes(), &vec![0; LENGTH]].concat()).unwrap());
        // The edge sends the response's first two bytes early, to probe whether the visitor is still connected.
        let probes = (&visitor).take(2).read_to_string(&mut response);
        preview.get("/release").ok();
        probes.unwrap();
        (&visitor).read_to_string(&mut response).unwrap();
    });
    assert!(response.starts_with("HTTP/1.1 200 OK\r\n"), "{response}");
    assert_contains(&response, &format!("\"length\": {LENGTH}"));
}

#[test]
fn a_guests_abandoned_uploads_leave_no_connection_to_an_upstream() {
    let world = World::start();
    let agent = world.agent_with_policy(
        "[[allow]]\nhosts = ['www.example.test']\ninspect = true
         [[allow]]\nhosts = ['spliced.example.test']\ninspect = false",
    );
    let script = "name = 'spliced.example.test'
spliced = ssl.create_default_context().wrap_socket(socket.create_connection((name, 443)), server_hostname=name)
spliced.sendall(b'POST /unread_body?answer=unread HTTP/1.1\\r\\n\\r\\n')
fill(spliced, bytes(1 << 16))
abandon('plain', 'answered', 'upgrade', 'h2', 'h2 websocket')
drain(spliced)
# Its kernel gives up without a word, as it otherwise would after some minutes.
spliced.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1)";
    let mut client = at_gateway(&agent, script).in_background();
    assert_eq!(client.line_with("stalled"), "stalled 5");
    let upstreams = || shell("ss -Htn dport = 443").ok().lines().count();
    assert!(upstreams() >= 5);
    client.type_line("");
    eventually("no upstream's socket is left", || upstreams() == 0);
}
