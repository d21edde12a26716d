//! Builds QEMU's command line. Every QEMU that saves or loads one VM's state must have identical devices.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};

use porthole_config::link::Link;
use porthole_config::sandbox::Resources;
use porthole_netd::Namespace;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::drivers::guest::Guest;
use crate::drivers::spawn::{Confinement, User, spawn};
use crate::drivers::vm::files::{self, IMAGE_DISK, INITRAMFS, KERNEL};
use crate::drivers::vm::kvm;
use crate::drivers::vm::shape::Shape;
use crate::error::{Context, Result, ensure};
use crate::resources::cgroup::Cgroup;
use crate::resources::programs::QEMU;

pub(super) struct Machine<'a> {
    pub(super) shape: Shape,
    pub(super) memory: Memory,
    /// The root disk, as a `-blockdev` value.
    pub(super) disk: Value,
    pub(super) tap: OwnedFd,
    pub(super) monitor: MonitorSocket,
    pub(super) cgroup: &'a Cgroup,
    pub(super) network: &'a Namespace,
    pub(super) console: OwnedFd,
}

/// The source of the VM's RAM. Except with `Fresh`, QEMU does not boot, but waits for an incoming migration.
pub(super) enum Memory {
    Fresh,
    /// Anonymous memory, which the incoming migration fills.
    Incoming,
    /// A copy-on-write mapping of a file.
    PrivateFile(OwnedFd),
    /// A shared mapping of a file, so that writes go to the file.
    SharedFile(OwnedFd),
}

pub(super) enum MonitorSocket {
    Listening(OwnedFd),
    Connected(OwnedFd),
}

impl Machine<'_> {
    pub(super) async fn spawn(self, guest: &Guest) -> Result<()> {
        ensure!(cfg!(target_arch = "x86_64"), "the qemu driver runs on x86-64 only");
        let Self { shape, memory, disk, tap, monitor, cgroup, network, console } = self;
        let mut qemu = Command::new(QEMU.find()?);
        let mut kernel_arguments = String::from("console=ttyS0 quiet printk.time=1 reboot=t panic=-1");
        if shape.uses_kvm {
            kvm::require_usable()
                .map_err(|error| error.context("the VM was saved under KVM").unloadable())?;
            qemu.args(["-accel", "kvm", "-cpu", "host"]);
            // Under KVM a microvm has no real-time clock, and the kernel's driver would wait long for one.
            kernel_arguments += " initcall_blacklist=cmos_init";
        } else {
            // Under emulation the guest's kernel cannot calibrate its clock, and needs RDRAND for entropy.
            qemu.args(["-accel", "tcg,tb-size=64", "-cpu", "qemu64,+rdrand,+ssse3,+sse4.1,+sse4.2,+popcnt"]);
            kernel_arguments += &format!(" tsc=reliable tsc_early_khz={} no_timer_check", tsc_khz());
        }
        qemu.args(["-machine", "microvm,memory-backend=ram", "-nodefaults", "-no-user-config", "-no-reboot"]);
        qemu.args(["-smp", &shape.cpus.to_string(), "-m", &format!("{}B", shape.memory)]);
        qemu.args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"]);
        qemu.args(["-display", "none", "-serial", "stdio"]);
        qemu.args(["-kernel", KERNEL, "-initrd", INITRAMFS, "-append", &kernel_arguments]);

        let node = disk["node-name"].as_str().context("the disk has no name")?;
        qemu.args(["-blockdev", &disk.to_string()]);
        // Report write errors to the guest. By default a full disk would pause the VM, and nothing would
        // resume it.
        qemu.args(["-device", &format!("virtio-blk-device,drive={node},werror=report")]);
        if files::image_disk(&guest.folder).is_some() {
            let image = json!({ "driver": "file", "node-name": "image", "filename": IMAGE_DISK, "read-only": true, "locking": "off" });
            qemu.args(["-blockdev", &image.to_string(), "-device", "virtio-blk-device,drive=image"]);
        }
        let mac = Link::default().mac;
        qemu.args(["-netdev", &format!("tap,id=link,fd={}", tap.as_raw_fd())]);
        qemu.args(["-device", &format!("virtio-net-device,netdev=link,mac={mac}")]);

        let (monitor, role) = match monitor {
            MonitorSocket::Listening(socket) => (socket, "server=on,wait=off"),
            MonitorSocket::Connected(socket) => (socket, "server=off"),
        };
        qemu.args(["-chardev", &format!("socket,id=qmp,fd={},{role}", monitor.as_raw_fd())]);
        qemu.args(["-qmp", "chardev:qmp"]);

        let mut descriptors = vec![tap, monitor];
        let is_shared = matches!(memory, Memory::SharedFile(_));
        if !matches!(memory, Memory::Fresh) {
            qemu.args(["-S", "-incoming", "defer"]);
        }
        let backend = match memory {
            Memory::Fresh | Memory::Incoming => "memory-backend-ram".into(),
            Memory::PrivateFile(file) | Memory::SharedFile(file) => {
                let path = format!("/proc/self/fd/{}", file.as_raw_fd());
                descriptors.push(file);
                format!("memory-backend-file,mem-path={path},share={is_shared}")
            }
        };
        qemu.args(["-object", &format!("{backend},id=ram,size={}", shape.memory)]);

        let user = Some(User {
            id: guest.uid,
            extra_groups: kvm::group().into_iter().filter(|_| shape.uses_kvm).collect(),
        });
        let confinement =
            Confinement { cgroup, limits: Resources::default(), network, user, descriptors, output: console };
        spawn(qemu, &guest.folder, confinement).await
    }
}

/// An emulated guest reads the host's time-stamp counter, whose rate in MHz is half the BogoMIPS.
fn tsc_khz() -> u64 {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let bogomips = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("bogomips")?.split_once(':')?.1.trim().parse().ok());
    (bogomips.unwrap_or(5000.0_f64) * 500.0) as u64
}
