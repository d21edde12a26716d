//! Migration of a sandbox to another host, and rollback when a migration fails.

use std::process::Command;

use super::*;

/// A load that panics if a request fails or the counter decreases.
fn watch_count<'a>(preview: &'a Preview<'_>) -> impl FnMut() + Send + 'a {
    let mut last = 0;
    move || {
        let before = std::mem::replace(&mut last, count(preview));
        assert!(last >= before, "the count went from {before} to {last}");
    }
}

#[test]
fn a_vm_migrates_live_with_memory_and_disk_and_no_request_fails() {
    let cluster = Cluster::start_with("control,edge", "");
    let ([a, b, c], edge) = (cluster.hosts(["a", "b", "c"]), cluster.add("edge", "edge", ""));
    inject(&cluster);
    let vm = counter(&cluster, "--host a --policy test");
    let (id, preview) = (vm.id(), vm.preview("3000"));
    let own = "sha256sum kept; echo $API_KEY; cat /proc/sys/kernel/random/boot_id";
    let before = vm.sh(&format!("head -c 3000000 /dev/urandom >kept; sync; {own}")).ok();
    count_beyond(&preview, 10);

    under_load(
        vec![Box::new(watch_count(&preview)), on_machine(edge.network(), watch_count(&preview))],
        |await_round| {
            await_round();
            let mut mover = cluster.porthole("sandbox move counter b").in_background();
            eventually("the migration has begun", || b.has_files_of(&id));
            cluster.cli("snapshot create counter kept").ok();
            assert_eq!(mover.wait(), Some(0));
            assert!(host_of(&vm) == "b" && b.runs(&id) && !a.runs(&id) && !a.has_files_of(&id));
            count_beyond(&preview, count(&preview));
            assert_gets_key(&vm);

            cluster.cli("host drain a").ok();
            assert_contains(&cluster.cli("host drain b").stdout, "sandboxes moved: 1\nthe snapshot kept");
            cluster.cli("snapshot delete kept").ok();
            assert!(host_of(&vm) == "c" && c.runs(&id) && !b.runs(&id));
            await_round();
        },
    );
    assert_eq!(vm.sh(own).ok(), before);
    assert_gets_key(&vm);
    assert_eq!(vm.events().iter().filter(|event| *event == "moved by order").count(), 2);
    cluster.cli("host remove b").ok();

    // A paused or hibernated VM keeps its state and memory. A stopped VM keeps only its disk.
    cluster.cli("host resume a").ok();
    let last = count(&preview);
    for (action, state, host) in [("pause", "paused", "a"), ("hibernate", "hibernated", "c")] {
        vm.act(action);
        let moved = cluster.cli(&format!("sandbox move counter {host} --json")).json();
        assert_eq!([&moved["state"], &moved["host"]], [state, host]);
        assert!(count(&preview) >= last);
    }
    // The guest's clock still runs after two moves during one pause. Only under KVM, as in `./dev hosts --full`, could it stall.
    vm.act("pause");
    ["a", "c"].into_iter().for_each(|host| _ = cluster.cli(&format!("sandbox move counter {host}")).ok());
    let ticks = vm.sh("cut -d ' ' -f 1 /proc/uptime; head -c 5M /dev/zero | md5sum >/dev/null; cut -d ' ' -f 1 /proc/uptime").ok();
    assert_ne!(ticks.lines().next(), ticks.lines().last());
    vm.act("stop");
    cluster.cli("sandbox move counter").ok();
    assert_contains(&before, &vm.sh("sha256sum kept").ok());
    vm.act("delete");
    assert!(kernel_resources_of(&id).is_empty() && !a.has_files_of(&id) && !c.has_files_of(&id));
}

#[test]
fn a_failed_migration_leaves_the_vm_running_on_the_source() {
    let cluster = Cluster::start_with("control,edge", "");
    let [a, b] = cluster.hosts(["a", "b"]);
    let vm = counter(&cluster, "--host a");
    let (id, preview) = (vm.id(), vm.preview("3000"));
    count_beyond(&preview, 10);
    let assert_has_stayed = || {
        assert_eq!(host_of(&vm), "a");
        count_beyond(&preview, count(&preview));
        eventually("nothing is left at the destination", || !b.runs(&id) && !b.has_files_of(&id));
    };
    let interrupt = |fault: &dyn Fn()| {
        // Throttle the link, so that the fault happens during the transfer.
        a.enter(|| shell("tc qdisc add dev lan root tbf rate 80mbit burst 128k latency 50ms")).ok();
        let mut mover = cluster.porthole("sandbox move counter b").in_background();
        eventually("memory is arriving", || b.runs(&id));
        fault();
        a.enter(|| shell("tc qdisc del dev lan root")).ok();
        mover.wait()
    };

    under_load(vec![Box::new(watch_count(&preview))], |await_round| {
        a.drop_packets(&b.address);
        cluster.cli("sandbox move counter b").refused("cannot reach b");
        a.reconnect();
        assert_has_stayed();

        assert_eq!(interrupt(&|| signal(b.pid_of("host"), Signal::KILL)), Some(1));
        cluster.wait_until_ready();
        assert_has_stayed();

        assert_eq!(interrupt(&|| _ = cluster.cli("host drain b").ok()), Some(1));
        cluster.cli("host resume b").ok();
        assert_has_stayed();

        assert_eq!(interrupt(&|| b.partition()), Some(1));
        await_round();
        b.reconnect();
        cluster.wait_until_ready();
        assert_has_stayed();
    });

    // A source that is partitioned during a migration keeps the VM. No timeout hands the VM to the destination.
    let last = count(&preview);
    assert_eq!(interrupt(&|| a.partition()), Some(1));
    preview.get("/").assert_refused(503, "host_unavailable");
    assert!(host_of(&vm) == "a" && a.runs(&id));
    eventually("the copy is gone", || !b.runs(&id));
    a.reconnect();
    cluster.wait_until_ready();
    eventually("it is served again", || preview.get("/").status == 200);
    assert!(count(&preview) >= last);

    vm.sh("echo kept >unflushed").ok();
    interrupt(&|| {
        a.kill_all();
        assert_contains(&a.cli("down").ok(), "stopped: 1");
    });
    cluster.start(&a);
    assert_eq!(vm.sh("cat unflushed").ok(), "kept\n");
}

#[test]
fn between_prepare_and_commit_of_a_migration_the_vm_runs_nowhere_and_is_not_lost() {
    let cluster = Cluster::start_with("control,edge", "");
    let [a, b] = cluster.hosts(["a", "b"]);
    let vm = counter(&cluster, "--host a");
    let (id, preview) = (vm.id(), vm.preview("3000"));
    let is_prepared = |host: &Member| {
        let record: Value =
            serde_json::from_str(&host.read(&format!("state/host/sandboxes/{id}/record.json")))
                .unwrap_or_default();
        record["pledge"].is_string() && record["pledge"] == record["definition"]["transit"]["ticket"]
    };
    let is_running = |host: &Member| {
        let ask = r#"import socket; qmp = socket.socket(socket.AF_UNIX); qmp.connect("qmp.sock")
qmp.send(b'{"execute": "qmp_capabilities"}{"execute": "query-status"}')
print(next(line for line in qmp.makefile() if "running" in line))"#;
        let folder = host.path(&format!("state/host/sandboxes/{id}"));
        Command::new("/usr/bin/python3")
            .args(["-c", ask])
            .current_dir(folder)
            .run()
            .ok()
            .contains(r#""running": true"#)
    };
    let with_control_away = |fault: &dyn Fn()| {
        let (last, control) = (count_beyond(&preview, 10), cluster.pid_of("control"));
        // Throttle the link, so that control can be stopped before the transfer ends.
        a.enter(|| shell("tc qdisc add dev lan root tbf rate 8mbit burst 128k latency 50ms")).ok();
        let _mover = cluster.porthole("sandbox move counter b").in_background();
        eventually("files are arriving", || b.has_files_of(&id));
        signal(control, Signal::STOP);
        a.enter(|| shell("tc qdisc del dev lan root")).ok();
        eventually("both hosts have prepared", || is_prepared(&a) && is_prepared(&b));
        fault();
        signal(control, Signal::KILL);
        eventually("it is served again", || preview.get("/").status == 200);
        assert!(count(&preview) >= last);
        cluster.wait_until_ready();
    };

    with_control_away(&|| {
        let cgroup = kernel_resources_of(&format!("{id}-on-b")).remove(0);
        std::fs::write(format!("{cgroup}/cgroup.kill"), "1").unwrap();
    });
    assert_eq!(host_of(&vm), "a");
    eventually("nothing is left at the destination", || !b.has_files_of(&id));

    with_control_away(&|| {
        for host in [&a, &b] {
            let killed = host.pid_of("host");
            signal(killed, Signal::KILL);
            eventually("the role is back", || host.pid_of("host") != killed);
        }
        assert!(!is_running(&a) && !is_running(&b));
    });
    eventually("it has arrived", || host_of(&vm) == "b" && !a.has_files_of(&id));
    assert!(is_running(&b));
}

#[test]
fn a_vm_that_was_saved_under_kvm_is_not_moved_to_a_host_without_kvm() {
    let cluster = Cluster::start_with("control,edge", "");
    let ([a], mut b) = (cluster.hosts(["a"]), cluster.machine("b", "host"));
    let hide_kvm = "[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm; exec \"$@\"";
    b.launcher = ["unshare", "--mount", "sh", "-ec", hide_kvm, "sh"].map(String::from).into();
    cluster.admit(&b, "");
    let vm = cluster.create("vm", Driver::Qemu, "--host a", "");
    vm.act("hibernate");
    let shape = format!("state/host/sandboxes/{}/shape.json", vm.id());
    std::fs::write(a.path(&shape), a.read(&shape).replace("\"uses_kvm\":false", "\"uses_kvm\":true"))
        .unwrap();

    cluster.cli("sandbox move vm b").refused("the VM runs under KVM");
    assert_eq!(host_of(&vm), "a");
}

#[test]
fn an_external_sandbox_is_bound_to_another_host_and_keeps_its_url() {
    let cluster = Cluster::start_with("control,edge", "");
    let [_a, b] = cluster.hosts(["a", "b"]);
    let serve = |sandbox: Value| {
        let mut nsenter = Command::new("nsenter");
        nsenter.arg(format!("--net={}", sandbox["slot"]["netns"].as_str().unwrap()));
        let server = nsenter
            .args(["/usr/bin/python3", "-B", &format!("{FIXTURES}/app.py"), "0.0.0.0:3000"])
            .in_background();
        server.line_with("listening");
        server
    };
    let created = cluster.cli("sandbox create theirs --driver external --veth --host a --json").json();
    let (_old, preview) = (serve(created.clone()), cluster.sandbox("theirs").preview("3000"));
    assert_contains(&cluster.cli("host drain a").stdout, "default/theirs: it is external");
    preview.get("/respond?before").ok();

    let moved = cluster.cli("sandbox move theirs b --json").json();
    assert_eq!((&moved["id"], &moved["host"]), (&created["id"], &json!("b")));
    assert_contains(moved["slot"]["netns"].as_str().unwrap(), b.path("").to_str().unwrap());
    let _new = serve(moved);
    assert!(!preview.get("/seen").ok().contains("before"));
}

#[test]
fn a_vm_whose_vmm_lacks_live_migration_migrates_by_hibernating() {
    let (cluster, mock_vmm) = (Cluster::start_with("control,edge", ""), MockVmm::install());
    let [a, b] = ["a", "b"].map(|name| {
        let mut host = cluster.machine(name, "host");
        host.launcher = mock_vmm.launcher();
        cluster.admit(&host, "");
        host
    });
    let _lacking = cluster.hosts(["lacking"]);
    let mut create =
        cluster.porthole("sandbox create counter --driver firecracker --memory 192MiB --host a --image");
    create.args([&IMAGE, "--", "sh", "-c", SERVE_COUNT]).run().ok();
    let vm = cluster.sandbox("counter");
    let (id, preview) = (vm.id(), vm.preview("3000"));
    count_beyond(&preview, 10);
    under_load(vec![Box::new(watch_count(&preview))], |await_round| {
        await_round();
        cluster.cli("sandbox move counter lacking").refused("`firecracker` is not on the PATH");
        cluster.cli("sandbox move counter b").ok();
        count_beyond(&preview, count(&preview));
    });
    assert!(b.runs(&id) && !a.has_files_of(&id));
}
