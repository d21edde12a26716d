//! Background processes in a sandbox.

use porthole_config::sandbox::Driver;

use crate::harness::*;

on_both_drivers!(a_background_process_survives_sleep_and_a_reload_and_can_be_attached_to_again);

fn detach(world: &World, flags: &str, script: &str) -> String {
    let started =
        world.porthole(&format!("exec box --detach --json {flags} -- sh -c")).arg(script).run().json();
    started["id"].as_str().unwrap().into()
}

fn a_background_process_survives_sleep_and_a_reload_and_can_be_attached_to_again(driver: Driver) {
    let world = World::start();
    let sandbox = world.create("box", driver, "", "");
    let id = detach(
        &world,
        "",
        "echo begun >&2; while read word && [ $word != quit ]; do echo got $word; done; exit 3",
    );
    let attach = || world.porthole(&format!("process attach box {id}")).in_background();

    let mut first = attach();
    first.type_line("one");
    first.line_with("got one");
    drop(first);

    sandbox.act(if driver.runs_vm() { "hibernate" } else { "pause" });
    world.cli("reload").ok();
    let so_far = world.cli(&format!("process output box {id}"));
    assert_eq!((so_far.status, &*so_far.stdout, &*so_far.stderr), (0, "got one\n", "begun\n"));

    let mut second = attach();
    second.type_line("two");
    second.line_with("got two");
    second.type_line("quit");
    assert_eq!(second.wait(), Some(3));
    assert_eq!(world.cli("process list box --json").json()[0]["exit"], 3);
}

#[test]
fn only_the_latest_output_is_kept_and_a_process_can_be_killed_or_time_out() {
    let world = World::start();
    world.create("box", Driver::Process, "", "");
    let flood = detach(&world, "", "seq 1000000; exec sleep 1000");
    let output = || world.cli(&format!("process output box {flood}")).ok();
    eventually("all has been written", || output().ends_with("\n1000000\n"));
    assert!((1_000_000..=1 << 20).contains(&output().len()));

    let killed = world.cli(&format!("process kill box {flood} --json")).json();
    assert_eq!(killed["exit"], 137);
    assert_eq!(killed["dropped_bytes"].as_u64().unwrap() + output().len() as u64, 6_888_896);

    let slow = detach(&world, "--timeout 1s", "sleep 1000");
    assert_eq!(world.cli(&format!("process attach box {slow}")).status, 124);
    world.cli("process output box unknown").refused("the sandbox has no process \"unknown\"");
    world.cli("exec box --detach -- no-such-program").refused("cannot run \"no-such-program\"");
}

#[test]
fn a_key_detaches_from_a_process_that_has_a_terminal() {
    let world = World::start();
    world.create("box", Driver::Process, "", "");
    let id = detach(&world, "-t", "echo ready; read word; stty size; exec sleep 1000");
    let mut terminal = Terminal::run(&mut world.porthole(&format!("process attach box {id}")));
    terminal.expect("ready");
    terminal.type_keys("\r");
    terminal.expect("40 200");
    terminal.type_keys("\x1d");
    assert_eq!(terminal.wait(), Some(0));
    assert_contains(&world.cli("process ls box").ok(), "running");
}
