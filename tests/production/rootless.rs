//! `porthole up` as an ordinary user.

use std::process::Command;

use super::*;

fn as_user(world: &World, cgroup: Option<&Delegated>, arguments: &str) -> Command {
    let enter = cgroup.map_or(String::new(), |cgroup| format!("echo $$ >{}/cgroup.procs", cgroup.0));
    let script =
        format!("{enter}\nexec setpriv --reuid {USER} --regid {USER} --clear-groups ./porthole {arguments}");
    let mut command = Command::new("sh");
    command.args(["-ec", &script]).current_dir(world.path("")).env("PORTHOLE_DIR", world.path("state"));
    command
}

#[test]
fn the_core_features_work_and_sandboxes_outlive_the_daemons() {
    let (cgroup, mut world) = (Delegated::new(), World::new());
    hand_over(&world);
    world.up_with(as_user(&world, Some(&cgroup), "up --config porthole.toml"));
    let app = agent(&world, "app");
    let Preview { origin, token, link, .. } = app.preview("3000");
    assert_eq!(app.curl("https://api.example.test/key").ok(), "accepted 200");
    assert_contains(&app.curl(&format!("http://{PUBLIC}/")).ok(), "egress_denied");
    let inside = app.sh(&format!(
        "echo kept >/tmp/note; id -u; grep CapEff /proc/self/status; ls {}",
        world.path("").display()
    ));
    assert_eq!((inside.status, inside.stdout.as_str()), (2, "1000\nCapEff:\t0000000000000000\n"));
    assert_eq!(app.show()["disk"], serde_json::Value::Null);
    world.cli("sandbox set app --disk 1GiB").refused("runs as root");
    for role in ROLES {
        assert_eq!(process_status(world.pid_of(role), "Uid"), Some(USER.to_string()));
    }
    as_user(&world, Some(&cgroup), "reload").run().ok();
    app.act("pause");

    world.end(Signal::KILL);
    world.up_with(as_user(&world, Some(&cgroup), "up --config porthole.toml"));
    assert_eq!(Preview { world: &world, origin, token, link }.get("/respond").ok(), "as asked");
    assert_eq!(world.sandbox("app").sh("cat /tmp/note").ok(), "kept\n");
    as_user(&world, Some(&cgroup), "doctor --config porthole.toml --json")
        .run()
        .stdout
        .find("user namespaces")
        .unwrap();

    world.end(Signal::TERM);
    world.cli("down").refused("belongs to user 54321");
    assert_eq!(as_user(&world, Some(&cgroup), "down --json").run().json()["stopped"], 1);
    eventually("nothing is left", || {
        shell(&format!("grep -qx 'populated 0' {}/cgroup.events", cgroup.0)).status == 0
    });
}

#[test]
fn a_missing_prerequisite_is_reported_with_its_fix() {
    let world = World::new();
    hand_over(&world);
    as_user(&world, None, "up").run().refused("systemd-run --user --scope");
    std::fs::create_dir(world.path("roots")).unwrap();
    as_user(&world, None, "up --dir roots/state").run().refused("use sudo, or set PORTHOLE_DIR");
    let doctor = as_user(&world, None, "doctor --config porthole.toml").run();
    assert!(doctor.status == 1 && doctor.stdout.contains("no cgroup v2 is delegated"), "{doctor:?}");
}
