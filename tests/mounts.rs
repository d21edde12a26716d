//! Mounts of the host's folders: who owns what, and what a guest cannot do there.

use porthole_config::sandbox::Driver;

use crate::harness::*;

on_both_drivers!(
    a_private_folder_is_writable_and_the_guests_files_belong_to_its_owner,
    a_protected_mount_refuses_what_the_host_would_run_and_lists_it,
);

const OWNER: &str = "4321:1234";

fn a_private_folder_is_writable_and_the_guests_files_belong_to_its_owner(driver: Driver) {
    let world = World::start();
    world.sh(&format!(
        "mkdir -m 700 work; echo old >work/file; chmod 600 work/file; ln -s ../outside work/up; echo secret >outside
         echo one >single; chown -hR {OWNER} work single"
    ));
    let flags = "--mount work:/work --mount work:/look:ro --mount single:/opt/single";
    let sandbox = world.create("box", driver, flags, "cat /work/file");
    eventually("the command has seen the mount", || {
        world.cli("sandbox output box").ok().starts_with("old\n")
    });

    let work = "set -e; cd /work; test $(stat -c %u .) = $(id -u); echo new >>file; echo two >>/opt/single
                mkdir -p a/b; seq 100000 >a/b/long; ln a/b/long hard; ln -s hard soft; mv a c; mkfifo pipe; rm pipe
                cp /bin/busybox program; chmod 6755 program; test -x program; touch -t 200001020304 file
                mkdir many; cd many; seq 500 | xargs touch; ls | wc -l; tail -n 1 ../soft";
    assert_eq!(sandbox.sh(work).ok(), "500\n100000\n");
    assert_eq!(
        world.sh("cat work/file single; stat -c %a work work/program; date -ur work/file +%Y"),
        "old\nnew\none\ntwo\n700\n755\n2000\n"
    );
    assert_eq!(world.sh("find work -printf '%U:%G\\n' | sort -u"), format!("{OWNER}\n"));
    for forbidden in [
        "touch /look/new",
        "mount -o remount,rw /look; touch /look/new",
        "cat /work/up",
        "mknod /work/disk b 7 0",
    ] {
        assert_ne!(sandbox.sh(forbidden).status, 0, "{forbidden}");
    }

    // A program keeps its open file and its working folder through sleep and a reload.
    let mut writer = sandbox
        .exec("cd /work; exec 3>log; while read line; do echo $line >&3; cat file; done")
        .in_background();
    writer.type_line("before");
    writer.line_with("new");
    sandbox.act(if driver.runs_vm() { "hibernate" } else { "pause" });
    world.cli("reload").ok();
    world.sh("echo edited on the host >work/file");
    writer.type_line("after");
    writer.line_with("edited on the host");
    assert_eq!(world.read("work/log"), "before\nafter\n");

    let id = sandbox.id();
    sandbox.act("delete");
    assert_eq!(kernel_resources_of(&id), [""; 0]);
}

fn a_protected_mount_refuses_what_the_host_would_run_and_lists_it(driver: Driver) {
    let world = World::start();
    world.sh(&format!(
        "git init -q work; cd work; git init -q nested; mkdir -p .vscode tools/hooks scripts; echo safe >.vscode/tasks.json
         git config core.hooksPath tools/hooks; git config include.path ../shared.gitconfig; echo safe >scripts/env
         ln -s scripts/env .envrc; chown -hR {OWNER} ."
    ));
    let sandbox = world.create("box", driver, "--mount work:/work:protected", "");
    let snapshot = || {
        world.sh("cd work; find . -path ./scratch -prune -o -path ./node_modules -prune -o -printf '%p %m %l ' -type f -printf '%s' | sort")
    };
    let before = snapshot();
    sandbox.sh("cd /work; mkdir -p scratch/x node_modules/a/.vscode; echo evil | tee scratch/x/config node_modules/a/.vscode/tasks.json").ok();

    for attempt in [
        "echo evil >.git/hooks/pre-commit",
        "echo evil >>.git/config",
        "mv scratch/x/config .git/config",
        "echo ../scratch/x >.git/commondir",
        "ln .git/config scratch/hard",
        "ln -s ../.git/hooks scratch/soft && echo evil >scratch/soft/post-merge",
        "ln -s ../scratch .git/modules",
        "mv .git scratch/moved",
        "rm nested/.git/config",
        "chmod +x nested/.git/hooks/pre-push.sample",
        "mv scratch/x scratch/.git",
        "echo 'ref: refs/heads/main' >scratch/x/HEAD",
        "echo evil >.envrc",
        "echo evil >scratch/.envrc",
        "truncate -s 0 .vscode/tasks.json",
        "mkdir .claude",
        "echo evil >tools/hooks/pre-commit",
        "mv tools scratch/tools",
        "echo evil >shared.gitconfig",
        "mv node_modules/a scratch/a",
    ] {
        assert_contains(&sandbox.sh(&format!("cd /work; {attempt}")).stderr, "not permitted");
    }
    assert_eq!(snapshot(), before);
    sandbox.sh("cd /work/scratch; cp /bin/busybox program; chmod 4755 program").ok();
    assert_eq!(world.sh("find work -perm /6000 -type f -o -path '*/scratch/*/.vscode'"), "");

    let refused = world.api("GET", "/v1/sandboxes/box/refused-changes").send().ok();
    assert_contains(&refused, r#"{"path":"/work/.git/hooks/pre-commit","reason":"protected"}"#);
    assert_contains(&refused, r#"{"path":"/work/scratch/program","reason":"set_id"}"#);
}

#[test]
fn no_system_call_makes_a_setuid_file_in_a_folder_that_root_owns() {
    let world = World::start();
    world.sh("mkdir work");
    let sandbox = world.create("box", Driver::Process, "--mount work:/work", "");
    let attempts = "import os, contextlib, stat
        os.chdir('/work'); file = os.open('file', os.O_CREAT | os.O_WRONLY); os.mkdir('folder')
        os.fchmod(file, 0o4711); print(oct(os.stat('file').st_mode))
        os.chmod('/work/file', 0o2750); print(oct(os.stat('file').st_mode))
        os.chmod('folder', 0o2775, dir_fd=os.open('.', os.O_PATH)); print(oct(os.stat('folder').st_mode))
        with contextlib.suppress(OSError): os.open('opened', os.O_CREAT, 0o4755)
        with contextlib.suppress(OSError): os.mknod('made', stat.S_IFREG | 0o4755)";
    assert_eq!(sandbox.python(attempts).run().ok(), "0o100711\n0o100750\n0o42775\n");
    let capability =
        "import os; os.setxattr('/work/file', 'security.capability', bytes([1, 0, 0, 2, 128] + [0] * 15))";
    assert_contains(&sandbox.sh(&format!("unshare -r python3 -c \"{capability}\"")).stderr, "not supported");
    assert_eq!(world.sh("find work -type f -perm /6000"), "");
}

#[test]
fn a_mount_belongs_to_an_images_user() {
    let world = World::for_images("");
    world.make_busybox_image();
    world.sh(&format!("mkdir -m 700 work; chown {OWNER} work"));
    world.cli("sandbox create box --image oci:layout:busybox --user app --mount work:/usr/src/app").ok();
    assert_eq!(
        world.sandbox("box").sh("cd /usr/src/app; touch file; chmod 4755 file; stat -c '%U %a' . file").ok(),
        "app 700\napp 755\n"
    );
    assert_eq!(world.sh("stat -c %u:%g work/file"), format!("{OWNER}\n"));
}

#[test]
fn a_file_system_without_idmapped_mounts_is_writable_too() {
    let world = World::start();
    world.sh(&format!("mkdir work; mount -t ramfs none work; chown {OWNER} work"));
    let written = world.cli("sandbox create box --mount work:/work -- touch /work/file");
    eventually("the file is there", || written.status != 0 || world.path("work/file").exists());
    let owner = world.sh("stat -c %u:%g work/file || true; umount --lazy work");
    assert_eq!(owner, format!("{OWNER}\n"), "{written:?}");
}

#[test]
fn files_that_a_guest_made_under_its_own_id_pass_to_the_folders_owner() {
    let world = World::start();
    world.sh(&format!("mkdir work; chown {OWNER} work"));
    let sandbox = world.create("box", Driver::Process, "--mount work:/work", "");
    let uid = sandbox.sh("id -u").ok();
    sandbox.act("stop");
    // This is what release 0.1.0 leaves.
    world.sh(&format!(
        "rm -r state/host/sandboxes/*/mounts; touch work/old; chown {0}:{0} work/old",
        uid.trim()
    ));
    sandbox.sh("echo more >>/work/old").ok();
    assert_eq!(world.sh("stat -c %u:%g work/old"), format!("{OWNER}\n"));
}

#[test]
fn a_vm_with_a_mount_stays_on_its_host_and_gets_it_back_after_a_restart() {
    let mut world = World::start();
    world.sh("mkdir work; echo seen >work/file");
    world.create("vm", *VM, "--mount work:/work", "").sh("cat /work/file").ok();
    world.cli("sandbox fork vm child").refused("has mounts");
    world.cli("sandbox set vm --archive-after 1h").refused("only if it has no mounts");
    world.cli("sandbox hibernate vm").ok();
    world.end(rustix::process::Signal::TERM);
    world.cli("down").ok();
    world.up();
    assert_eq!(world.sandbox("vm").sh("cat /work/file").ok(), "seen\n");
}
