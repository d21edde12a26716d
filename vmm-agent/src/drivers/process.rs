//! The `process` driver: bubblewrap on the host's own kernel.
//!
//! bubblewrap runs as root, so that it can bind folders that the sandbox's user could not walk to.
//! The helper is the first thing that runs inside, and it becomes that user before anything else.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use porthole_config::Size;
use porthole_config::lifecycle::Limits;
use porthole_config::link::GATEWAY_ADDRESS;
use porthole_config::sandbox::{DEFAULT_PROCESS_MEMORY, HOME, Mount, Resources};
use porthole_runtime::users::has_one_user;
use porthole_wire::helper::STORE_LINKS;
use rustix::fs::{CWD, MemfdFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, MoveMountFlags, UnmountFlags};
use rustix::thread::UnshareFlags;
use tokio::process::Command;

use super::Launch;
use super::home::Home;
use super::spawn::{Confinement, Console, Unheard, spawn};
use crate::limits;
use crate::requirements::BUBBLEWRAP;

const HELPER: &str = "/run/porthole-guest";
const SCRATCH_BYTES: &str = "1073741824";

/// The system's programs and libraries.
const SYSTEM: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"];

/// How the names begin of what programs need from /etc. The rest may hold the host's own affairs.
const SYSTEM_ETC: [&str; 15] = [
    "alternatives",
    "chromium.d",
    "debian_version",
    "fonts",
    "java",
    "ld.so.",
    "localtime",
    "mime.types",
    "os-release",
    "perl",
    "protocols",
    "python3",
    "services",
    "shells",
    "terminfo",
];

pub(super) async fn launch(launch: Launch<'_>) -> Result<Console> {
    let Launch { guest, definition, slot } = launch;
    let mut bwrap = Command::new(BUBBLEWRAP.find()?);
    bwrap.args(["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup", "--as-pid-1"]);
    let user = user_inside(guest.uid).to_string();
    bwrap.args(["--cap-drop", "ALL"]).args(match has_one_user() {
        true => vec!["--unshare-user", "--uid", &user, "--gid", &user],
        false => vec!["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"],
    });
    bwrap.args(["--hostname", definition.name.as_str(), "--proc", "/proc", "--dev", "/dev"]);
    for folder in ["/etc", "/etc/ssl", "/home", "/run", "/var"] {
        bwrap.args(["--dir", folder]);
    }
    for folder in ["/tmp", "/var/tmp", "/dev/shm", "/run/porthole"] {
        bwrap.args(["--perms", "1777", "--size", SCRATCH_BYTES, "--tmpfs", folder]);
    }
    show_system(&mut bwrap, guest.site.state.root())?;
    let Resources { cpus, memory, disk } = definition.spec.resources;
    let (home, network) = tokio::join!(Home::open(guest, disk), slot.add_veth());
    let (home, network) = (home?, network?);
    bwrap.arg("--bind").arg(&home.folder).arg(HOME);
    let own_files = show_own_files(&mut bwrap, launch)?;
    let mounts =
        definition.spec.mounts.iter().map(|mount| show_mount(&mut bwrap, mount, guest.site.state.root()));
    let descriptors = mounts.chain(own_files.into_iter().map(Ok)).collect::<Result<_>>()?;
    bwrap.args(["--chdir", "/", HELPER, &user, HOME]);

    let cgroup = &guest.cgroup;
    let memory = memory.or_else(|| limits::can_limit_memory(cgroup).then_some(DEFAULT_PROCESS_MEMORY));
    guest.note_limits(Limits { memory, disk: home.volume.as_ref().map(|volume| Size(volume.size)) }).await;
    prepare_mounts(&mut bwrap, &guest.site.slots(), home)?;
    spawn(
        bwrap,
        &guest.folder,
        Confinement {
            cgroup,
            limits: Resources { cpus, memory, disk },
            network: &network,
            user: None,
            descriptors,
            unheard: Unheard::BreaksPipe,
        },
    )
    .await
}

/// Where the only user is root of a namespace, the guest is an ordinary one in a further namespace.
fn user_inside(uid: u32) -> u32 {
    if has_one_user() { 1000 } else { uid }
}

/// Gives bubblewrap a mount namespace that has the home, and not the slots.
///
/// bubblewrap reads the whole table of mounts for each one that it makes, and every slot is a mount.
#[allow(unsafe_code)]
fn prepare_mounts(bwrap: &mut Command, slots: &Path, Home { folder, volume }: Home) -> Result<()> {
    let slots = CString::new(slots.as_os_str().as_bytes())?;
    let folder = CString::new(folder.as_os_str().as_bytes())?;
    let prepare = move || {
        // SAFETY: only unsharing the descriptor table can break Rust's rules, and this does not.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        rustix::mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        if let Some(volume) = &volume {
            rustix::mount::move_mount(
                &volume.mount,
                c"",
                CWD,
                &folder,
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
            )?;
        }
        Ok(rustix::mount::unmount(&slots, UnmountFlags::DETACH)?)
    };
    // SAFETY: between fork and exec, `prepare` only makes system calls. It takes no lock and allocates nothing.
    unsafe { bwrap.pre_exec(prepare) };
    Ok(())
}

fn show_system(bwrap: &mut Command, state: &Path) -> Result<()> {
    for folder in SYSTEM {
        match fs::read_link(folder) {
            Ok(target) => bwrap.arg("--symlink").arg(target).arg(folder),
            Err(_) => bwrap.args(["--ro-bind-try", folder, folder]),
        };
    }
    if SYSTEM.iter().any(|folder| state.starts_with(folder)) {
        bwrap.arg("--tmpfs").arg(state);
    }
    for entry in fs::read_dir("/etc")? {
        let entry = entry?;
        if SYSTEM_ETC.iter().any(|start| entry.file_name().to_string_lossy().starts_with(start)) {
            bwrap.arg("--ro-bind-try").arg(entry.path()).arg(entry.path());
        }
    }
    bwrap.args(["--ro-bind-try", "/etc/ssl/openssl.cnf", "/etc/ssl/openssl.cnf"]);
    for (store, own) in STORE_LINKS {
        make_parents(bwrap, Path::new(store));
        bwrap.args(["--symlink", own, store]);
    }
    Ok(())
}

/// The small ones are copied in, which is much quicker than a mount.
fn show_own_files(bwrap: &mut Command, Launch { guest, definition, .. }: Launch<'_>) -> Result<Vec<OwnedFd>> {
    let mut descriptors = Vec::new();
    let (uid, name) = (user_inside(guest.uid), &definition.name);
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    for (file, contents) in [
        ("passwd", format!("root:x:0:0::/root:/bin/sh\nsandbox:x:{uid}:{uid}::{HOME}:{shell}\n")),
        ("group", format!("root:x:0:\nsandbox:x:{uid}:\n")),
        ("hosts", format!("127.0.0.1 localhost {name}\n::1 localhost\n")),
        ("resolv.conf", format!("nameserver {GATEWAY_ADDRESS}\n")),
        ("nsswitch.conf", "hosts: files dns\n".to_owned()),
    ] {
        let source = File::from(rustix::fs::memfd_create(file, MemfdFlags::CLOEXEC)?);
        source.write_all_at(contents.as_bytes(), 0)?;
        bwrap
            .args(["--perms", "644", "--file", &source.as_raw_fd().to_string()])
            .arg(Path::new("/etc").join(file));
        descriptors.push(source.into());
    }

    bwrap.arg("--ro-bind").arg(guest.site.helper()).arg(HELPER);
    Ok(descriptors)
}

/// Binds by descriptor and follows no link: a guest that can write to a folder on the way could plant one.
fn show_mount(bwrap: &mut Command, mount: &Mount, state: &Path) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let opened = rustix::fs::openat2(CWD, &mount.host, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
        .map_err(|error| match error {
            Errno::LOOP => {
                anyhow!("cannot mount {:?}: there is a link in that path; name the real folder", mount.host)
            }
            error => anyhow!("cannot mount {:?}: {error}", mount.host),
        })?;
    let source = fs::read_link(format!("/proc/self/fd/{}", opened.as_raw_fd()))?;
    ensure!(
        !source.starts_with(state) && !state.starts_with(&source),
        "cannot mount {:?}: it would show the sandbox Porthole's state folder",
        mount.host
    );
    make_parents(bwrap, &mount.guest);
    bwrap
        .arg(if mount.read_only { "--ro-bind-fd" } else { "--bind-fd" })
        .arg(opened.as_raw_fd().to_string())
        .arg(&mount.guest);
    Ok(opened)
}

/// bubblewrap would make missing parents for root alone.
fn make_parents(bwrap: &mut Command, place: &Path) {
    let mut parents: Vec<_> = place.ancestors().skip(1).collect();
    parents.pop();
    for parent in parents.into_iter().rev() {
        bwrap.arg("--dir").arg(parent);
    }
}
