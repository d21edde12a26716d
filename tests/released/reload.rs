//! A reload from the last release's binary to this build. `./dev upgrade-test` runs this test.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::*;

struct Vm<'a> {
    sandbox: Sandbox<'a>,
    preview: Preview<'a>,
    /// The id of a guest process, which would be gone after a reboot.
    process: String,
}

impl<'a> Vm<'a> {
    fn create(world: &'a World, name: &str) -> Self {
        let sandbox = world.create(name, Driver::Qemu, "--memory 192MiB --policy test", SERVE_HELLO);
        let process =
            sandbox.sh("echo kept >note; setsid sleep 86400 >/dev/null 2>&1 </dev/null & echo $!").ok();
        let vm = Self { preview: sandbox.preview("3000"), sandbox, process: process.trim().into() };
        vm.assert_not_rebooted();
        vm
    }

    /// The preview request comes first, so that the request is what wakes the VM.
    #[track_caller]
    fn assert_works(&self) {
        assert_eq!(self.preview.get("/").ok(), "hello");
        assert_eq!(self.sandbox.sh("cat note").ok(), "kept\n");
        assert_gets_key(&self.sandbox);
    }

    #[track_caller]
    fn assert_not_rebooted(&self) {
        self.assert_works();
        assert_contains(&self.sandbox.sh(&format!("cat /proc/{}/cmdline", self.process)).ok(), "86400");
    }
}

#[test]
#[ignore = "it needs the release's program"]
fn with_the_release_a_reload_fails_no_request_and_every_vm_keeps_running() {
    let world = on_the_release();
    let vms = ["running", "hibernated", "archived"].map(|name| Vm::create(&world, name));
    let [running, hibernated, archived] = &vms;
    hibernated.sandbox.act("hibernate");
    archived.sandbox.act("archive");
    let app = world.app("app");
    app.set("--policy test");
    let preview = app.preview("3000");
    let mut socket = preview.socket();
    world.cli("backup released").ok();

    let loads: Vec<Box<dyn FnMut() + Send>> = vec![
        Box::new(|| assert_eq!(preview.get("/respond").ok(), "as asked")),
        Box::new(|| assert_eq!(running.preview.get("/").ok(), "hello")),
        Box::new(|| assert_gets_key(&app)),
        Box::new(|| assert_gets_key(&running.sandbox)),
    ];
    under_load(loads, |await_round| {
        await_round();
        world.install(PORTHOLE);
        await_round();
        world.cli("reload").ok();
        await_round();
        let inode = |file: PathBuf| fs::metadata(file).unwrap().ino();
        for pid in ROLES.map(|role| world.pid_of(role)).into_iter().chain([world.supervisor()]) {
            assert_eq!(inode(format!("/proc/{pid}/exe").into()), inode(world.path(INSTALLED)));
        }
        assert!(echoes(&mut socket));
    });
    for vm in &vms {
        assert_eq!(vm.sandbox.show()["state"], vm.sandbox.name);
        vm.assert_not_rebooted();
    }
    drop(socket);
    eventually("the release's processes have ended", || {
        ROLES.iter().all(|role| processes_in(role, world.supervisor()).len() == 1)
    });
    world.wait_for_log_entry(json!({ "sandbox": "archived", "host": "api.example.test", "status": 200 }));

    for vm in &vms {
        for action in ["pause", "hibernate"] {
            vm.sandbox.act(action);
            vm.assert_not_rebooted();
        }
        vm.sandbox.act("archive");
        world.cli("restore released").ok();
        vm.assert_not_rebooted();
        vm.sandbox.sh("echo last >>log").ok();
        vm.sandbox.act("stop");
        vm.assert_works();
        assert_eq!(vm.sandbox.sh("cat log").ok(), "last\n");
        vm.sandbox.act("delete");
    }
    assert_eq!(fs::read_dir(world.path("archive")).unwrap().count(), 0);
    assert!(!world.read("log").contains("panicked"));
}
