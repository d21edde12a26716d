//! Past a limit the refusal is quick, and nobody else notices.

use serde_json::json;

use super::*;

fn by_http3(preview: &Preview<'_>, token: &str) -> Outcome {
    let mut client = Command::new(format!("{}/venv/bin/python", tools()));
    client.arg(format!("{FIXTURES}/http3_client.py")).arg(preview.world.path("root.pem"));
    client
        .args(["GET", &format!("{}/respond", preview.origin), "0", &format!("x-porthole-token={token}")])
        .run()
}

#[test]
fn heads_streams_and_resets_are_bounded_at_edge_and_gateway_and_half_a_hello_at_the_edge() {
    let world = World::with_edge(PLAIN);
    let mut half_hello = TcpStream::connect("127.0.0.1:8443").unwrap();
    half_hello.write_all(&[0x16, 3, 1, 2, 0, 1]).unwrap();
    half_hello.set_read_timeout(Some(PATIENCE)).unwrap();
    let (preview, agent) = (
        world.app("app").preview("3000"),
        world.governed_by("[[allow]]\nhosts = ['www.example.test']\ninspect = true"),
    );

    let script = "show([large(), cancel(300), cancel(20_000), crowd(257)])";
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
fn a_client_or_a_sandbox_at_its_limit_of_connections_is_told_so_and_others_are_served() {
    let world =
        World::with_edge(&format!("{PLAIN}\nconnections_per_client = 6\nconnections_per_sandbox = 3"));
    let (app, other) = (world.app("app"), world.app("other").preview("3000"));
    let busy = app.preview("3000");
    let hung = [(); 3].map(|()| ask(&busy, "/never"));
    eventually("all have arrived", || app.requests().len() == 3);
    busy.get("/respond").assert_refused(503, "overloaded");
    other.get("/respond").ok();

    let mut kept = Vec::new();
    eventually("the client is at its limit", || {
        let mut next = ask(&other, "/respond");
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
fn a_connection_keeps_its_clients_place_after_an_upgrade() {
    let world = World::with_edge("connections_per_client = 2");
    let preview = world.app("app").preview("3000");
    let mut sockets = vec![preview.socket(), preview.socket()];
    assert!(sockets.iter_mut().all(echoes));
    preview.get("/respond").assert_refused(429, "rate_limited");
    sockets.pop();
    eventually("there is room again", || preview.get("/respond").status == 200);
}

#[test]
fn over_http3_a_stranger_gets_little_room() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    let [stranger, visitor] = ["none", &preview.token].map(|token| {
        let room = &by_http3(&preview, token).json()["room"];
        (room["streams"].as_u64().unwrap(), room["mebibytes"].as_u64().unwrap())
    });
    // A request that has ended gives its room back.
    assert!(matches!((stranger, visitor), ((16..=17, 1), (256..=257, 32))), "{stranger:?} {visitor:?}");
}

#[test]
fn a_burst_of_requests_below_the_limit_is_served_whole_by_a_sandbox_that_runs_or_sleeps() {
    let world = World::with_edge(PLAIN);
    let app = world.app("app");
    let preview = app.preview("3000");
    assert_eq!(at_edge(&preview, "show(burst(12, 250))").run().json(), 3000);
    app.order("pause");
    assert_eq!(at_edge(&preview, "show(burst(6, 250))").run().json(), 1500);
}

#[test]
fn requests_that_are_held_for_one_sandbox_are_bounded() {
    let world = World::with_edge(&format!("{PLAIN}\nconnections_per_sandbox = 1200"));
    let (other, pause) = (world.app("other").preview("3000"), world.path("pause"));
    // The hook wakes it only when it has read a line.
    shell(&format!("mkfifo {pause:?}; printf '#!/bin/sh\\n[ $1 != wake ] || read _ <{pause:?}\\n' >{0:?}; chmod +x {0:?}", world.path("hook"))).ok();
    world.cli("sandbox create slow --driver external --veth --hook hook").ok();
    world.sandbox("slow").order("pause");
    let slow = world.sandbox("slow").preview("3000");
    let script = "held = [open2() for _ in range(5)]
for connection in held: connection.sendall(b''.join(head2(2 * number + 1, 'GET', '/') for number in range(250)))
print('asked'); input()";
    let visitors = at_edge(&slow, script).in_background();
    visitors.line_with("asked");
    eventually("no more are held", || slow.request("/").flags("-m 1").0.run().stdout.contains("overloaded"));
    other.get("/respond").ok();
    std::fs::write(pause, "\n").unwrap();
}

#[test]
fn at_its_limit_of_descriptors_the_edge_sheds_newcomers_and_recovers() {
    let mut world = World::new();
    world.configure(PLAIN);
    world.up();
    let preview = world.app("app").preview("3000");
    let Preview { origin, token, link, .. } = preview;
    world.end(rustix::process::Signal::TERM);
    let mut up = Command::new("prlimit");
    up.args(["--nofile=256", PORTHOLE, "up", "--dir", "state", "--config", "porthole.toml"])
        .current_dir(world.path(""));
    world.up_by(up);
    let (preview, edge) = (Preview { world: &world, origin, token, link }, world.pid_of("edge"));
    let mut early = preview.socket();
    let at_rest = descriptors(edge);

    for _ in 0..2 {
        let mut visitors = Vec::new();
        let refusal = (0..256).find_map(|_| {
            visitors.push(ask(&preview, "/events"));
            status_on(visitors.last_mut().unwrap()).filter(|status| *status != 200)
        });
        assert!(refusal == Some(503) && visitors.len() > 64, "{refusal:?} after {}", visitors.len());
        visitors.extend((0..400).map(|_| connect()));
        assert_eq!(status_on(visitors.last_mut().unwrap()), None);
        assert!(echoes(&mut early));

        drop(visitors);
        eventually("it has let go of them", || descriptors(edge) <= at_rest);
        preview.request("/respond").header("Connection: close").flags("--http1.1").send().ok();
    }
    assert_eq!(world.pid_of("edge"), edge);
}
