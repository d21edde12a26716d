//! The `process` driver: runs the guest under bubblewrap, on the host's kernel.
//!
//! bubblewrap runs as root, so that it can bind folders that the sandbox's user cannot reach. The helper is
//! the first program inside, and switches to the sandbox's user before it does anything else.

mod apparmor;
pub(crate) mod home;
mod loop_device;
pub(super) mod swap;

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use porthole_config::Size;
use porthole_config::lifecycle::Limits;
use porthole_config::link::GATEWAY_ADDRESS;
use porthole_config::sandbox::{DEFAULT_PROCESS_MEMORY, HOME, Mount, Resources};
use porthole_runtime::users::is_rootless;
use porthole_wire::helper::STORE_LINKS;
use rustix::fs::{CWD, MemfdFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, UnmountFlags};
use tokio::process::Command;

use self::home::Home;
use super::console::Console;
use super::guest::Launch;
use super::spawn::{Confinement, spawn, unshare_mounts};
use crate::drivers::programs::BUBBLEWRAP;
use crate::error::{Context, Result, bail, ensure};
use crate::resources::limits;

const HELPER: &str = "/run/porthole-guest";
const SCRATCH_BYTES: &str = "1073741824";

/// The host's programs and libraries, which the guest sees read-only.
const SYSTEM: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"];

/// Name prefixes of the entries in /etc that programs need. The rest of /etc may be private to the host.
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

/// Sets `applied_limits` as soon as the limits are known, even if the launch then fails.
pub(super) async fn launch(launch: Launch<'_>, applied_limits: &mut Option<Limits>) -> Result<Console> {
    let Launch { guest, definition, slot } = launch;
    let mut bwrap = Command::new(BUBBLEWRAP.find()?);
    bwrap.args(["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup", "--as-pid-1"]);
    let user = guest_uid(guest.uid).to_string();
    bwrap.args(["--cap-drop", "ALL"]).args(match is_rootless() {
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
    let state = &guest.host.paths.state_root;
    bind_system(&mut bwrap, state)?;
    let Resources { cpus, memory, disk } = definition.spec.resources;
    let (home, network) = tokio::join!(Home::open(guest, disk), slot.add_veth());
    let (home, network) = (home?, network?);
    bwrap.arg("--bind").arg(&home.folder).arg(HOME);
    let own_files = add_own_files(&mut bwrap, launch)?;
    let mounts = definition.spec.mounts.iter().map(|mount| bind_mount(&mut bwrap, mount, state));
    let descriptors = mounts.chain(own_files.into_iter().map(Ok)).collect::<Result<_>>()?;
    bwrap.args(["--chdir", "/", HELPER, &user, HOME]);

    let cgroup = &guest.cgroup;
    let memory = memory.or_else(|| limits::try_enable(cgroup, "memory").then_some(DEFAULT_PROCESS_MEMORY));
    *applied_limits = Some(Limits { memory, disk: home.volume.as_ref().map(|volume| Size(volume.size)) });
    prepare_mounts(&mut bwrap, &guest.host.paths.slots, home)?;
    apparmor::exec_unconfined(&mut bwrap);
    let (limits, network, (console, output)) = (Resources { cpus, memory, disk }, &network, Console::pipe()?);
    let confinement = Confinement { cgroup, limits, network, user: None, descriptors, output };
    spawn(bwrap, &guest.folder, confinement).await.map(|()| console)
}

/// The guest's uid. In rootless mode the host has only uid 0, so the guest gets 1000 in a nested user
/// namespace.
fn guest_uid(uid: u32) -> u32 {
    if is_rootless() { 1000 } else { uid }
}

/// Starts bubblewrap in a mount namespace where the home is mounted and the slots are not.
///
/// bubblewrap rereads the whole mount table for each mount that it makes, and every slot adds an entry.
#[allow(unsafe_code)]
fn prepare_mounts(bwrap: &mut Command, slots: &Path, Home { folder, volume }: Home) -> Result<()> {
    let slots = CString::new(slots.as_os_str().as_bytes()).map_err(io::Error::from)?;
    let folder = CString::new(folder.as_os_str().as_bytes()).map_err(io::Error::from)?;
    let prepare = move || {
        unshare_mounts()?;
        if let Some(volume) = &volume {
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
            rustix::mount::move_mount(&volume.mount, c"", CWD, &folder, flags)?;
        }
        Ok(rustix::mount::unmount(&slots, UnmountFlags::DETACH)?)
    };
    // SAFETY: between fork and exec, `prepare` only makes system calls. It takes no lock and allocates nothing.
    unsafe { bwrap.pre_exec(prepare) };
    Ok(())
}

fn bind_system(bwrap: &mut Command, state: &Path) -> Result<()> {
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

/// Adds the generated files of /etc, and the helper. The former are copied, which is much faster than a
/// mount.
fn add_own_files(bwrap: &mut Command, Launch { guest, definition, .. }: Launch<'_>) -> Result<Vec<OwnedFd>> {
    let mut descriptors = Vec::new();
    let (uid, name) = (guest_uid(guest.uid), &definition.name);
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
        bwrap.args(["--perms", "644", "--file", &source.as_raw_fd().to_string(), &format!("/etc/{file}")]);
        descriptors.push(source.into());
    }

    bwrap.arg("--ro-bind").arg(&guest.host.paths.helper).arg(HELPER);
    Ok(descriptors)
}

/// Binds by descriptor and follows no symlink, since a guest with write access to a parent could plant one.
fn bind_mount(bwrap: &mut Command, mount: &Mount, state: &Path) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let opened = match rustix::fs::openat2(CWD, &mount.host, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
    {
        Err(Errno::LOOP) => {
            bail!("cannot mount {:?}: there is a link in that path; name the real folder", mount.host)
        }
        opened => opened.with_context(|| format!("cannot mount {:?}", mount.host))?,
    };
    let source = fs::read_link(format!("/proc/self/fd/{}", opened.as_raw_fd()))?;
    ensure!(
        !source.starts_with(state) && !state.starts_with(&source),
        "cannot mount {:?}: it would show the sandbox Porthole's state folder",
        mount.host
    );
    make_parents(bwrap, &mount.guest);
    let option = if mount.read_only { "--ro-bind-fd" } else { "--bind-fd" };
    bwrap.arg(option).arg(opened.as_raw_fd().to_string()).arg(&mount.guest);
    Ok(opened)
}

/// Creates the parent folders explicitly, because bubblewrap would make them accessible only to root.
fn make_parents(bwrap: &mut Command, path: &Path) {
    let mut parents: Vec<_> = path.ancestors().skip(1).collect();
    parents.pop();
    for parent in parents.into_iter().rev() {
        bwrap.arg("--dir").arg(parent);
    }
}
