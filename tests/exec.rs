//! Running programs in a sandbox.

use porthole_config::sandbox::Driver;

use crate::harness::*;

on_both_drivers!(
    exec_carries_streams_status_and_environment,
    exec_wakes_the_sandbox_and_ends_when_it_is_deleted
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
    sandbox.assert_is("running", 0);
}
