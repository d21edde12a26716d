//! The `cloud-hypervisor` driver. The VMM is confined by the sandbox's uid and its own seccomp filter.
//!
//! All paths are relative to the jail, so that a snapshot's configuration works for every clone.

use http::Method;
use porthole_config::link::Link;
use serde_json::{Value, json};
use tokio::process::Command;

use super::api::Call;
use super::{DISK, Vmm};
use crate::drivers::guest::Guest;
use crate::drivers::vm::files::{IMAGE_DISK, INITRAMFS, KERNEL};
use crate::drivers::vm::shape::Shape;
use crate::error::Result;
use crate::resources::programs;

const SOCKET: &str = "api.socket";
const JAIL_URL: &str = "file://.";

pub(crate) const CLOUD_HYPERVISOR: Vmm = Vmm {
    command,
    drops_root_itself: false,
    socket: SOCKET,
    saved_files: &["config.json", "state.json", "memory-ranges"],
    boot,
    describe: || Call::new(Method::GET, "/api/v1/vm.info", Value::Null),
    pause: || Call::put("/api/v1/vm.pause", Value::Null),
    resume: || Call::put("/api/v1/vm.resume", Value::Null),
    save: || Call::put("/api/v1/vm.snapshot", json!({ "destination_url": JAIL_URL })),
    load: || Call::put("/api/v1/vm.restore", json!({ "source_url": JAIL_URL })),
};

fn command(_: &Guest) -> Result<Command> {
    let mut vmm = Command::new(programs::CLOUD_HYPERVISOR.find()?);
    vmm.args(["--api-socket", &format!("path={SOCKET}")]);
    Ok(vmm)
}

fn boot(shape: Shape, has_image_disk: bool) -> Vec<Call> {
    let link = Link::default();
    // Without `image_type` the VMM would guess the format from the disk's first bytes, which the guest controls.
    let mut disks = vec![json!({ "path": DISK, "image_type": "Raw" })];
    disks
        .extend(has_image_disk.then(|| json!({ "path": IMAGE_DISK, "image_type": "Raw", "readonly": true })));
    let config = json!({
        "cpus": { "boot_vcpus": shape.cpus, "max_vcpus": shape.cpus, "nested": false },
        "memory": { "size": shape.memory },
        "payload": { "kernel": KERNEL, "initramfs": INITRAMFS, "cmdline": "console=ttyS0 quiet printk.time=1" },
        "disks": disks,
        "net": [{ "tap": link.tap, "mac": link.mac }],
        "serial": { "mode": "Tty" },
        "console": { "mode": "Off" },
    });
    vec![Call::put("/api/v1/vm.create", config), Call::put("/api/v1/vm.boot", Value::Null)]
}
