//! Backups, a full disk, and a store that is too new.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use super::*;

/// Creates a recovery key, and saves the command's stdout and stderr in `file`, as `>FILE 2>&1` would.
fn new_recovery_key(world: &World, file: &str) -> String {
    let Outcome { stdout, stderr, .. } = world.cli("recovery-key new");
    world.write(file, &format!("{stdout}{stderr}"));
    stdout.trim().into()
}

/// Whether the keys in one file are enough to restore a backup on a new machine.
fn opens(world: &World, keys: &str, backup: &str) -> bool {
    let empty = tempfile::tempdir_in(world.path("")).unwrap();
    world.porthole(&format!("restore {backup} --recovery-key {keys} --dir")).arg(empty.path()).run().status
        == 0
}

fn lose_control(world: &mut World) {
    world.end(Signal::TERM);
    fs::remove_dir_all(world.path("state/control")).unwrap();
}

#[test]
fn a_backup_opens_only_for_its_installation_or_with_the_recovery_key() {
    let mut world = World::start();
    agent(&world, "app");
    let master_key = fs::read(world.path("state/control/master-key")).unwrap();
    let early = world.cli("backup early");
    let written = fs::read(world.path("early")).unwrap();
    assert!(
        [&master_key[..], b"api.example.test"]
            .iter()
            .all(|part| memchr::memmem::find(&written, part).is_none())
    );
    assert!(written.starts_with(b"age-encryption.org/v1\n"));
    early.refused("run `porthole recovery-key new`");
    world.cli("recovery-key show").refused("there is no recovery key");

    let key = new_recovery_key(&world, "key");
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    let unwritten = world.porthole("recovery-key new").stdout(full).output().unwrap();
    assert_contains(&String::from_utf8_lossy(&unwritten.stderr), "the recovery key is unchanged");
    world.cli("backup saved").ok();
    assert_eq!(
        shell(&format!("grep -rqF {key} {:?} {:?}", world.path("state/control"), world.path("log"))).status,
        1
    );

    // Keys stolen before a rotation decrypt no later backup, even after an older backup is restored.
    world.write("stolen", &world.read("state/control/backup-keys"));
    world.cli("master-key rotate").ok();
    new_recovery_key(&world, "next-key");
    ["restore early", "restore saved", "backup later"].iter().for_each(|command| _ = world.cli(command).ok());
    let opens_later = ["stolen", "key", "next-key"].map(|keys| opens(&world, keys, "later"));
    assert_eq!(opens_later, [false, false, true]);

    lose_control(&mut world);
    world.write("typo", &key[..key.len() - 1]);
    for (flags, reason) in [
        ("", "--recovery-key"),
        ("--recovery-key next-key", "no key here opens this backup"),
        ("--recovery-key typo", "cut short or mistyped"),
        ("--recovery-key root.pem", "holds no key"),
        ("--recovery-key /dev/zero", "more than 65536 bytes"),
        (&format!("--recovery-key {key}"), "takes a file"),
    ] {
        world.cli(&format!("restore saved {flags}")).refused(reason);
    }
    assert_eq!(fs::read_dir(world.path("state/control")).unwrap().count(), 0);
    world.write("key", &format!("\u{feff}# for the server\n{}", world.read("key")).replace('\n', "\r\n"));
    world.cli("restore saved --recovery-key key").ok();
    world.up();
    assert_eq!(world.sandbox("app").curl("https://api.example.test/key").ok(), "accepted 200");
    world.cli("backup again").ok();
    assert!(opens(&world, "key", "again"));

    // Imitate a new machine, where the package has already started an empty installation.
    let root = world.read("root.pem");
    lose_control(&mut world);
    world.up();
    world.cli("restore later").refused("--recovery-key");
    world.cli("restore later --recovery-key next-key").ok();
    assert_eq!(world.sandbox("app").curl("https://api.example.test/key").ok(), "accepted 200");
    assert_eq!(world.cli("ca").ok(), root);
}

#[test]
fn a_backup_without_the_master_key_is_encrypted_and_needs_only_that_key() {
    let mut world = World::start();
    agent(&world, "app");
    world.cli("backup keyless --without-master-key").ok();
    assert!(memchr::memmem::find(&fs::read(world.path("keyless")).unwrap(), b"api.example.test").is_none());
    fs::copy(world.path("state/control/master-key"), world.path("master-key")).unwrap();
    lose_control(&mut world);

    world.cli("restore keyless").refused("control/master-key");
    fs::copy(world.path("master-key"), world.path("state/control/master-key")).unwrap();
    world.cli("restore keyless").ok();
    world.up();
    assert_eq!(world.sandbox("app").curl("https://api.example.test/key").ok(), "accepted 200");
}

#[test]
fn a_live_restore_reverts_settings_but_not_revocations() {
    let world = World::start();
    let app = agent(&world, "app");
    let (revoked, process) = (app.preview("3000"), app.processes());
    let key = world.cli("key create ci --role admin").ok();
    let gone = world.web_server(Driver::Process, "");
    let of_gone = gone.preview("3000");
    app.set("--delete-after 1h");
    ["port app 3000 --public", "port web 3000 --public", "recovery-key new", "backup saved"]
        .iter()
        .for_each(|command| _ = world.cli(command).ok());
    world.cli("backup saved").refused("--force replaces it");
    world.cli("backup theirs --tenant default").refused("all tenants together");
    assert_eq!(fs::metadata(world.path("saved")).unwrap().mode() & 0o777, 0o600);

    ["revoke app", "key revoke ci", "secret delete example", "master-key rotate"]
        .iter()
        .for_each(|command| _ = world.cli(command).ok());
    world.cli("port app 3000 --private").ok();
    app.set("--delete-after never");
    gone.act("delete");
    world.apply("");
    let master_key = fs::read(world.path("state/control/master-key")).unwrap();
    let (later, newer) = (app.preview("3000"), world.create("newer", Driver::Process, "", "").id());
    world.cli("restore saved").refused("such as default/newer: --delete-newer");
    let whole = fs::read(world.path("saved")).unwrap();
    let mut changed = whole.clone();
    changed[whole.len() / 2] ^= 1;
    for damaged in [&whole[..whole.len() / 2], &whole[..100], &changed, b"nonsense", b""] {
        fs::write(world.path("damaged"), damaged).unwrap();
        world.cli("restore damaged --delete-newer").refused("not a Porthole backup, or it is damaged");
    }
    assert_eq!(names(&world.cli("sandbox list --json").json()), ["app", "newer"]);

    world.cli("restore saved --delete-newer").ok();
    assert_eq!(app.curl("https://api.example.test/key").ok(), "accepted 200");
    assert!(process.iter().all(|pid| app.processes().contains(pid)));
    revoked.get("/").assert_refused(401, "token_invalid");
    of_gone.get("/").assert_refused(401, "token_invalid");
    [&revoked, &of_gone]
        .iter()
        .for_each(|preview| preview.anonymous("/").send().assert_refused(401, "token_missing"));
    assert_eq!(app.show()["sleep"]["delete_after"], "never");
    later.get("/").ok();
    let by_key =
        world.curl("http://127.0.0.1:7070/v1/key").header(&format!("Authorization: Bearer {}", key.trim()));
    assert_eq!(by_key.send().status, 401);
    assert_contains(&world.cli("audit").ok(), "DELETE /v1/secrets/example");
    eventually("the newer one is gone", || kernel_resources_of(&newer).is_empty());
    assert!(fs::read(world.path("state/control/master-key")).unwrap() == master_key);
    for file in ["porthole.db", "porthole.db-wal"]
        .map(|file| fs::read(world.path("state/control").join(file)).unwrap())
    {
        assert!(memchr::memmem::find(&file, &master_key).is_none());
    }
}

#[test]
fn restoring_a_lost_store_keeps_running_sandboxes() {
    let mut world = World::start();
    let Preview { origin, token, link, .. } = agent(&world, "app").preview("3000");
    ["recovery-key new", "backup saved", "backup keyless --without-master-key"]
        .iter()
        .for_each(|command| _ = world.cli(command).ok());
    world.end(Signal::KILL);
    eventually("control has ended", || std::net::TcpStream::connect("127.0.0.1:7070").is_err());
    fs::remove_file(world.path("state/control/master-key")).unwrap();

    world.cli("restore keyless").refused("this backup has no master key");
    world.cli("restore saved").ok();
    world.up();
    world.sandbox("app").assert_is("running", 0);
    assert_eq!(world.sandbox("app").curl("https://api.example.test/key").ok(), "accepted 200");
    assert_eq!(Preview { world: &world, origin, token, link }.get("/respond").ok(), "as asked");
}

#[test]
fn a_store_from_a_newer_release_is_refused_and_left_as_it_is() {
    const USER_VERSION: u64 = 60;
    let mut world = World::start();
    // Backups of 0.1.0 are not encrypted, so the test can edit the schema version.
    shell(&format!("tar -xOf '{FIXTURES}/released/0.1.0.tar.gz' backup >{:?}", world.path("saved"))).ok();
    let age = |file| {
        fs::File::options()
            .write(true)
            .open(file)
            .unwrap()
            .write_all_at(&99_u32.to_be_bytes(), USER_VERSION)
            .unwrap()
    };
    age(world.path("saved"));
    world.cli("restore saved").refused("a newer Porthole has written it");

    world.end(Signal::TERM);
    let store = world.path("state/control/porthole.db");
    fs::remove_file(world.path("state/control/porthole.db-wal")).unwrap();
    fs::copy(world.path("saved"), &store).unwrap();
    world.cli("up --config porthole.toml").refused("a newer Porthole has written it");
    assert!(fs::read(store).unwrap() == fs::read(world.path("saved")).unwrap());
}

#[test]
fn on_a_full_disk_changes_are_refused_but_previews_revocation_and_deletion_work() {
    let (_disk, mut world);
    world = World::new();
    _disk = SmallDisk::under(&world, "96m");
    world.up();
    let (app, hog) = (agent(&world, "app"), world.create("hog", Driver::Process, "", ""));
    let preview = app.preview("3000");
    app.act("pause");
    assert_contains(&hog.sh("cat /dev/zero >all").stderr, "No space left");
    // One sandbox cannot fill the disk, so the test takes the rest.
    hog.sh("sync -f .").ok();
    let filled = shell(&format!("cat /dev/zero >{}", world.path("state/rest").display()));
    assert_contains(&filled.stderr, "No space left");

    for command in ["sandbox create more", "url app 3000", "policy apply policy.toml", "backup saved"] {
        world.cli(command).refused("the disk is full");
    }
    assert_eq!(world.api("PUT", "/v1/secrets/a").data(r#"{"value": "b"}"#).send().status, 507);
    assert_eq!(preview.get("/respond").ok(), "as asked");
    ROLES.into_iter().for_each(|role| world.kill(role));
    assert_eq!(preview.get("/respond").ok(), "as asked");
    assert_eq!(app.curl("https://api.example.test/key").ok(), "accepted 200");

    world.cli("revoke app").ok();
    preview.get("/").assert_refused(401, "token_invalid");
    hog.act("delete");
    world.create("more", Driver::Process, "", "");
    world.wait_for_log_entry(json!({"host": "api.example.test", "status": 200}));
}
