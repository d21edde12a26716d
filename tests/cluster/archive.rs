//! Archiving a VM to a folder or to S3, and waking it from the archive.

use std::fs;
use std::process::Command;

use super::*;

/// `objects` returns the number of objects in the archive.
fn archive_and_wake(cluster: &Cluster, objects: impl Fn() -> usize) {
    let [a, b] = cluster.hosts(["a", "b"]);
    inject(cluster);
    let vm = counter(cluster, "--host a --policy test");
    let (id, preview) = (vm.id(), vm.preview("3000"));
    let last = count_beyond(&preview, 15);
    vm.act("archive");
    assert_eq!((&vm.show()["state"], host_of(&vm), objects()), (&json!("archived"), Value::Null, 1));
    assert!(kernel_resources_of(&id).is_empty() && !a.has_files_of(&id));
    cluster.cli("host remove a").ok();
    let bare = cluster.machine("a-bare", "host");
    bare.configure(&bare.read("porthole.toml")[bare.read("porthole.toml").find("[archive").unwrap()..], "");
    cluster.admit(&bare, "");
    cluster.cli("sandbox move counter a-bare").refused("has no [archive]");
    cluster.cli("sandbox pause counter").refused("an archived sandbox cannot be paused");
    vm.act("quarantine");
    cluster.cli("sandbox move counter b").refused("is in quarantine");
    vm.act("release");

    preview.anonymous("/").send().assert_refused(401, "token_missing");
    preview.request("/").header("X-Porthole-Health-Check: 1").send().assert_refused(503, "asleep");
    vm.assert_is("archived", 0);
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| assert!(count(&preview) >= last))));
    vm.assert_is("running", 1);
    assert!(b.runs(&id));
    eventually("it has left the archive", || objects() == 0);
    b.cli("reload").ok();
    assert!(count(&preview) >= last);
    assert_gets_key(&vm);

    // Under emulation, the counter can use enough CPU to keep the VM awake.
    vm.set("--hibernate-after 1s --archive-after 2s --busy-cpu 0");
    vm.wait_for_state("archived");
    let events = vm.events();
    assert_eq!(
        Vec::from_iter(events.iter().filter(|event| event.starts_with("archived"))),
        ["archived by order", "archived by idleness"]
    );
    vm.act("delete");
    assert_eq!(objects(), 0);
}

#[test]
fn a_vm_is_archived_to_a_folder_by_command_or_timer_and_wakes_on_another_host() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = Cluster::start_with("control,edge", &format!("[archive]\nfolder = {:?}", folder.path()));
    archive_and_wake(&cluster, || shell(&format!("find {:?} -type f", folder.path())).ok().lines().count());
}

#[test]
fn a_vm_is_archived_to_s3() {
    let world = World::on_postgres();
    let (_minio, credentials) = (minio(&world), format!("{ACCESS_KEY_ID}:{API_KEY}"));
    let s3 = |request: &str| {
        shell(&format!("curl -fsSk --aws-sigv4 aws:amz:us-east-1:s3 -u {credentials} -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' {request} https://{SERVICES}:9000/sandboxes")).ok()
    };
    s3("-X PUT");
    world.write("credentials", &credentials);
    let bucket = format!(
        "[archive.s3]\nendpoint = 'https://{SERVICES}:9000'\nbucket = 'sandboxes'\nregion = 'us-east-1'\ncredentials = {:?}",
        world.path("credentials")
    );
    let mut cluster = Cluster::from_world(world, "control,edge", &bucket);
    cluster.up();
    archive_and_wake(&cluster, || s3("").matches("<Key>").count());
}

#[test]
fn the_archive_uses_a_virtual_hosted_bucket_and_rewritten_temporary_credentials() {
    let mut world = World::new();
    let _minio = minio_with(&world, &[("MINIO_DOMAIN", "example.test")]);
    let as_root = |service: &str, request: &str| {
        shell(&format!("curl -fsSk --aws-sigv4 aws:amz:us-east-1:{service} -u {ACCESS_KEY_ID}:{API_KEY} https://{SERVICES}:9000{request}")).ok()
    };
    let bucket = "/sandboxes -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD'";
    as_root("s3", &format!("{bucket} -X PUT"));
    let session = as_root("sts", "/ -d 'Action=AssumeRole&Version=2011-06-15'");
    let field = |name: &str| session.split(&format!("<{name}>")).nth(1).unwrap().split('<').next().unwrap();
    let mut credentials = json!({"Version": 1, "AccessKeyId": field("AccessKeyId"), "SecretAccessKey": field("SecretAccessKey")});
    world.write("credentials", &credentials.to_string());
    world.configure(
        "[archive.s3]\nendpoint = 'https://example.test:9000'\nbucket = 'sandboxes'\nregion = 'us-east-1'
         credentials = 'credentials'\nvirtual_hosted = true",
    );
    // Only the bucket's own host name resolves.
    world.write("hosts", &format!("127.0.0.1 localhost\n{SERVICES} sandboxes.example.test\n"));
    let mut up = Command::new("unshare");
    up.args([
        "-m",
        "sh",
        "-c",
        "mount --bind hosts /etc/hosts && exec $0 up --config porthole.toml",
        PORTHOLE,
    ]);
    up.current_dir(world.path("")).env("PORTHOLE_DIR", world.path("state"));
    world.up_with(up);

    let vm = world.create("counter", Driver::Qemu, "--memory 192MiB", SERVE_COUNT);
    let last = count_beyond(&vm.preview("3000"), 1);
    world.cli("sandbox archive counter").refused("Token");
    credentials["SessionToken"] = field("SessionToken").into();
    world.write("credentials", &credentials.to_string());
    vm.act("archive");
    assert_eq!(as_root("s3", bucket).matches("<Key>").count(), 1);
    assert!(count(&vm.preview("3000")) >= last);
}

#[test]
fn a_single_machine_archives_a_vm_encrypted_and_authenticated() {
    let mut world = World::start();
    let vm = world.create("counter", *VM, "--memory 192MiB", SERVE_COUNT);
    let last = count_beyond(&vm.preview("3000"), 15);
    world.cli("sandbox archive counter").refused("have no [archive]");
    world.create("shell", Driver::Process, "", "");
    world.cli("sandbox archive shell").refused("is a process");
    world.cli("sandbox set shell --archive-after 1h").refused("only a VM");

    fs::create_dir(world.path("archive")).unwrap();
    world.restart_with_gateway(&format!("[archive]\nfolder = {:?}", world.path("archive")));
    let vm = world.sandbox("counter");
    let preview = vm.preview("3000");
    let files =
        || Vec::from_iter(fs::read_dir(world.path("archive")).unwrap().map(|file| file.unwrap().path()));
    let archive = || {
        eventually("the archive is empty", || files().is_empty());
        vm.act("archive");
        let file = files().remove(0);
        (fs::read(&file).unwrap(), file)
    };
    ["recovery-key new", "backup before"].iter().for_each(|command| _ = world.cli(command));
    let (earlier, _) = archive();
    assert!(memchr::memmem::find(&earlier, b"Linux version").is_none(), "the guest's memory is readable");
    shell(&format!("mv {0:?} {0:?}-away", world.path("archive"))).ok();
    preview.get("/").assert_refused(503, "wake_failed");
    shell(&format!("mv -T {0:?}-away {0:?}", world.path("archive"))).ok();
    vm.act("resume");

    let (whole, file) = archive();
    let mut changed = whole.clone();
    changed[1 << 20] ^= 1;
    // A well-formed but unencrypted archive with no files.
    let item = |json: Value| {
        let json = json.to_string();
        [&(json.len() as u32).to_be_bytes()[..], &[0; 4], json.as_bytes()].concat()
    };
    let status = json!(porthole_config::lifecycle::Status::default());
    let label = json!({"status": status, "leases": [], "listening": [], "last_use": "2026-01-01T00:00:00Z", "bytes": 0});
    let plain = [item(json!({ "Label": label })), item(json!("End"))].concat();
    for (forged, reason) in [
        (&plain[..], "it is not encrypted"),
        (&earlier, "not encrypted with this sandbox's key"),
        (&changed, "incomplete or damaged"),
        (&whole[..whole.len() - 1], "incomplete or damaged"),
    ] {
        fs::write(&file, forged).unwrap();
        world.cli("sandbox resume counter").refused(reason);
        assert!(vm.show()["state"] == "hibernated" && fs::read(&file).unwrap() == forged);
    }
    fs::write(&file, "").unwrap();
    world.cli("sandbox stop counter").refused("cannot use the sandbox's file in the archive");
    assert!(file.exists());

    // The archive's key survives a master key rotation, and the restore of a backup made before any archive key
    // existed.
    fs::write(&file, whole).unwrap();
    ["master-key rotate", "restore before"].iter().for_each(|command| _ = world.cli(command).ok());
    assert!(count(&preview) >= last);
    let record = format!("state/host/sandboxes/{}/record.json", vm.id());
    eventually("the host has forgotten the key", || !world.read(&record).contains("archive_keys"));
}
