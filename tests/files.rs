//! The files API, and `porthole cp`.

use std::io::Write;
use std::net::TcpStream;

use porthole_config::sandbox::Driver;
use serde_json::Value;

use crate::harness::*;

on_both_drivers!(files_are_written_read_listed_moved_and_deleted, cp_copies_files_and_folders_both_ways,);

fn files(world: &World, method: &str, rest: &str) -> Curl {
    world.api(method, &format!("/v1/sandboxes/box/files{rest}"))
}

fn files_are_written_read_listed_moved_and_deleted(driver: Driver) {
    let world = World::start();
    let sandbox = world.create("box", driver, "", "");
    let call = |method, rest| files(&world, method, rest).send();
    sandbox.act("pause");

    let written = files(&world, "PUT", "?path=a/b%20c&mode=750").data("héllo").send().json();
    assert_eq!([&written["name"], &written["type"], &written["mode"]], ["b c", "file", "750"]);
    sandbox.assert_is("running", 1);
    assert_eq!(sandbox.sh("cat ~/a/b*; ln -s 'b c' a/link; mkfifo a/pipe").ok(), "héllo");
    // A write goes through a link, and keeps the file's mode.
    assert_eq!(files(&world, "PUT", "?path=~/a/link").data("").send().json()["mode"], "750");
    assert_eq!(call("GET", "?path=a/b%20c").ok(), "");
    assert_eq!(call("GET", "/stat?path=a/link").json()["target"], "b c");

    let names = |rest| {
        Vec::from_iter(call("GET", rest).json().as_array().unwrap().iter().map(|file| file["name"].clone()))
    };
    assert_eq!(names("/list?path=a"), ["b c", "link", "pipe"]);
    assert_eq!(names("/list?path=a&after=link"), ["pipe"]);

    files(&world, "POST", "/move").data(r#"{"from": "a", "to": "new/a"}"#).send().ok();
    for (method, rest, status, reason) in [
        ("GET", "?path=a", 404, "cannot read \\\"a\\\": No such file"),
        ("GET", "?path=new", 400, "it is a folder"),
        ("GET", "?path=new/a/pipe", 400, "not a regular file"),
        ("PUT", "?path=new", 400, "it is a folder"),
        ("PUT", "?path=x&mode=4755", 400, "up to 777"),
        ("DELETE", "?path=new", 409, "not empty"),
        ("GET", "?path=", 400, "1 to 4095 bytes"),
        ("GET", "?path=a%00", 400, "NUL"),
    ] {
        let reply = call(method, rest);
        assert!(reply.status == status && reply.body.contains(reason), "{rest}: {reply:?}");
    }
    call("DELETE", "?path=new&recursive=true").ok();
    assert_eq!(sandbox.sh("ls").ok(), "");
}

fn cp_copies_files_and_folders_both_ways(driver: Driver) {
    let world = World::start();
    let sandbox = world.create("box", driver, "", "");
    let local = |script: &str| shell(&format!("cd {:?}; {script}", world.path(""))).ok();
    local(&format!(
        "mkdir -p app/deep/{0} app/empty; head -c 300000 /dev/urandom >app/deep/{0}/data; ln -s deep app/link
         echo 'echo ran' >'app/run me'; chmod 755 'app/run me'; touch \"app/$(printf 'caf\\351')\"",
        "long".repeat(40)
    ));

    world.cli("cp app box:").ok();
    assert_eq!(sandbox.sh("app/run\\ me").ok(), "ran\n");
    world.cli("cp box:app back").ok();
    local("diff -r --no-dereference app back; test -x 'back/run me'");

    world.cli("cp app/. box:/tmp").ok();
    world.cli("cp porthole.toml box:new/").ok();
    world.cli("cp box:new/porthole.toml box:/tmp/renamed").ok();
    world.cli("cp box:/tmp/renamed back").ok();
    local("cmp porthole.toml back/renamed");
    sandbox.sh("test -d /tmp/empty").ok();

    world.cli("cp box:missing .").refused("there is no file or folder \"box:missing\"");
    world.cli("cp porthole.toml other:").refused("there is no sandbox named `other`");
    world.cli("cp app back").refused("neither side is in a sandbox");
}

#[test]
fn links_that_a_guest_sends_are_never_followed() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "", "");
    let outside = world.path("outside").display().to_string();
    shell(&format!("mkdir {outside} {outside}/../got; echo intact >{outside}/file")).ok();

    sandbox.sh(&format!("mkdir out; ln -s {outside} out/folder; ln -s {outside}/file out/file")).ok();
    world.cli("cp box:out/. got").ok();
    sandbox.sh("rm out/*; mkdir out/folder; echo evil | tee out/file out/folder/file").ok();
    world.cli("cp box:out/. got").refused("is a file or a link");
    world.cli("cp box:out/folder got").refused("it is a link");
    world.cli("cp box:out/file got").ok();
    assert_eq!([world.read("outside/file"), world.read("got/file")], ["intact\n", "evil\n"]);
}

#[test]
fn a_write_that_is_cut_off_or_does_not_fit_changes_nothing() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "--disk 32MiB", "");
    sandbox.sh("echo old >file").ok();
    let state = || sandbox.sh("ls -A | grep -v pki; cat file").ok();

    let (mut upload, key) =
        (TcpStream::connect("127.0.0.1:7070").unwrap(), world.read("state/control/api-key"));
    let head = format!("Host: api\r\nAuthorization: Bearer {}\r\nContent-Length: 1000", key.trim());
    write!(upload, "PUT /v1/sandboxes/box/files?path=file HTTP/1.1\r\n{head}\r\n\r\npartial").unwrap();
    eventually("the write has begun", || state().contains("porthole-tmp"));
    drop(upload);
    eventually("the temporary file is gone", || state() == "file\nold\n");

    shell(&format!("truncate -s 64M {:?}", world.path("large"))).ok();
    world.cli("cp large box:file").refused("No space left");
    assert_eq!(state(), "file\nold\n");
}

#[test]
fn a_watch_reports_changes_in_new_subfolders() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "", "");
    let watch = files(&world, "GET", "/watch?path=.&recursive=true").flags("-N -D -").0.in_background();
    watch.line_with("200 OK");
    let next = |path: &str| serde_json::from_str::<Value>(&watch.line_with(path)).unwrap()["change"].clone();

    sandbox.sh("mkdir -p a/b; touch a/b/first").ok();
    assert_eq!(next("a/b/first"), "created");
    files(&world, "PUT", "?path=a/b/second").data("2").send().ok();
    assert_eq!(next("a/b/second"), "created");
    sandbox.sh("echo more >>a/b/second").ok();
    assert_eq!(next("a/b/second"), "modified");
    sandbox.sh("mv a c").ok();
    assert_eq!(next("c/b/first"), "created");
    sandbox.sh("rm c/b/first").ok();
    assert_eq!(next("c/b/first"), "deleted");
}

#[test]
fn a_read_only_key_reaches_neither_files_nor_programs_and_wakes_nothing() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "", "true");
    sandbox.act("pause");
    let key = world.cli("key create reader --role read-only --json").json();
    for command in [
        "cp box:/etc/passwd .",
        "cp porthole.toml box:",
        "process list box",
        "exec box -d true",
        "sandbox output box",
    ] {
        world
            .porthole(command)
            .env("PORTHOLE_API_KEY", key["key"].as_str().unwrap())
            .run()
            .refused("read-only");
    }
    sandbox.assert_is("paused", 0);
}

#[test]
fn slow_five_gigabytes_pass_both_ways_in_flat_memory() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "--disk 6GiB --memory 256MiB", "");
    let local = |script: &str| shell(&format!("cd {:?}; {script}", world.path(""))).ok();
    let peak_kib = || process_status(world.pid_of("control"), "VmHWM").unwrap().parse::<u64>().unwrap();
    local("truncate -s 5G large; echo end >>large");
    let before = peak_kib();

    // The limit on the data segment stands for the command's own memory.
    let cp = |sides| local(&format!("PORTHOLE_DIR=state prlimit --data=1500000000 {PORTHOLE} cp {sides}"));
    cp("large box:");
    assert_eq!(sandbox.sh("stat -c %s large; tail -c 4 large").ok(), "5368709124\nend\n");
    cp("box:large back");
    local("cmp large back");
    assert!(peak_kib() - before < 64 << 10, "from {before} KiB to {} KiB", peak_kib());
}
