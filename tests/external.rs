//! Guests that a platform runs itself.

use std::net::TcpListener;
use std::process::Command;

use serde_json::Value;

use crate::harness::*;

const POLICY: &str = "[[allow]]
hosts = ['api.example.test']
[[inject]]
hosts = ['api.example.test']
plugin = 'api-key'
secrets = { key = 'example' }
env = 'API_KEY'";

fn write_hook(world: &World, script: &str) {
    // A child process writes the file. If this process did, a concurrent fork could inherit the descriptor and cause
    // ETXTBSY.
    let mut install = Command::new("install");
    install
        .arg("/dev/stdin")
        .arg(world.path("hook"))
        .feed(format!("#!/bin/sh\ncd {}\n{script}\n", world.path("").display()).as_bytes())
        .ok();
}

fn create<'a>(world: &'a World, flags: &str) -> (Sandbox<'a>, Value) {
    let created = world.cli(&format!("sandbox create theirs --driver external --json {flags}")).json();
    (world.sandbox("theirs"), created["slot"].clone())
}

fn inside(slot: &Value, script: &str) -> Command {
    let mut nsenter = Command::new("nsenter");
    nsenter.arg(format!("--net={}", slot["netns"].as_str().unwrap())).args(["sh", "-ec", script]);
    nsenter
}

#[test]
fn an_external_vm_with_no_helper_and_its_own_addresses_resumes_from_an_older_snapshot() {
    let world = World::start();
    let launcher = format!("/usr/bin/python3 {FIXTURES}/launcher.py {}", world.path("vm").display());
    shell(&format!("mkdir {}; unshare --net {launcher} prepare {}", world.path("vm").display(), *IMAGE)).ok();
    write_hook(&world, &format!("exec {launcher} $1"));
    world.set_secret("example", API_KEY);
    world.apply(POLICY);

    let link = "--tap tap0 --tap-owner 4242 --address 172.16.0.2/24 --gateway 172.16.0.1 --mac 06:00:ac:10:00:02 --gateway-mac 06:00:ac:10:00:01";
    let (vm, slot) = create(&world, &format!("--hook hook --policy test {link}"));
    Command::new(world.path("hook")).arg("wake").feed(vm.show().to_string().as_bytes()).ok();
    assert_contains(&inside(&slot, "ip -details link show tap0").run().ok(), "user 4242");
    let preview = vm.preview("3000");
    let run = |script: &str| preview.request("/cgi-bin/run").header("Expect:").data(script).send().ok();
    assert_eq!(run("cat /var/note"), "remembered");
    preview.anonymous("/").send().assert_refused(401, "token_missing");
    vm.preview("3001").get("/").assert_refused(502, "port_closed");
    vm.sh("true").refused("takes Porthole's helper");

    // The gateway's root is the last certificate in the bundle, and the only root that the call needs.
    let root = slot["bundle"].as_str().unwrap().rsplit("-----BEGIN").next().unwrap();
    run(&format!("echo '-----BEGIN{root}' >/var/root.pem"));
    let call = format!(
        "curl -sS --cacert /var/root.pem -H 'Authorization: Bearer {}' https://api.example.test/key",
        slot["env"]["API_KEY"].as_str().unwrap()
    );
    assert_eq!(run(&call), "accepted");
    assert_contains(&run("curl -sS http://www.example.test/"), "Could not resolve");
    assert_contains(&run("curl -sS http://porthole.internal/"), "theirs");
    assert_contains(&run("udhcpc -i eth0 -f -q -n -s /bin/true"), "lease of 172.16.0.2 obtained");

    for (wakes, timer, state) in [(1, "--pause-after", "paused"), (2, "--hibernate-after", "hibernated")] {
        vm.set(&format!("{timer} 1s"));
        vm.wait_for_state(state);
        vm.set(&format!("{timer} never"));
        world.kill("host");
        assert_eq!(run(&call), "accepted");
        vm.assert_is("running", wakes);
    }
    vm.act("stop");
    assert_eq!(kernel_resources_of(&vm.id()), [""; 0]);
    let forward = world.porthole("forward theirs 3000").in_background();
    forward.line_with("forwarding");
    assert_eq!(shell("curl -sS 127.0.0.1:3000").ok(), "their own");
    vm.act("delete");
    assert!(!world.path("vm/pid").exists());
}

#[test]
fn a_container_on_the_veth_gets_previews_and_policy_and_follows_reported_states() {
    let world = World::start();
    world.apply("[[allow]]\nhosts = ['www.example.test']");
    write_hook(&world, "echo $1 >>calls");
    let (container, slot) =
        create(&world, "--veth --hook hook --policy test --address 10.88.0.7/16 --gateway 10.88.0.1");
    let server =
        inside(&slot, &format!("exec /usr/bin/python3 -B {FIXTURES}/app.py 0.0.0.0:3000")).in_background();
    server.line_with("listening");
    let preview = container.preview("3000");
    assert_eq!(preview.get("/respond").ok(), "as asked");
    assert_eq!(
        inside(&slot, "dig +short @10.88.0.1 www.example.test; dig +short @10.88.0.1 other.example.test")
            .run()
            .ok(),
        format!("{PUBLIC}\n")
    );
    assert_eq!(
        inside(&slot, &format!("curl -sS -H 'Host: www.example.test' {PUBLIC}/respond")).run().ok(),
        "as asked"
    );
    assert_eq!(inside(&slot, &format!("curl -sS {PUBLIC}:8080")).run().status, 7);
    let lease = inside(&slot, "busybox udhcpc -i eth0 -f -q -n -s /bin/true 2>&1").run().ok();
    assert_contains(&lease, "lease of 10.88.0.7 obtained");

    for state in ["paused", "running", "paused"] {
        world.cli(&format!("sandbox report theirs {state}")).ok();
        container.assert_is(state, 0);
    }
    assert!(!world.path("calls").exists());
    assert_eq!(preview.get("/respond").ok(), "as asked");
    world.cli("sandbox report theirs gone").ok();
    assert_eq!((world.read("calls"), kernel_resources_of(&container.id())), ("wake\n".into(), vec![]));
    assert_eq!(container.events()[4..], ["paused by platform", "running by traffic", "stopped by platform"]);
}

#[test]
fn a_hook_that_fails_or_hangs_changes_nothing_and_its_cause_reaches_only_the_operator() {
    let world = World::with_edge("[host]\nhook_timeout = '3s'");
    write_hook(&world, "test -e \"$(sed 's/.*\"netns\":\"\\([^\"]*\\)\".*/\\1/')\"");
    let (theirs, _) = create(&world, "--veth --hook hook");
    let preview = theirs.preview("3000");
    ["stop", "start", "pause"].into_iter().for_each(|action| theirs.act(action));
    for (script, cause) in [
        ("echo no capacity in rack 7 >&2; exit 3", "rack 7"),
        ("sleep 1000 & echo $! >sleeper; wait", "did not finish in 3s"),
    ] {
        write_hook(&world, script);
        let refused = preview.get("/");
        refused.assert_refused(503, "wake_failed");
        assert!(!refused.body.contains(cause));
        assert_contains(theirs.show()["failure"].as_str().unwrap(), cause);
        theirs.assert_is("paused", 0);
    }
    eventually("what the hook started has ended", || {
        process_status(world.read("sleeper").trim().parse().unwrap(), "Pid").is_none()
    });

    write_hook(&world, "echo $1 >>calls; test $1 = wake");
    theirs.act("resume");
    world.cli("sandbox pause theirs").refused("the pause hook failed");
    theirs.assert_is("running", 0);
    theirs.act("delete");
    assert_eq!(world.read("calls"), "wake\npause\nwake\nstop\n");
}

#[test]
fn a_hook_does_not_outlive_the_host_that_called_it() {
    let world = World::start();
    write_hook(&world, "test $1 = pause || exit 0; sleep 1000 & echo $! >sleeper; wait");
    create(&world, "--veth --hook hook");
    let _pause = world.porthole("sandbox pause theirs").in_background();
    eventually("the hook runs", || world.path("sleeper").metadata().is_ok_and(|file| file.len() > 0));
    world.kill("host");
    eventually("the hook has ended", || {
        process_status(world.read("sleeper").trim().parse().unwrap(), "Pid").is_none()
    });
}

#[test]
fn after_a_platforms_outage_the_next_visitor_still_wakes_the_guest() {
    let world = World::start();
    write_hook(&world, "echo $1 >>calls; yes; exit 1");
    let (theirs, _) = create(&world, "--veth --hook hook");
    world.cli("sandbox pause theirs").refused("the pause hook failed");
    theirs.assert_is("paused", 0);
    world.cli("sandbox report theirs gone").ok();
    theirs.preview("3000").get("/").assert_refused(503, "wake_failed");
    assert_eq!(world.read("calls"), "pause\nwake\nwake\nstop\n");
}

#[test]
fn a_hooks_url_gets_a_signed_post() {
    let world = World::start();
    let platform = TcpListener::bind("127.0.0.1:9000").unwrap();
    let (theirs, _) = create(&world, "--hook http://127.0.0.1:9000/vms --label vm=42");
    let mut pause = world.porthole("sandbox pause theirs").in_background();
    let told = WebhookCall::accept(&world, &platform).respond("204 No Content", "");
    assert_eq!(pause.wait(), Some(0));
    drop(platform);

    assert_eq!([&told["action"], &told["labels"]["vm"], &told["slot"]["tap"]], ["pause", "42", "guest0"]);
    theirs.preview("3000").get("/").assert_refused(503, "wake_failed");
}

#[test]
fn unsupported_options_and_actions_of_an_external_sandbox_are_refused() {
    let world = World::start();
    for (flags, reason) in [
        ("--driver external --pause-after 1m", "needs a hook"),
        ("--driver external -- sleep 1", "has no command"),
        (
            "--driver external --address 10.0.0.2/24 --gateway 10.1.0.1",
            "must be another address in the guest's network",
        ),
        ("--driver external --hook /etc/passwd", "cannot be run"),
        ("--hook /bin/true", "only the external driver"),
    ] {
        world.cli(&format!("sandbox create theirs {flags}")).refused(reason);
    }
    let (theirs, _) = create(&world, "");
    for action in ["pause", "hibernate", "stop"] {
        world.cli(&format!("sandbox {action} theirs")).refused(&format!("has no hook to {action} it with"));
        theirs.assert_is("running", 0);
    }
    world.kill("host");
    theirs.assert_is("running", 0);
    world.cli("sandbox fork theirs child").refused("has the external driver");
    world.cli("helper helper").ok();
    assert_contains(&Command::new(world.path("helper")).run().stderr, "porthole-guest serve");
}

#[test]
fn a_helper_that_shares_no_version_with_the_host_is_refused_by_name() {
    let world = World::start();
    let (theirs, slot) = create(&world, "--veth --helper");
    let mut helper =
        inside(&slot, &format!("exec /usr/bin/python3 -u {FIXTURES}/faulty_helper.py")).in_background();
    helper.line_with("listening");
    helper.type_line("newer");
    helper.line_with("newer");
    theirs
        .sh("true")
        .refused("helper speaks versions 200 to 201 of the protocol, and this host versions 1 to");
}
