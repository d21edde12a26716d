//! The four roles' processes: their privileges, and what happens when a role is down.

use std::process::Command;

use porthole_config::sandbox::Driver;
use rustix::process::Signal;

use crate::harness::*;

const INJECTING: &str = "[[allow]]\nhosts = ['api.example.test']\nports = [443, 8443]
    [[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }
    config = { header = 'authorization', prefix = 'Bearer ' }";

#[test]
fn only_the_host_keeps_privileges_and_no_other_role_reads_anothers_files() {
    let world = World::start();
    for role in ROLES {
        world.write(&format!("state/{role}/note"), "");
    }
    for role in ROLES {
        let pid = world.pid_of(role);
        let uid: u32 = process_status(pid, "Uid").unwrap().parse().unwrap();
        assert_eq!(uid == 0, role == "host");
        assert_eq!(process_status(pid, "CapPrm").unwrap() == "0000000000000000", role != "host");

        for other in ROLES {
            let mut list = Command::new("setpriv");
            list.args([
                &format!("--reuid={uid}"),
                &format!("--regid={uid}"),
                "--clear-groups",
                "ls",
                &format!("{other}/note"),
            ]);
            assert_eq!(
                list.current_dir(world.path("state")).run().status == 0,
                role == other || role == "host",
                "{role} looks at {other}"
            );
        }
    }
}

#[test]
fn a_role_that_dies_is_started_again_with_the_settings_it_had() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    world.apply(INJECTING);
    let web = world.web_server(Driver::Process, "--policy test");
    let preview = web.preview("3000");
    let synthetic_address = web.sh("getent hosts api.example.test").ok();
    let cached = format!(
        "--resolve api.example.test:8443:{} https://api.example.test:8443/key",
        synthetic_address.split(' ').next().unwrap()
    );
    world.write("porthole.toml", "no longer settings");

    for (wakes, role) in (1..).zip(ROLES) {
        web.act("pause");
        world.kill(role);
        assert_eq!(preview.get("/").ok(), "hello", "after {role}");
        web.assert_is("running", wakes);
        assert_eq!(web.curl(&cached).ok(), "accepted 200", "after {role}");
    }
}

#[test]
fn previews_wakes_and_egress_work_while_control_is_down() {
    let mut world = World::start();
    world.set_secret("example", API_KEY);
    world.apply(INJECTING);
    let script = "mkdir -p www/cgi-bin; cd www; printf '#!/bin/sh\\necho; curl -s https://api.example.test/key' >cgi-bin/call
                  chmod +x cgi-bin/call; exec busybox httpd -f -p 3000";
    let Preview { origin, token, link, .. } =
        world.create("web", Driver::Process, "--policy test", script).preview("3000");
    world.sandbox("web").act("stop");
    world.end(Signal::TERM);

    let alone = |role| world.porthole(&format!("{role} --config porthole.toml")).in_background();
    let (control, edge, _gateway, _host) = (alone("control"), alone("edge"), alone("gateway"), alone("host"));
    world.cli("status --wait 120s").ok();
    drop(control);
    let preview = Preview { world: &world, origin, token, link };
    assert_eq!(preview.get("/cgi-bin/call").ok(), "accepted");

    // An edge that has never reached control cannot check tokens, so it must respond 503 rather than 401.
    drop(edge);
    let _edge = alone("edge");
    eventually("the edge listens", || std::net::TcpStream::connect("127.0.0.1:8443").is_ok());
    preview.get("/").assert_refused(503, "control_unavailable");
    preview.anonymous("/").send().assert_refused(503, "control_unavailable");
}

#[test]
fn a_change_is_stored_while_a_role_is_down_and_names_that_role_as_unconfirmed() {
    let world = World::new();
    let alone = |role| world.porthole(&format!("{role} --config porthole.toml")).in_background();
    let _roles = [alone("control"), alone("edge"), alone("host")];
    eventually("control responds", || !world.cli("status").stdout.is_empty());
    assert_eq!(world.cli("status").status, 1);

    world.write("root.pem", &world.cli("ca").ok());
    let reply = world.api("PUT", "/v1/secrets/example").data(r#"{"value": "first"}"#).send();
    assert_eq!(reply.status, 202);
    assert_eq!(reply.json()["unconfirmed"], serde_json::json!(["gateway"]));
    world.porthole("secret set example").feed(API_KEY.as_bytes()).refused("not confirmed by: gateway");

    let _gateway = alone("gateway");
    world.cli("status --wait 120s").ok();
    assert_eq!(world.agent_with_policy(INJECTING).curl("https://api.example.test/key").ok(), "accepted 200");
}

#[test]
fn roles_end_with_their_supervisor_and_only_one_runs_in_a_folder() {
    let mut world = World::start();
    world.cli("up").refused("already running");
    world.cli("down").refused("stop `porthole up` first");
    let pids = ROLES.map(|role| world.pid_of(role));
    let id = world.create("box", Driver::Process, "", "").id();

    world.end(Signal::KILL);
    eventually("the roles have ended", || pids.iter().all(|pid| process_status(*pid, "Uid").is_none()));
    assert_eq!(world.cli("down --json").json()["stopped"], 1);
    assert_eq!(kernel_resources_of(&id), [""; 0]);
    world.up();
    world.sandbox("box").assert_is("stopped", 0);
}
