//! Running programs in a sandbox.

use porthole_config::sandbox::Driver;

use crate::harness::*;

on_both_drivers!(
    exec_carries_streams_status_and_environment,
    exec_wakes_the_sandbox_and_ends_when_it_is_deleted,
    exec_takes_a_terminal_a_folder_variables_and_a_timeout,
);

fn exec_carries_streams_status_and_environment(driver: Driver) {
    let world = World::start();
    let sandbox = world.create("box", driver, "--env GREETING=a=b", "");

    let outcome = sandbox.sh("echo $GREETING $(hostname); echo oops >&2; exit 5");
    assert_eq!((outcome.status, &*outcome.stdout, &*outcome.stderr), (5, "a=b box\n", "oops\n"));
    assert_eq!(sandbox.sh("kill -9 $$").status, 137);
    assert_eq!(world.cli("exec box -- no-such-program").status, 127);

    let input: String = (0..200_000).map(|line| format!("{line}\n")).collect();
    assert!(sandbox.exec("cat").feed(input.as_bytes()).ok() == input);

    let mut conversation = sandbox.exec("while read word; do echo got $word; done").in_background();
    conversation.type_line("this");
    conversation.line_with("got this");

    world.cli("sandbox set box --env GREETING=changed").ok();
    assert_eq!(sandbox.sh("printf $GREETING").ok(), "changed");
    assert_eq!(sandbox.sh("grep -q 'BEGIN CERT' $SSL_CERT_FILE && cmp $NODE_EXTRA_CA_CERTS /etc/ssl/certs/ca-certificates.crt").status, 0);
}

#[test]
fn exec_returns_when_its_program_exits_and_a_disconnect_kills_the_program() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "", "");
    let is_alive = |pid: &str| sandbox.sh(&format!("kill -0 {pid}")).status == 0;

    let left_running = sandbox.sh("sleep 1000 & echo $!").ok();
    assert!(is_alive(&left_running));

    let client = sandbox.exec("echo $$; exec sleep 1000").in_background();
    let pid = client.line_with("");
    drop(client);
    eventually("the program has been killed", || !is_alive(&pid));
}

fn exec_wakes_the_sandbox_and_ends_when_it_is_deleted(driver: Driver) {
    let world = World::start();
    let sandbox = world.create("box", driver, "", "");
    sandbox.act("pause");
    let mut client = sandbox.exec("echo awake; exec sleep 1000").in_background();
    client.line_with("awake");
    sandbox.assert_is("running", 1);

    sandbox.act("delete");
    assert_eq!(client.wait(), Some(1));
}

#[test]
fn a_program_that_leaves_its_input_unread_keeps_its_output_and_status() {
    let world = World::start();
    let outcome = world
        .create("box", Driver::Process, "", "")
        .exec("head -n 1; exit 5")
        .feed(&b"line\n".repeat(4 << 20));
    assert_eq!((outcome.status, &*outcome.stdout), (5, "line\n"), "{outcome:?}");
}

#[test]
fn a_sandbox_outlives_its_command_and_keeps_the_output() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "", "echo boom >&2; exit 3");
    eventually("it has ended", || {
        world.cli("sandbox output box").ok() == "boom\nporthole: the command ended with status 3\n"
    });
    assert_contains(&world.api("GET", "/v1/sandboxes/box/output").send().ok(), "boom");
    sandbox.assert_is("running", 0);
}

fn exec_takes_a_terminal_a_folder_variables_and_a_timeout(driver: Driver) {
    let world = World::start();
    world.create("box", driver, "--env A=sandbox --env B=sandbox", "");
    let exec =
        |flags: &str, script: &str| world.porthole(&format!("exec box {flags} -- sh -c")).arg(script).run();

    assert_eq!(exec("--cwd /tmp --env A=own", "echo $PWD $A $B").ok(), "/tmp own sandbox\n");
    assert_eq!(exec("-t", "test -t 0 && stty size").ok(), "24 80\r\n");
    let missing = exec("--cwd /nowhere", "true");
    assert_eq!(
        (missing.status, &*missing.stderr),
        (126, "porthole: there is no working folder \"/nowhere\"\n")
    );

    let timed_out = exec("--timeout 1s", "trap '' TERM; sleep 1000 & echo $!; wait");
    assert_eq!(timed_out.status, 124);
    eventually("its child is dead too", || exec("", &format!("kill -0 {}", timed_out.stdout)).status != 0);
    assert_eq!(exec("--timeout 1h", "kill -9 $$").status, 137);

    let other = exec("--user 1234:56", "echo $(id -u) $(id -g) >/dev/stdout");
    if driver.runs_vm() {
        assert_eq!(other.ok(), "1234 56\n");
        assert_contains(&exec("--user nobody-here", "true").stderr, "no user named \"nobody-here\"");
        exec("", "cd; cd ..; rm -r root").ok();
        assert_eq!(exec("", "pwd").ok(), "/\n");
    } else {
        assert_eq!(other.status, 126);
        assert_contains(&other.stderr, "only one user");
    }
}

#[test]
fn a_terminal_passes_on_keys_and_size_and_is_restored() {
    let world = World::start();
    world.create("box", Driver::Process, "", "");
    let script = "trap 'stty size' WINCH; trap 'exit 7' INT; echo $TERM; while :; do sleep 0.1; done";
    let mut terminal =
        Terminal::run(world.porthole("exec box -it -- sh -c").arg(script).env("TERM", "vt220"));
    terminal.expect("vt220");
    terminal.resize(132, 50);
    terminal.expect("50 132");
    terminal.type_keys("\x03");
    assert_eq!(terminal.wait(), Some(7));
    assert!(terminal.echoes());
}

#[test]
fn large_input_arrives_and_input_past_the_limit_is_refused_by_name() {
    let world = World::start();
    world.create("box", Driver::Process, "", "");
    let post = |mebibytes: usize, flags: &str| {
        let input = "AAAA".repeat(mebibytes << 18);
        world.write("body", &format!(r#"{{"command": ["wc", "-c"]}} {{"stdin": "{input}"}}"#));
        world.api("POST", "/v1/sandboxes/box/exec").flags(flags).data("@body").send()
    };
    // The output is 3932160, in base64.
    assert_contains(&post(5, "").ok(), "MzkzMjE2MAo=");
    let refused = post(9, "");
    assert_eq!(refused.status, 413);
    assert_contains(&refused.body, "more than 8388608 bytes");

    world.write("body", r#"{"command": ["cat"]} {"stdin": "not base64"}"#);
    assert_contains(
        &world.api("POST", "/v1/sandboxes/box/exec").data("@body").send().body,
        "`stdin` is not base64",
    );
}
