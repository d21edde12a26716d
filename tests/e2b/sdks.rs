//! The unmodified SDKs, with nothing but the variables that `porthole e2b env` prints.

use std::process::Command;

use crate::harness::*;

#[test]
fn a_program_in_each_language_runs_with_only_the_variables_changed() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    world.write("e2b.toml", &format!("name = 'e2b'\n{INJECT_API_KEY}"));
    world.cli("policy apply e2b.toml").ok();
    assert_eq!(python(&world, "e2b_tour.py"), "hello\naccepted\nFalse\nhello\nTrue\n");
    assert_eq!(node(&world, "e2b-tour.js"), "hello\naccepted\nfalse\nhello\ntrue\n");
}

#[test]
fn commands_and_terminals_lose_no_output() {
    python(&World::start(), "e2b_features.py commands");
}

#[test]
fn files_are_written_watched_and_served_by_signed_urls() {
    python(&World::start(), "e2b_features.py files");
}

#[test]
fn a_timeout_kills_or_pauses_with_either_store() {
    for new in [World::on_sqlite, World::on_postgres] {
        let mut world = new();
        world.up();
        python(&world, "e2b_features.py timeouts");
    }
}

#[test]
fn a_vm_from_an_image_pauses_and_is_copied() {
    let world =
        World::for_images(&format!("[e2b]\ndriver = '{}'\n[e2b.templates.small]\nmemory = '192MiB'", *VM));
    world.make_busybox_image();
    let add_user =
        "echo user:x:1001:100::/home/user:/bin/sh >>etc/passwd; mkdir home/user; chown 1001 home/user";
    world.derive_image("small", add_user, "--config.cmd poweroff");
    world.cli("image add small oci:layout:small").ok();
    python(&world, "e2b_features.py copies");
}

#[test]
fn what_is_not_supported_says_what_to_do_instead() {
    python(&World::start(), "e2b_features.py refusals");
}

#[test]
fn the_javascript_sdk_reaches_every_kind_of_call() {
    node(&World::start(), "e2b-features.js");
}

#[track_caller]
fn python(world: &World, arguments: &str) -> String {
    run(world, &format!("{}/venv/bin/python {FIXTURES}/{arguments}", tools()))
}

/// The script goes in on stdin, so that its imports are found in the tools' folder.
#[track_caller]
fn node(world: &World, script: &str) -> String {
    run(world, &format!("cd {}; node/bin/node --input-type module <{FIXTURES}/../browser/{script}", tools()))
}

/// Gives the command the mock internet's DNS server, which resolves previews.
#[track_caller]
fn run(world: &World, command: &str) -> String {
    world.write("resolv.conf", "nameserver 127.0.0.1\n");
    let script = format!("mount --bind resolv.conf /etc/resolv.conf\n{}{command}", world.cli("e2b env").ok());
    let mut shell = Command::new("unshare");
    shell.args(["--mount", "sh", "-ec", &script]).env_clear().env("PATH", std::env::var("PATH").unwrap());
    shell.current_dir(world.path("")).run().ok()
}
