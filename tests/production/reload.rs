//! `porthole reload`: new settings or a new binary, with no failed request.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use super::*;

/// Starts Porthole from a copy of the binary, which the test can replace.
fn upgradable() -> World {
    let mut world = World::new();
    install(&world, PORTHOLE);
    let mut up = Command::new(world.path("porthole"));
    up.args(["up", "--config", "porthole.toml"])
        .current_dir(world.path(""))
        .env("PORTHOLE_DIR", world.path("state"));
    world.up_with(up);
    world
}

fn install(world: &World, program: &str) {
    shell(&format!("cp --remove-destination {program} {}", world.path("porthole").display())).ok();
}

/// A load that reuses its connection until it gets `Connection: close`, and never retries a request.
fn keep_alive_visitor<'a>(preview: &'a Preview<'a>) -> impl FnMut() + Send + 'a {
    let (mut kept, host, token) = (None, preview.authority(), &preview.token);
    move || {
        let stream = kept.get_or_insert_with(|| BufReader::new(preview.connect()));
        let request = format!(
            "POST /respond HTTP/1.1\r\nHost: {host}\r\nX-Porthole-Token: {token}\r\nContent-Length: 0\r\n\r\n"
        );
        stream.get_mut().write_all(request.as_bytes()).unwrap();
        let head = Vec::from_iter(
            stream.lines().map(|line| line.unwrap().to_lowercase()).take_while(|line| !line.is_empty()),
        );
        assert_eq!(head[0], "http/1.1 200 ok", "{head:?}");
        stream.read_exact(&mut [0; "as asked".len()]).unwrap();
        kept.take_if(|_| head.contains(&"connection: close".into()));
    }
}

#[test]
fn new_settings_and_a_new_program_fail_no_request() {
    let world = upgradable();
    let (app, sleeper) = (agent(&world, "app"), world.web_server(Driver::Process, ""));
    let (preview, asleep, calls) = (app.preview("3000"), sleeper.preview("3000"), AtomicU32::new(0));
    let loads: Vec<Box<dyn FnMut() + Send>> = vec![
        Box::new(keep_alive_visitor(&preview)),
        Box::new(|| assert_eq!(preview.get("/respond").ok(), "as asked")),
        Box::new(|| {
            sleeper.act("pause");
            assert_eq!(asleep.get("/").ok(), "hello");
        }),
        Box::new(|| {
            assert_eq!(app.curl("https://api.example.test/key").ok(), "accepted 200");
            calls.fetch_add(1, SeqCst);
        }),
        Box::new(|| world.create("brief", Driver::Process, "", "").act("delete")),
    ];
    under_load(loads, |await_round| {
        for round in 0..4 {
            await_round();
            install(&world, PORTHOLE);
            world.configure(&format!("token_headers = ['X-Round-{round}']"));
            world.cli("reload").ok();
            preview.anonymous("/").header(&format!("X-Round-{round}: {}", preview.token)).send().ok();
            for pid in ROLES.map(|role| world.pid_of(role)).into_iter().chain([world.supervisor()]) {
                let [running, installed] = [format!("/proc/{pid}/exe").into(), world.path("porthole")]
                    .map(|file| fs::metadata(file).unwrap().ino());
                assert_eq!(running, installed);
            }
        }
        await_round();
    });

    eventually("the former processes have ended", || {
        ROLES.iter().all(|role| processes_in(role, world.supervisor()).len() == 1)
    });
    let logged =
        world.log("--secret example").iter().map(|entry| entry["count"].as_u64().unwrap()).sum::<u64>();
    assert_eq!(logged, u64::from(calls.load(SeqCst)));
}

#[test]
fn open_connections_survive_a_reload_and_still_obey_later_changes() {
    let world = World::start();
    let app = agent(&world, "app");
    let (kept, revoked) = (app.preview("3000"), app.preview("8080"));
    let (mut socket, mut doomed) = (kept.socket(), revoked.socket());
    let (mut talk, events) =
        (app.exec("cat").in_background(), world.porthole("events --follow").in_background());
    let mut outbound = app.exec("curl -sSN https://api.example.test/events").in_background();
    let over_http3 = |target: &str| {
        kept.http3("GET", target, 0).arg(format!("x-porthole-token={}", kept.token)).in_background()
    };
    let download = over_http3("/slow");
    talk.type_line("before");
    talk.line_with("before");
    eventually("both have begun", || {
        app.requests().contains(&"GET /slow".into())
            && world.internet.requests().contains(&"GET /events".into())
    });

    (0..2).for_each(|_| drop(world.cli("reload").ok()));
    over_http3("/release").line_with("released");
    download.line_with("at last");
    shell(&format!("curl -sS http://{PUBLIC}/release")).ok();
    outbound.line_with("tick");
    app.act("pause");
    events.line_with("paused");
    assert!(echoes(&mut socket) && echoes(&mut doomed));
    talk.type_line("after");
    talk.line_with("after");

    let tokens = world.cli("tokens app --json").json();
    world
        .api("DELETE", &format!("/v1/sandboxes/app/tokens/{}", tokens[1]["id"].as_str().unwrap()))
        .send()
        .ok();
    assert!(echoes(&mut socket) && !echoes(&mut doomed));
    world.apply("");
    assert_ne!(outbound.wait(), Some(0));
}

#[test]
fn an_exec_on_a_replaced_control_ends_with_its_key() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "", "");
    let mut talks = ["revoked", "kept", "first"].map(|name| {
        let mut exec = sandbox.exec("cat");
        if name != "first" {
            exec.env(
                "PORTHOLE_API_KEY",
                world.cli(&format!("key create {name} --role sandboxes")).ok().trim(),
            );
        }
        let mut talk = exec.in_background();
        talk.type_line("before");
        talk.line_with("before");
        talk
    });
    fs::remove_file(world.path("state/control/api-key")).unwrap();
    world.cli("reload").ok();
    world.cli("key revoke revoked").ok();
    let [revoked, kept, first] = &mut talks;
    assert_eq!([revoked.wait(), first.wait()], [Some(1); 2]);
    kept.type_line("after");
    kept.line_with("after");
}

#[test]
fn a_draining_edge_that_has_lost_its_watch_stream_has_not_confirmed_a_revocation() {
    let world = World::start();
    let (mut socket, edge) = (world.app("app").preview("3000").socket(), world.pid_of("edge"));
    world.cli("reload").ok();
    signal(edge, Signal::STOP);
    world.kill("control");
    let response = world.api("DELETE", "/v1/sandboxes/app/tokens").send();
    signal(edge, Signal::CONT);
    assert_eq!((response.status, &response.json()["unconfirmed"]), (202, &json!(["edge"])));
    world.cli("revoke app").ok();
    assert!(!echoes(&mut socket));
}

#[test]
fn a_slow_hook_delays_a_reload_but_no_other_request() {
    let world = World::start();
    world.write(
        "hook",
        "#!/bin/sh\ncd $(dirname $0); touch $1.begun; while [ ! -e $1.done ]; do sleep 0.05; done",
    );
    ["wake.done", "stop.done"].iter().for_each(|file| world.write(file, ""));
    shell(&format!("chmod +x {}", world.path("hook").display())).ok();
    world.create("slow", Driver::External, &format!("--hook {}", world.path("hook").display()), "");
    // The pause holds an API call open in control. The hibernation timer involves only the host.
    for (step, action) in
        [("pause", "sandbox pause slow"), ("hibernate", "sandbox set slow --hibernate-after 1s")]
    {
        let _asker = world.porthole(action).in_background();
        eventually("the hook has begun", || world.path(&format!("{step}.begun")).exists());
        let mut reload = world.porthole("reload").in_background();
        world.wait_for_timers();
        assert!(!reload.has_ended());
        assert_eq!(world.curl("http://127.0.0.1:7070/readyz").send().status, 200);
        world.write(&format!("{step}.done"), "");
        assert_eq!(reload.wait(), Some(0));
    }
}

#[test]
fn a_draining_process_exits_at_its_deadline() {
    let world = World::with_edge("[reload]\ndrain = '1s'");
    let (mut socket, edge) = (world.app("app").preview("3000").socket(), world.pid_of("edge"));
    world.cli("reload").ok();
    eventually("it has ended", || process_status(edge, "Uid").is_none());
    assert!(!echoes(&mut socket));
}

#[test]
fn an_invalid_reload_is_refused_and_changes_nothing() {
    let world = upgradable();
    let (preview, pids) =
        (world.web_server(Driver::Process, "").preview("3000"), ROLES.map(|role| world.pid_of(role)));
    let _taken = std::net::TcpListener::bind("127.0.0.1:9443").unwrap();
    for (settings, reason) in [
        ("domian = 'a'", "porthole.toml:6: unknown key `domian`"),
        ("https = '127.0.0.1:9443'", "cannot listen on 127.0.0.1:9443"),
        ("https = '0.0.0.0:8443'", "takes a restart"),
        ("[host]\nfirst_uid = 2000000", "takes a restart"),
        ("certificates = [{ chain = 'root.pem', key = 'root.pem' }]", "root.pem with the key"),
    ] {
        world.configure(settings);
        world.cli("reload").refused(reason);
    }
    world.configure("");
    install(&world, "/bin/true");
    world.cli("reload").refused("does not respond to `up --check` as Porthole does");
    world.write(
        "later",
        r#"#!/bin/sh
        echo '{"good": true, "protocol": {"oldest": 98, "newest": 99}}'"#,
    );
    shell(&format!("chmod +x {:?}", world.path("later"))).ok();
    install(&world, world.path("later").to_str().unwrap());
    world.cli("reload").refused("(versions 98 to 99) has no protocol version in common");
    assert_eq!(ROLES.map(|role| world.pid_of(role)), pids);
    world.kill("edge");
    assert_eq!(preview.get("/").ok(), "hello");
}

#[test]
fn a_role_that_fails_to_start_rolls_the_reload_back() {
    let world = World::start();
    let web = world.web_server(Driver::Process, "");
    let [control, edge, _, host] = ROLES.map(|role| world.pid_of(role));
    world.configure("public_port = 443");
    signal(host, Signal::STOP);
    std::thread::scope(|scope| {
        scope.spawn(|| world.cli("reload").refused("the new edge role could not start"));
        eventually("control has been replaced", || process_status(control, "Uid").is_none());
        processes_in("edge", world.supervisor())
            .into_iter()
            .filter(|pid| *pid != edge)
            .for_each(|pid| signal(pid, Signal::KILL));
        signal(host, Signal::CONT);
    });
    assert_eq!(web.preview("3000").get("/").ok(), "hello");
}
