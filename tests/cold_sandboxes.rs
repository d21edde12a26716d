//! Cold sandboxes: stopped for so long that the roles have evicted them from memory.

use porthole_config::sandbox::Driver;
use rustix::process::Signal;

use crate::harness::*;

const SETTINGS: &str = "[host]\nshelve_after = '1s'";
const INJECT: &str = "[[allow]]
hosts = ['api.example.test']
[[inject]]
hosts = ['api.example.test']
plugin = 'api-key'
secrets = { key = 'example' }
config = { header = 'authorization', prefix = 'Bearer ' }
budget = { requests = 1, per = '1h' }";

fn is_cold(world: &World, id: &str) -> bool {
    world.path("state/host/shelf").join(id).exists()
}

#[track_caller]
fn make_cold(sandbox: &Sandbox<'_>) -> String {
    let id = sandbox.id();
    sandbox.act("stop");
    eventually("the sandbox is cold", || is_cold(sandbox.world, &id));
    id
}

#[test]
fn a_cold_sandbox_wakes_intact_under_the_current_policy() {
    let world = World::with_edge(SETTINGS);
    world.set_secret("example", API_KEY);
    world.apply(INJECT);
    let web = world.web_server(Driver::Process, "--policy test");
    let (preview, user) = (web.preview("3000"), web.sh("id -u; echo kept >note").ok());
    assert_eq!(web.curl("https://api.example.test/key").ok(), "accepted 200");
    let id = make_cold(&web);

    world.apply(&format!("{INJECT}\n[[allow]]\nhosts = ['www.example.test']\nports = [8080]"));
    ROLES.into_iter().for_each(|role| world.kill(role));
    preview.anonymous("/").send().assert_refused(401, "token_missing");
    assert_contains(&world.cli("sandbox list").ok(), "stopped");
    world.cli("policy delete test").refused("the sandbox `web` is under the policy");
    assert!(is_cold(&world, &id));

    assert_eq!(preview.get("/").ok(), "hello");
    assert_eq!(web.sh("id -u; cat note").ok(), format!("{user}kept\n"));
    assert_eq!(web.curl("http://www.example.test:8080/respond").ok(), "as asked 200");
    assert_contains(&web.curl("https://api.example.test/key").ok(), "rate_limited");

    make_cold(&web);
    web.act("delete");
    assert_eq!(
        shell(&format!("find {} -name '{id}*' -o -name 'uid-*'", world.path("state").display())).ok(),
        ""
    );
}

#[test]
fn previews_ssh_and_exec_load_a_cold_sandbox_and_revocations_persist() {
    let world = World::with_edge(SETTINGS);
    let web = world.web_server(Driver::Process, "");
    let preview = web.preview("3000");
    make_cold(&web);
    world.cli("revoke web").ok();
    make_cold(&web);
    preview.get("/").assert_refused(401, "token_invalid");
    web.assert_is("stopped", 0);

    world.cli("port web 3000 --public").ok();
    make_cold(&web);
    assert_eq!(preview.anonymous("/").send().ok(), "hello");

    let key = world.path("key").display().to_string();
    shell(&format!("ssh-keygen -q -t ed25519 -N '' -f {key}")).ok();
    world.cli("ssh-key add web key.pub").ok();
    make_cold(&web);
    let options = "-F none -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o BatchMode=yes";
    assert_eq!(shell(&format!("ssh {options} -i {key} -p 2222 web@127.0.0.1 echo in")).ok(), "in\n");

    make_cold(&web);
    assert_eq!(web.sh("echo in").ok(), "in\n");
}

#[test]
fn the_delete_timer_of_a_cold_sandbox_still_fires() {
    let world = World::with_edge(SETTINGS);
    let id = make_cold(&world.create("old", Driver::Process, "--delete-after 15s", ""));
    eventually("it is deleted", || world.cli("sandbox show old").status == 1);
    assert!(!is_cold(&world, &id));
}

#[test]
fn without_control_a_cold_sandbox_gets_503_rather_than_404() {
    let world = World::with_edge(SETTINGS);
    let web = world.web_server(Driver::Process, "");
    let preview = web.preview("3000");
    make_cold(&web);
    world.kill("edge");
    let control = world.pid_of("control");
    signal(control, Signal::STOP);
    let refused = preview.get("/");
    signal(control, Signal::CONT);
    refused.assert_refused(503, "control_unavailable");
    assert_eq!(preview.get("/").ok(), "hello");
}
