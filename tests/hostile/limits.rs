//! Load beyond a limit is refused quickly, and does not affect other clients.

use serde_json::json;

use super::*;

fn by_http3(preview: &Preview<'_>, token: &str) -> Outcome {
    preview.http3("GET", "/respond", 0).arg(format!("x-porthole-token={token}")).run()
}

#[test]
fn headers_streams_and_resets_are_limited_and_a_partial_client_hello_times_out() {
    let world = World::with_edge(PLAIN);
    let mut half_hello = TcpStream::connect("127.0.0.1:8443").unwrap();
    half_hello.write_all(&[0x16, 3, 1, 2, 0, 1]).unwrap();
    half_hello.set_read_timeout(Some(TIMEOUT)).unwrap();
    let (preview, agent) = (
        world.app("app").preview("3000"),
        world.agent_with_policy("[[allow]]\nhosts = ['www.example.test']\ninspect = true"),
    );

    let script = "show([large(), cancel(300), cancel(20_000), first_refused_stream(257)])";
    let sizes = json!({
        "64 KB of cookies": "200", "a head of 256 KB": "431", "90 fields": "200", "101 fields": "431",
        "a target of 60 KB": "200", "a target of 70 KB": "414",
        "h2: 64 KB of cookies": "served", "h2: a head of 256 KB": "refused",
    });
    for mut client in [at_edge(&preview, script), at_gateway(&agent, script)] {
        assert_eq!(client.run().json(), json!([sizes, true, false, 256]));
    }
    assert_eq!(half_hello.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_client_or_sandbox_at_its_connection_limit_is_refused_and_others_are_served() {
    let world =
        World::with_edge(&format!("{PLAIN}\nconnections_per_client = 6\nconnections_per_sandbox = 3"));
    let (app, other) = (world.app("app"), world.app("other").preview("3000"));
    let busy = app.preview("3000");
    let hung = [(); 3].map(|()| send_get(&busy, "/never"));
    eventually("all have arrived", || app.requests().len() == 3);
    busy.get("/respond").assert_refused(503, "overloaded");
    other.get("/respond").ok();

    let mut kept = Vec::new();
    eventually("the client is at its limit", || {
        let mut next = send_get(&other, "/respond");
        kept.extend((status_on(&mut next) == Some(200)).then_some(next));
        kept.len() == 3
    });
    for version in ["--http1.1", "--http2"] {
        other.request("/respond").flags(version).send().assert_refused(429, "rate_limited");
    }
    assert!(!by_http3(&other, "none").stdout.contains(":status"));
    other.request("/respond").flags("--interface 127.0.0.2").send().ok();

    drop(hung);
    eventually("there is room again", || busy.get("/respond").status == 200);
    eventually("also over HTTP/3", || by_http3(&other, "none").stdout.contains(":status"));
}

#[test]
fn an_upgraded_connection_still_counts_towards_the_client_limit() {
    let world = World::with_edge("connections_per_client = 2");
    let preview = world.app("app").preview("3000");
    let mut sockets = vec![preview.socket(), preview.socket()];
    assert!(sockets.iter_mut().all(echoes));
    preview.get("/respond").assert_refused(429, "rate_limited");
    sockets.pop();
    eventually("there is room again", || preview.get("/respond").status == 200);
}

#[test]
fn an_unauthenticated_http3_client_gets_small_stream_and_data_limits() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    let [unauthenticated, visitor] = ["none", &preview.token].map(|token| {
        let room = &by_http3(&preview, token).json()["room"];
        (room["streams"].as_u64().unwrap(), room["mebibytes"].as_u64().unwrap())
    });
    // The stream limit may be one higher, because a finished request returns its stream credit.
    assert!(
        matches!((unauthenticated, visitor), ((16..=17, 1), (256..=257, 32))),
        "{unauthenticated:?} {visitor:?}"
    );
}

#[test]
fn a_burst_below_the_limit_is_fully_served_by_a_running_or_paused_sandbox() {
    let world = World::with_edge(PLAIN);
    let app = world.app("app");
    let preview = app.preview("3000");
    assert_eq!(at_edge(&preview, "show(burst(12, 250))").run().json(), 3000);
    app.act("pause");
    assert_eq!(at_edge(&preview, "show(burst(6, 250))").run().json(), 1500);
}

#[test]
fn requests_waiting_for_one_sandbox_to_wake_are_bounded() {
    let world = World::with_edge(&format!("{PLAIN}\nconnections_per_sandbox = 1200"));
    let (other, pause) = (world.app("other").preview("3000"), world.path("pause"));
    // The wake hook blocks until it reads a line from the FIFO.
    shell(&format!("mkfifo {pause:?}; printf '#!/bin/sh\\n[ $1 != wake ] || read _ <{pause:?}\\n' >{0:?}; chmod +x {0:?}", world.path("hook"))).ok();
    world.cli("sandbox create slow --driver external --veth --hook hook").ok();
    world.sandbox("slow").act("pause");
    let slow = world.sandbox("slow").preview("3000");
    let script = "held = [open2() for _ in range(5)]
for connection in held: connection.sendall(b''.join(head2(2 * number + 1, 'GET', '/') for number in range(250)))
def await_refusal(connection):
    if any(kind == HEADERS for kind, _, _ in frames(connection)): print('refused')
for connection in held: threading.Thread(target=await_refusal, args=[connection]).start()
input()";
    let visitors = at_edge(&slow, script).in_background();
    visitors.line_with("refused");
    slow.get("/").assert_refused(503, "overloaded");
    other.get("/respond").ok();
    std::fs::write(pause, "\n").unwrap();
}

#[test]
fn at_its_descriptor_limit_the_edge_sheds_new_connections_and_recovers() {
    let mut world = World::new();
    world.configure(PLAIN);
    world.up();
    let preview = world.app("app").preview("3000");
    let Preview { origin, token, link, .. } = preview;
    world.end(rustix::process::Signal::TERM);
    let mut up = Command::new("prlimit");
    up.args(["--nofile=256", PORTHOLE, "up", "--dir", "state", "--config", "porthole.toml"])
        .current_dir(world.path(""));
    world.up_with(up);
    let (preview, edge) = (Preview { world: &world, origin, token, link }, world.pid_of("edge"));
    let mut early = preview.socket();
    let at_rest = descriptors(edge);

    for _ in 0..2 {
        let mut visitors = Vec::new();
        let refusal = (0..256).find_map(|_| {
            visitors.push(send_get(&preview, "/events"));
            status_on(visitors.last_mut().unwrap()).filter(|status| *status != 200)
        });
        assert!(refusal == Some(503) && visitors.len() > 64, "{refusal:?} after {}", visitors.len());
        visitors.extend((0..400).map(|_| connect()));
        assert_eq!(status_on(visitors.last_mut().unwrap()), None);
        assert!(echoes(&mut early));

        drop(visitors);
        eventually("the edge has closed the connections", || descriptors(edge) <= at_rest);
        preview.request("/respond").header("Connection: close").flags("--http1.1").send().ok();
    }
    assert_eq!(world.pid_of("edge"), edge);
}
