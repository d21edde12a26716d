//! The `qemu` driver: a microvm on a tap, under the sandbox's own user and QEMU's seccomp filter.
//!
//! An image is a folder with `kernel`, `root.img` (ext4) and, if the kernel needs them, `modules/`.

use std::fs::{self, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use porthole_config::link::GUEST_MAC;
use rustix::thread::Gid;
use tokio::process::Command;

use super::spawn::{Confinement, Console, User, spawn};
use super::{Launch, initramfs, qmp};
use crate::guest::Guest;
use crate::requirements::{self, QEMU};

const MEMORY_MIB: &str = "256";
const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";
const DISK: &str = "root.img";

pub(super) async fn launch(Launch { guest, definition, slot }: Launch<'_>) -> Result<Console> {
    ensure!(cfg!(target_arch = "x86_64"), "the qemu driver runs on x86-64 only");
    let mut qemu = Command::new(QEMU.find()?);
    requirements::tun()?;
    furnish(guest, definition.spec.image.as_deref().context("the sandbox has no image")?).await?;

    let (tap, monitor) = (slot.add_tap().await?, bind_monitor(guest)?);
    let mac = GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
    let mut kernel_arguments = String::from("console=ttyS0 quiet reboot=t panic=-1");
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let kvm = kvm_group(&cpuinfo);
    if kvm.is_some() {
        qemu.args(["-accel", "kvm", "-cpu", "host"]);
    } else {
        // Emulated, the kernel cannot time its own clock, and would starve of entropy without RDRAND.
        qemu.args(["-accel", "tcg,tb-size=64", "-cpu", "qemu64,+rdrand,+ssse3,+sse4.1,+sse4.2,+popcnt"]);
        kernel_arguments += &format!(" tsc=reliable tsc_early_khz={} no_timer_check", tsc_khz(&cpuinfo));
    }
    qemu.args(["-machine", "microvm", "-m", MEMORY_MIB, "-nodefaults", "-no-user-config", "-no-reboot"]);
    qemu.args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"]);
    qemu.args(["-display", "none", "-serial", "stdio"]);
    qemu.args(["-kernel", KERNEL, "-initrd", INITRAMFS, "-append", &kernel_arguments]);
    qemu.args(["-drive", &format!("id=root,file={DISK},format=raw,if=none")]);
    qemu.args(["-device", "virtio-blk-device,drive=root"]);
    qemu.args(["-netdev", &format!("tap,id=link,fd={}", tap.as_raw_fd())]);
    qemu.args(["-device", &format!("virtio-net-device,netdev=link,mac={mac}")]);
    qemu.args(["-chardev", &format!("socket,id=qmp,fd={},server=on,wait=off", monitor.as_raw_fd())]);
    qemu.args(["-mon", "chardev=qmp,mode=control"]);

    let user = Some(User { id: guest.uid, extra_groups: kvm.into_iter().collect() });
    spawn(qemu, guest, Confinement { network: slot.namespace(), user, descriptors: vec![tap, monitor] }).await
}

pub(super) async fn command(guest: &Guest, name: &str) -> Result<serde_json::Value> {
    qmp::execute(&monitor_path(guest), name).await.with_context(|| format!("QEMU did not carry out `{name}`"))
}

/// The first start copies the image, so the sandbox does not depend on it afterwards. QEMU may use the
/// files but not the folder's entries: root must never follow a link that it has planted.
async fn furnish(guest: &Guest, image: &Path) -> Result<()> {
    let folder = &guest.folder;
    if !folder.join(DISK).exists() {
        for file in [KERNEL, DISK] {
            ensure!(
                image.join(file).is_file(),
                "{image:?} is no image: it has no `{file}`; `./dev image` builds one"
            );
        }
        copy(&image.join(KERNEL), &folder.join(KERNEL)).await?;
        let _ = fs::remove_dir_all(folder.join("modules"));
        if image.join("modules").exists() {
            copy(&image.join("modules"), &folder.join("modules")).await?;
        }
        copy(&image.join(DISK), &folder.join("root.draft")).await?;
        fs::rename(folder.join("root.draft"), folder.join(DISK))?;
    }
    fs::write(folder.join(INITRAMFS), initramfs::build(&folder.join("modules"))?)
        .context("cannot write the initramfs")?;

    for (name, mode) in [("", 0o710), (KERNEL, 0o640), (INITRAMFS, 0o640), (DISK, 0o660)] {
        chown(folder.join(name), None, Some(guest.uid))?;
        fs::set_permissions(folder.join(name), Permissions::from_mode(mode))?;
    }
    Ok(())
}

/// `cp` shares blocks where the file system can, and keeps holes where it cannot.
async fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut cp = Command::new("cp");
    let output = cp
        .args(["-rLT", "--reflink=auto", "--"])
        .arg(from)
        .arg(to)
        .output()
        .await
        .context("cannot run cp")?;
    ensure!(
        output.status.success(),
        "cannot copy the image: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

fn bind_monitor(guest: &Guest) -> Result<OwnedFd> {
    let path = monitor_path(guest);
    let _ = fs::remove_file(&path);
    Ok(UnixListener::bind(path).context("cannot make QEMU's monitor socket")?.into())
}

/// From the state folder, which is the working directory: a socket's path may have only 107 bytes.
fn monitor_path(guest: &Guest) -> PathBuf {
    guest.folder.strip_prefix(guest.site.state.root()).unwrap_or(&guest.folder).join("qmp.sock")
}

/// The group through which the sandbox's user can use KVM, where the CPU has it.
fn kvm_group(cpuinfo: &str) -> Option<Gid> {
    let device = fs::metadata("/dev/kvm").ok()?;
    let has_extensions = cpuinfo.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    (has_extensions && device.gid() != 0 && device.mode() & 0o060 == 0o060)
        .then(|| Gid::from_raw(device.gid()))
}

/// An emulated guest reads the host's time-stamp counter, whose rate is half the BogoMIPS.
fn tsc_khz(cpuinfo: &str) -> u64 {
    let bogomips = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("bogomips")?.split_once(':')?.1.trim().parse().ok());
    (bogomips.unwrap_or(5000.0_f64) * 500.0) as u64
}
