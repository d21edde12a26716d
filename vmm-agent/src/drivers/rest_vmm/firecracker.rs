//! The `firecracker` driver, which runs Firecracker under its jailer.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use http::Method;
use porthole_config::link::Link;
use rustix::fs::StatVfsMountFlags;
use rustix::mount::MountFlags;
use serde_json::{Value, json};
use tokio::process::Command;

use super::api::Call;
use super::{DISK, Vmm, jail};
use crate::drivers::guest::Guest;
use crate::drivers::vm::files::{IMAGE_DISK, INITRAMFS, KERNEL};
use crate::drivers::vm::shape::Shape;
use crate::error::Result;
use crate::resources::mount_namespace::unshare_mounts;
use crate::resources::programs;

const STATE: &str = "state";
const MEMORY: &str = "memory";

pub(crate) const FIRECRACKER: Vmm = Vmm {
    command,
    drops_root_itself: true,
    socket: "run/firecracker.socket",
    saved_files: &[STATE, MEMORY],
    boot,
    describe: || Call::new(Method::GET, "/", Value::Null),
    pause: || Call::new(Method::PATCH, "/vm", json!({ "state": "Paused" })),
    resume: || Call::new(Method::PATCH, "/vm", json!({ "state": "Resumed" })),
    save: || {
        let files = json!({ "snapshot_type": "Full", "snapshot_path": STATE, "mem_file_path": MEMORY });
        Call::put("/snapshot/create", files)
    },
    // Firecracker opens the memory file read-only and maps it privately, so clones can share the file.
    load: || {
        let memory = json!({ "backend_type": "File", "backend_path": MEMORY });
        let files = json!({ "snapshot_path": STATE, "mem_backend": memory, "resume_vm": false });
        Call::put("/snapshot/load", files)
    },
};

fn command(guest: &Guest) -> Result<Command> {
    // The jailer names the jail after a symlink's target, such as `firecracker-v1.9.0-x86_64`. Use a copy
    // instead.
    let (program, copy) = (programs::FIRECRACKER.find()?, guest.folder.join(jail::PROGRAM));
    let mut program = program.canonicalize()?;
    if !program.ends_with(jail::PROGRAM) {
        program = std::fs::copy(program, &copy).map(|_| copy)?;
    }
    let (mut jailer, uid) = (Command::new(programs::JAILER.find()?), guest.uid.to_string());
    jailer.args(["--id", guest.id.as_str(), "--uid", &uid, "--gid", &uid]).arg("--exec-file").arg(program);
    jailer.arg("--chroot-base-dir").arg(guest.folder.join(jail::BASE)).arg("--netns").arg(guest.slot_path());
    // Without this, the jailer would move to a cgroup named `firecracker` if the machine has one.
    let cgroup = guest.cgroup.path().file_name().unwrap_or_default();
    jailer.args(["--cgroup-version", "2", "--parent-cgroup"]).arg(cgroup);
    allow_devices_and_programs(&mut jailer, &guest.folder)?;
    Ok(jailer)
}

/// The jailer puts device nodes and a program in the jail. If `folder` is mounted `nodev` or `noexec`, this mounts it
/// again without those options, for the jailer alone.
#[allow(unsafe_code)]
fn allow_devices_and_programs(jailer: &mut Command, folder: &Path) -> io::Result<()> {
    let forbidding = StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    if !rustix::fs::statvfs(folder)?.f_flag.intersects(forbidding) {
        return Ok(());
    }
    let folder = CString::new(folder.as_os_str().as_bytes())?;
    let remount = move || {
        unshare_mounts()?;
        rustix::mount::mount_bind(&folder, &folder)?;
        Ok(rustix::mount::mount_remount(&folder, MountFlags::BIND | MountFlags::NOSUID, c"")?)
    };
    // SAFETY: between fork and exec, `remount` only makes system calls. It takes no lock and allocates nothing.
    unsafe { jailer.pre_exec(remount) };
    Ok(())
}

fn boot(shape: Shape, has_image_disk: bool) -> Vec<Call> {
    let link = Link::default();
    let arguments =
        "console=ttyS0 quiet printk.time=1 reboot=k panic=-1 i8042.noaux i8042.nomux i8042.dumbkbd";
    let kernel = json!({ "kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": arguments });
    // Not a root device, since the helper mounts the disk. The default cache type would ignore the
    // guest's flushes.
    let disk = json!({ "drive_id": "root", "path_on_host": DISK, "is_root_device": false, "is_read_only": false, "cache_type": "Writeback" });
    let network = json!({ "iface_id": "eth0", "host_dev_name": link.tap, "guest_mac": link.mac });
    let image = json!({ "drive_id": "image", "path_on_host": IMAGE_DISK, "is_root_device": false, "is_read_only": true });
    let mut calls = vec![
        Call::put("/machine-config", json!({ "vcpu_count": shape.cpus, "mem_size_mib": shape.memory >> 20 })),
        Call::put("/boot-source", kernel),
        Call::put("/drives/root", disk),
        Call::put("/network-interfaces/eth0", network),
    ];
    calls.extend(has_image_disk.then(|| Call::put("/drives/image", image)));
    calls.push(Call::put("/actions", json!({ "action_type": "InstanceStart" })));
    calls
}
