//! The memory and disk that a `process` sandbox may use.

use std::fs;

use porthole_config::Size;
use porthole_config::sandbox::Driver;

use crate::harness::*;

fn shown(sandbox: &Sandbox<'_>, resource: &str) -> u64 {
    serde_json::from_value::<Size>(sandbox.show()[resource].clone()).unwrap().0
}

/// The memory limit in the sandbox's cgroup, under cgroup v1 or v2.
fn memory_limit(sandbox: &Sandbox<'_>) -> u64 {
    let read = format!(
        "cat $(find /sys/fs/cgroup -path '*/porthole-{}/*' -name memory.max -o -path '*/porthole-{0}/*' -name memory.limit_in_bytes)",
        sandbox.id()
    );
    shell(&read).ok().trim().parse().unwrap()
}

#[test]
fn by_default_a_process_sandbox_has_limits_that_are_shown_and_reserve_nothing() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "", "");
    assert_eq!([shown(&sandbox, "memory"), memory_limit(&sandbox)], [4 << 30; 2]);
    assert_contains(&world.cli("sandbox show box").ok(), "4GiB");
    sandbox.sh("test ! -e lost+found").ok();

    let disk = shown(&sandbox, "disk");
    assert!(disk <= 10 << 30);
    assert_contains(&sandbox.sh(&format!("fallocate -l {disk} all")).stderr, "No space left");
    sandbox.sh(&format!("rm all; sync -f .; fallocate -l {} most", disk / 10 * 9)).ok();
    let taken = shell(&format!("du -sm {} | cut -f 1", world.path("state/host/sandboxes").display())).ok();
    assert!(taken.trim().parse::<u32>().unwrap() < 16, "{taken}");

    sandbox.act("stop");
    assert_eq!(shown(&sandbox, "disk"), disk);
    let image = world.path(&format!("state/host/sandboxes/{}/home.img", sandbox.id()));
    eventually("its loop device is free", || {
        shell(&format!("flock --nonblock {} true", image.display())).status == 0
    });
}

#[test]
fn a_process_sandbox_cannot_exceed_its_memory_limit() {
    let world = World::start();
    let agent = world.create("agent", Driver::Process, "--memory 100MiB --cpus 1", "");
    let resident = |mebibytes| {
        agent.python(&format!("b'x' * ({mebibytes} << 20); print(open('/proc/self/status').read())")).run()
    };
    resident(20).ok();
    // With swap, the program may survive with a smaller resident set instead of being killed.
    let greedy = resident(300);
    let peak = greedy
        .stdout
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<u32>().ok());
    assert!(greedy.status == 137 || peak.is_some_and(|peak| peak < 120 << 10), "{greedy:?}");
}

#[test]
fn sandboxes_with_the_default_limit_count_with_the_memory_that_they_use() {
    let world = World::with_edge("[host]\nmemory = '100MiB'");
    let [hog, ..] = ["hog", "small", "smaller"].map(|name| world.create(name, Driver::Process, "", ""));
    // Page cache does not count as used memory.
    hog.sh("head -c 90M /dev/zero >file").ok();
    world.create("sized", Driver::Process, "--memory 64MiB", "").act("delete");

    hog.sh("head -c 90M /dev/zero >/tmp/memory").ok();
    world.kill("host");
    world.cli("sandbox create late").refused("no memory");
    world.cli("sandbox create sized --memory 64MiB").refused("no memory");
    hog.sh("rm /tmp/memory").ok();
    eventually("there is room again", || world.cli("sandbox create late").status == 0);
}

#[test]
fn a_home_cannot_exceed_its_size_and_keeps_its_files_when_resized() {
    let world = World::start();
    world.cli("sandbox create box --disk 1MiB").refused("at least 32MiB");
    let sandbox = world.create("box", Driver::Process, "--disk 40MiB", "");
    let fill = "head -c 50M /dev/zero >large";
    assert_contains(&sandbox.sh(&format!("echo kept >note; {fill}")).stderr, "No space left");
    sandbox.set("--disk 100MiB");
    sandbox.act("stop");
    assert_eq!(sandbox.sh(&format!("{fill} && cat note")).ok(), "kept\n");
    assert_eq!(shown(&sandbox, "disk"), 100 << 20);
}

/// Release 0.1.0 stored every home as a plain folder.
#[test]
fn a_home_that_is_a_plain_folder_is_converted_intact_even_above_its_limit() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "--disk 32MiB", "");
    let user = sandbox.sh("id -u").ok();
    sandbox.act("stop");
    let folder = world.path(&format!("state/host/sandboxes/{}", sandbox.id()));
    fs::remove_file(folder.join("home.img")).unwrap();
    let describe =
        "find large .hidden link pipe ! -type d -printf '%p %y %m %U %n %s %T@ %l\\n' | sort; cksum large";
    let before = shell(&format!(
        "cd {}/home; head -c 40M /dev/urandom >large; mkdir -p .hidden/deep; ln large .hidden/deep/same
         ln -s /etc/shadow link; mkfifo pipe; chown -hR {} .; {describe}",
        folder.display(),
        user.trim()
    ));
    assert_eq!(sandbox.sh(describe).ok(), before.ok());
    assert_eq!(fs::read_dir(folder.join("home")).unwrap().count(), 0);
    let disk = shown(&sandbox, "disk");
    assert!((40 << 20..80 << 20).contains(&disk), "{disk}");
    assert_contains(&sandbox.sh("head -c 40M /dev/zero >more").stderr, "No space left");
}
