//! `porthole run`, on a machine where nothing has been set up.

mod agents;
mod asking;
mod folder;
mod installation;
mod permissions;

use std::process::Command;

use crate::harness::*;

/// Owns the project, and is not the caller.
const OWNER: u32 = 4321;

/// Makes a home, and a git repository with one commit. Porthole is not started.
fn new_machine() -> World {
    let world = World::new();
    world.sh(&format!(
        "mkdir home; git init -q project; cd project; echo first >notes.txt; git add .
         git config user.name 'A \"B\" C'; git config user.email abc@example.test; git commit -qm first
         git config --unset user.name; printf '[user]\\nname = A \\\\\"B\\\\\" C\\n[safe]\\ndirectory = *\\n' >../home/.gitconfig
         chown -R {OWNER}:{OWNER} ."
    ));
    world
}

/// `porthole ARGUMENTS` in the project, with an environment that has nothing of Porthole's.
fn in_project(world: &World, arguments: &str) -> Command {
    let mut command = world.porthole(arguments);
    for (name, _) in std::env::vars_os() {
        command.env_remove(name);
    }
    command.env_remove("PORTHOLE_DIR").envs([("PATH", "/usr/bin:/bin"), ("TERM", "xterm-256color")]);
    command.env("HOME", world.path("home")).current_dir(world.path("project"));
    command
}

/// Runs a script, with the mock internet's resolver and root certificate.
fn run(world: &World, flags: &str, script: &str) -> Command {
    let mut command =
        in_project(world, &format!("run --driver process --config ../porthole.toml {flags} sh -ec"));
    command.arg(script);
    command
}

fn is_embedded_running(world: &World) -> bool {
    in_project(world, "status --dir ../home/.local/state/porthole").run().status == 0
}
