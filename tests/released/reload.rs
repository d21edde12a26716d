//! A reload from the release to this program. It is what `./dev upgrade-test` runs.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::*;

const SERVE: &str =
    "mkdir -p www; printf hello >www/index.html; exec busybox httpd -f -p 127.0.0.1:3000 -h www";

struct Vm<'a> {
    sandbox: Sandbox<'a>,
    preview: Preview<'a>,
    /// The id of a process that would not outlast a restart.
    process: String,
}

impl<'a> Vm<'a> {
    fn create(world: &'a World, name: &str) -> Self {
        let sandbox = world.create(name, Driver::Qemu, "--memory 192MiB --policy test", SERVE);
        let process =
            sandbox.sh("echo kept >note; setsid sleep 86400 >/dev/null 2>&1 </dev/null & echo $!").ok();
        let vm = Self { preview: sandbox.preview("3000"), sandbox, process: process.trim().into() };
        vm.assert_goes_on();
        vm
    }

    /// The visit comes first, so that it is what wakes the VM.
    #[track_caller]
    fn assert_works(&self) {
        assert_eq!(self.preview.get("/").ok(), "hello");
        assert_eq!(self.sandbox.sh("cat note").ok(), "kept\n");
        assert_gets_key(&self.sandbox);
    }

    #[track_caller]
    fn assert_goes_on(&self) {
        self.assert_works();
        assert_contains(&self.sandbox.sh(&format!("cat /proc/{}/cmdline", self.process)).ok(), "86400");
    }
}

#[test]
#[ignore = "it needs the release's program"]
fn with_the_release_a_reload_fails_no_request_and_every_vm_goes_on() {
    let world = on_the_release();
    let vms = ["running", "hibernated", "archived"].map(|name| Vm::create(&world, name));
    let [running, hibernated, archived] = &vms;
    hibernated.sandbox.order("hibernate");
    archived.sandbox.order("archive");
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
    under_load(loads, |gone_on| {
        gone_on();
        world.install(PORTHOLE);
        gone_on();
        world.cli("reload").ok();
        gone_on();
        let inode = |file: PathBuf| fs::metadata(file).unwrap().ino();
        for pid in ROLES.map(|role| world.pid_of(role)).into_iter().chain([world.supervisor()]) {
            assert_eq!(inode(format!("/proc/{pid}/exe").into()), inode(world.path(INSTALLED)));
        }
        assert!(echoes(&mut socket));
    });
    for vm in &vms {
        assert_eq!(vm.sandbox.show()["state"], vm.sandbox.name);
        vm.assert_goes_on();
    }
    drop(socket);
    eventually("the release's processes have ended", || {
        ROLES.iter().all(|role| processes_in(role, world.supervisor()).len() == 1)
    });
    world.logged(json!({ "sandbox": "archived", "host": "api.example.test", "status": 200 }));

    for vm in &vms {
        for order in ["pause", "hibernate"] {
            vm.sandbox.order(order);
            vm.assert_goes_on();
        }
        vm.sandbox.order("archive");
        world.cli("restore released").ok();
        vm.assert_goes_on();
        vm.sandbox.sh("echo last >>log").ok();
        vm.sandbox.order("stop");
        vm.assert_works();
        assert_eq!(vm.sandbox.sh("cat log").ok(), "last\n");
        vm.sandbox.order("delete");
    }
    assert_eq!(fs::read_dir(world.path("archive")).unwrap().count(), 0);
    assert!(!world.read("log").contains("panicked"));
}
