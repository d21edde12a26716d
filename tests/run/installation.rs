//! Which installation a run uses, and what it leaves behind.

use rustix::process::Signal;

use super::*;

#[test]
fn runs_share_an_embedded_installation_which_the_last_one_stops() {
    let world = new_machine();
    let mut first = in_project(&world, "run cat").stderr(world.log_file()).in_background();
    first.type_line("running");
    first.line_with("running");
    let second = in_project(&world, "run echo hello").run();
    assert_contains(&second.stderr, "reached: nothing");
    let is_vm = in_project(&world, "status").run().ok().lines().any(|line| line.ends_with("  KVM"));
    assert!(is_vm || second.stderr.contains("cannot use a VM, so the sandbox shares this machine's kernel"));
    assert_eq!(second.ok(), "hello\n");
    assert_eq!(in_project(&world, "run no-such-program").run().status, 127);

    assert!(is_embedded_running(&world));
    signal(first.pid(), Signal::KILL);
    first.wait();
    eventually("nothing runs any more", || {
        world.sh("grep -ls \"$PWD/[h]ome\" /proc/*/cmdline || true").is_empty()
    });
    assert_eq!(world.sh("ls home/.local/state/porthole/host/sandboxes"), "");
}

#[test]
fn a_kept_sandbox_is_reached_by_the_other_commands() {
    let world = new_machine();
    let kept = run(&world, "--keep", "echo kept >~/note").run();
    let name = kept.stderr.split_whitespace().last().unwrap();
    assert_eq!(
        in_project(&world, &format!("exec {name} cat /home/sandbox/note notes.txt")).run().ok(),
        "kept\nfirst\n"
    );
    in_project(&world, &format!("sandbox delete {name}")).run().ok();
    assert!(!is_embedded_running(&world));
    assert_eq!(in_project(&world, "image list --json").run().ok(), "[]\n");
    assert!(!is_embedded_running(&world));
    run(&world, "--keep", "true").run().ok();
    in_project(&world, "down").run().ok();
    assert!(!is_embedded_running(&world));
}

#[test]
fn a_running_installation_is_used_and_left_as_it_was() {
    let mut world = new_machine();
    let run = |world: &World| {
        let mut command = in_project(
            world,
            "run --dir ../state --driver process --policy test --key MY_KEY=api.example.test",
        );
        command.args(["curl", "-sSo", "/dev/null", "https://www.example.test"]).env("MY_KEY", API_KEY).run()
    };
    world.up();
    world.apply("[[allow]]\nhosts = ['www.example.test']");
    assert_contains(&run(&world).stderr, "reached: www.example.test (1)");
    let counts = ["sandbox", "policy", "secret"]
        .map(|kind| world.cli(&format!("{kind} list --json")).json().as_array().unwrap().len());
    assert_eq!(counts, [0, 1, 0]);

    world.end(Signal::TERM);
    run(&world).refused("is `porthole up` running?");
}

#[test]
fn an_ordinary_user_runs_with_the_machines_tools_and_with_an_image() {
    let (cgroup, world) = (Delegated::new(), new_machine());
    world.make_busybox_image();
    world.derive_image("app", "true", "--config.user app");
    hand_over(&world);
    let as_user = |arguments: &str| {
        // Distributions open these devices to everyone. Here that is done in a mount namespace of the test's own.
        let script = format!(
            "mkdir -p devices; mount -t tmpfs none devices; mknod -m 666 devices/fuse c 10 229; mknod -m 666 devices/tun c 10 200
             mount --bind devices/fuse /dev/fuse; mount --bind devices/tun /dev/net/tun; echo $$ >{}/cgroup.procs; cd project
             exec setpriv --reuid {USER} --regid {USER} --clear-groups ../porthole run {arguments}",
            cgroup.0
        );
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &script]).current_dir(world.path("")).env_clear();
        command.env("PATH", "/usr/bin:/bin").env("HOME", world.path("home")).run()
    };

    let own =
        as_user("--driver process sh -ec 'touch made; git add .; git commit -qm second; ! touch .envrc'");
    assert_contains(&own.stderr, "protected, and left unchanged");
    own.ok();
    world.sh(&format!(
        "cp -r {} kernel; chown -R {USER} kernel; echo 'host.kernel = \"kernel\"' >vm.toml",
        *IMAGE
    ));
    for driver in ["process", "qemu --memory 256M --config ../vm.toml"] {
        let script = "touch ~/own also; id -un; stat -c %U also";
        assert_eq!(
            as_user(&format!("--driver {driver} --image oci:../layout:app sh -ec '{script}'")).ok(),
            "app\napp\n"
        );
    }
    assert_eq!(world.sh(&format!("find project ! -user {USER}")), "");
    eventually("nothing is left", || {
        shell(&format!("grep -qx 'populated 0' {}/cgroup.events", cgroup.0)).status == 0
    });
}
