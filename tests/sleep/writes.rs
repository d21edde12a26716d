//! What a VM has written survives its stops and hibernations.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::process::Command;
use std::thread;

use porthole_wire::helper::{Frame, Job, MAX_FROM_GUEST, PORT, Reply, Request, Task};
use rustix::process::Signal;

use super::*;

const GUEST_ADDRESS: &str = "192.0.0.2";

/// Sends a frame to the sandbox's helper, as the host role does. Returns the frames that come back.
fn send_to_helper(sandbox: &Sandbox<'_>, frame: &[u8]) -> impl Iterator<Item = Frame> + use<> {
    let slot = File::open(sandbox.world.path(&format!("state/host/slots/{}", sandbox.id()))).unwrap();
    let connect = move || {
        rustix::thread::move_into_link_name_space(slot.as_fd(), None).unwrap();
        TcpStream::connect((GUEST_ADDRESS, PORT)).unwrap()
    };
    let mut helper = thread::spawn(connect).join().unwrap();
    helper.write_all(frame).unwrap();
    std::iter::from_fn(move || Frame::read(&mut helper, MAX_FROM_GUEST).ok())
}

fn damage_saved_memory(vm: &Sandbox<'_>) {
    let file = match *VM {
        Driver::Firecracker => "saved/state",
        Driver::CloudHypervisor => "saved/state.json",
        _ => "devices",
    };
    vm.world.write(&format!("state/host/sandboxes/{}/{file}", vm.id()), "damaged");
}

#[test]
fn a_stop_keeps_every_write_of_a_program_that_ignores_sigterm() {
    let world = World::start();
    assert_a_stop_keeps_every_write(&world.create("vm", *VM, "", ""));
}

/// The release's VMs keep its helper, which speaks protocol version 1. The release's homes are plain folders.
#[test]
#[ignore = "it needs the release's program"]
fn with_the_release_a_guest_that_it_started_loses_no_write_and_can_be_forked() {
    let mut world = World::new();
    let mut up = Command::new(std::env::var("PORTHOLE_TEST_RELEASED").unwrap());
    up.args(["up", "--config", "porthole.toml"])
        .current_dir(world.path(""))
        .env("PORTHOLE_DIR", world.path("state"));
    world.up_with(up);
    world.create("vm", *VM, "", "").act("hibernate");
    world.create("box", Driver::Process, "", "").sh("printf kept >note").ok();
    world.end(Signal::TERM);
    world.up();

    let (vm, sandbox) = (world.sandbox("vm"), world.sandbox("box"));
    assert!(sandbox.show()["disk"].is_null());
    sandbox.act("stop");
    assert_eq!(sandbox.sh("cat note").ok(), "kept");
    assert!(sandbox.show()["disk"].is_string());

    world.cli("sandbox fork vm child").ok();
    world.cli("sandbox fork child grandchild").ok();
    let boot_id = |name| world.sandbox(name).sh("cat /proc/sys/kernel/random/boot_id").ok();
    assert_eq!(HashSet::from(["vm", "child", "grandchild"].map(boot_id)).len(), 3);
    assert_a_stop_keeps_every_write(&world.sandbox("child"));

    vm.sh("printf unsynced >note").ok();
    vm.act("pause");
    vm.act("hibernate");
    damage_saved_memory(&vm);
    vm.act("stop");
    assert_eq!(vm.sh("cat note").ok(), "unsynced");
}

fn assert_a_stop_keeps_every_write(vm: &Sandbox<'_>) {
    let mut writer = vm.exec("trap '' TERM; while echo $((count += 1)) >>log; do echo $count; done");
    let writer = thread::spawn(move || writer.run());
    eventually("it writes", || vm.sh("test -s log").status == 0);
    vm.act("stop");
    let (acknowledged, kept) = (writer.join().unwrap().stdout.lines().count(), vm.sh("wc -l <log").ok());
    assert!(
        acknowledged > 0 && kept.trim().parse::<usize>().unwrap() >= acknowledged,
        "{kept} of {acknowledged}"
    );
}

/// An `exec` that was in flight when a stop began can reach the helper after the disk has been flushed.
#[test]
fn no_program_starts_after_the_last_flush() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "", "");
    let shutdown = Frame::Request(Request::Shutdown).encode();
    assert_eq!(send_to_helper(&sandbox, &shutdown).next(), Some(Frame::Reply(Reply::Done)));
    let job = Job::new(Task::Shell(Some("echo late >>log".into())));
    let exec = Frame::Request(Request::Exec { job: job.into(), env: BTreeMap::new() }).encode();
    assert_eq!(
        send_to_helper(&sandbox, &exec).find(|frame| matches!(frame, Frame::Exit(_))),
        Some(Frame::Exit(126))
    );
}

#[test]
fn the_helper_replies_to_an_unknown_request_with_its_protocol_versions() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "", "");
    let response = send_to_helper(&sandbox, b"\0\0\0\0\x09\"Unknown\"").next();
    assert_contains(&format!("{response:?}"), "does not understand the request: it speaks versions 1 to");
}

#[test]
fn damaged_saved_memory_fails_the_wake_but_loses_no_disk_write() {
    let world = World::start();
    let web = world.web_server(*VM, "");
    web.preview("3000").get("/").ok();
    for before in ["resume", "pause"] {
        web.sh(&format!("printf unsynced >www/{before}")).ok();
        web.act(before);
        web.act("hibernate");
        damage_saved_memory(&web);
        web.preview("3000").get("/").assert_refused(503, "wake_failed");
        assert_contains(web.show()["failure"].as_str().unwrap(), "cannot load the saved VM");
        web.act("stop");
        assert_eq!(web.preview("3000").get(&format!("/{before}")).ok(), "unsynced");
    }
}

#[test]
fn slow_an_unresponsive_guest_is_still_hibernated_and_stopped() {
    let world = World::start();
    let vm = world.create("vm", *VM, "", "");
    let _cut_off = vm.exec("ip link set eth0 down").in_background();
    let slot = world.path(&format!("state/host/slots/{}", vm.id()));
    let knock = format!("nsenter --net={} busybox nc -w 1 {GUEST_ADDRESS} {PORT} -e true", slot.display());
    eventually("the guest is silent", || shell(&knock).status != 0);
    vm.act("hibernate");
    assert_contains(&world.read("log"), "disk may not be flushed");
    vm.act("stop");
    vm.sh("true").ok();
}

#[test]
fn slow_no_acknowledged_append_is_lost_amid_stops_and_hibernations() {
    const ROUNDS: usize = 24;
    let world = World::start();
    let vm = world.create("vm", *VM, "", "");
    let acknowledged = std::sync::Mutex::new(Vec::new());
    // The last two writers finish at about the end of a stop's grace period.
    let writers = ["", "", "trap '' TERM; sleep 2;", "trap '' TERM; sleep 2.2;"].into_iter().enumerate();
    let writers = writers.map(|(writer, delay)| {
        let (vm, acknowledged, mut count) = (&vm, &acknowledged, 0);
        Box::new(move || {
            count += 1;
            let line = format!("{writer}-{count}");
            if vm.sh(&format!("{delay} echo {line} >>log")).status == 0 {
                acknowledged.lock().unwrap().push(line);
            }
        }) as Box<dyn FnMut() + Send>
    });
    under_load(writers.collect(), |await_each_writer| {
        let rounds = [&["stop"][..], &["hibernate", "stop"], &["hibernate"], &["pause", "hibernate", "stop"]];
        for actions in rounds.iter().cycle().take(ROUNDS) {
            await_each_writer();
            actions.iter().for_each(|action| vm.act(action));
        }
    });
    vm.act("stop");
    let (log, acknowledged) = (vm.sh("cat log").ok(), acknowledged.into_inner().unwrap());
    let kept = HashSet::<&str>::from_iter(log.lines());
    let lost = Vec::from_iter(acknowledged.iter().filter(|line| !kept.contains(line.as_str())));
    println!("{} appends were acknowledged", acknowledged.len());
    assert!(
        lost.is_empty() && acknowledged.len() > ROUNDS,
        "of {}, these are lost: {lost:?}",
        acknowledged.len()
    );
}
