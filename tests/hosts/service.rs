//! The installed package and its systemd service.

use super::*;

#[test]
#[ignore = "./dev hosts runs it"]
fn the_main_job_works_on_the_base_image_under_kvm_and_survives_an_upgrade() {
    let world = Service::start();
    world.set_secret("example", API_KEY);
    world.apply(INJECT_API_KEY);
    world
        .porthole(&format!("sandbox create web --driver {} --policy test -- sh -c", *VM))
        .arg(SERVE_HELLO)
        .run()
        .ok();
    let web = world.sandbox("web");
    assert_eq!(web.show()["accelerator"]["name"], "kvm");

    let preview = web.preview("3000");
    assert_eq!(preview.get("/").ok(), "hello");
    shell("apt-get install -y --reinstall /var/cache/apt/archives/porthole.deb").ok();
    for (wakes, sleep) in (0..).zip(["pause", "hibernate"]) {
        web.act(sleep);
        preview.anonymous("/").send().assert_refused(401, "token_missing");
        web.assert_is(&format!("{sleep}d"), wakes);
        assert_eq!(preview.get("/").ok(), "hello");
    }
    assert_gets_key(&web);
    assert_contains(&web.curl(&format!("http://{PUBLIC}/")).ok(), "egress_denied");

    web.sh("printf kept >www/note").ok();
    shell("systemctl stop porthole-sandboxes; systemctl start porthole").ok();
    assert_eq!(preview.get("/note").ok(), "kept");
}

/// Gives /dev/kvm back its usual owner and mode.
struct KvmMode;

impl Drop for KvmMode {
    fn drop(&mut self) {
        shell("chown root:kvm /dev/kvm; chmod 660 /dev/kvm");
    }
}

#[test]
#[ignore = "./dev hosts runs it"]
fn kvm_is_used_whenever_a_vmm_may_open_it_and_a_saved_vm_keeps_its_accelerator() {
    let (world, _restore) = (Service::start(), KvmMode);
    let set_mode = |mode| {
        shell(&format!("chown root:root /dev/kvm; chmod {mode} /dev/kvm; systemctl reload porthole")).ok()
    };
    set_mode(666);
    let vm = world.create("vm", Driver::Qemu, "", "");
    assert_eq!(vm.show()["accelerator"]["name"], "kvm");
    vm.sh("printf kept >/tmp/note").ok();
    vm.act("hibernate");

    set_mode(600);
    for command in ["status", "doctor"] {
        assert_contains(&world.cli(command).stdout, "only root may open /dev/kvm");
    }
    world.cli("sandbox resume vm").refused("the VM was saved under KVM: only root may open /dev/kvm");
    set_mode(666);
    assert_eq!(vm.sh("cat /tmp/note").ok(), "kept");
}

#[test]
#[ignore = "./dev hosts runs it"]
fn a_machine_joins_a_cluster_after_its_service_has_started() {
    require_emulated_host();
    let cluster = Cluster::start_with("control,edge", "");
    let machine = cluster.machine("a", "host");
    let token = cluster.cli("host invite a").ok();
    machine.enter(|| {
        std::fs::write("/etc/porthole/porthole.toml", "").unwrap();
        Service::start_here(tempfile::tempdir().unwrap().path());
        shell(&format!(
            "systemctl stop porthole; cp {:?} /etc/porthole
             porthole join --config /etc/porthole/porthole.toml {token}systemctl start porthole",
            machine.path("porthole.toml")
        ))
        .ok();
    });
    eventually("it is ready", || cluster.entry_of("a")["ready"] == true);
    assert_eq!(cluster.web_server(Driver::Process, "--host a").preview("3000").get("/").ok(), "hello");
    shell("systemctl stop porthole-sandboxes").ok();
}
