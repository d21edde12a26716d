//! Cloud Hypervisor, under the sandbox's own user and its own seccomp filter.
//!
//! Every path is relative to its folder, so a snapshot's configuration suits each sandbox made from it.

use anyhow::Result;
use http::Method;
use porthole_config::link::Link;
use serde_json::{Value, json};
use tokio::process::Command;

use super::api::Call;
use super::{DISK, Vmm};
use crate::drivers::vm::Shape;
use crate::drivers::vm::files::{INITRAMFS, KERNEL};
use crate::guest::Guest;
use crate::requirements;

const SOCKET: &str = "api.socket";
const HERE: &str = "file://.";

pub(crate) const CLOUD_HYPERVISOR: Vmm = Vmm {
    command,
    drops_root_itself: false,
    socket: SOCKET,
    saved_files: &["config.json", "state.json", "memory-ranges"],
    boot,
    describe: || Call::new(Method::GET, "/api/v1/vm.info", Value::Null),
    pause: || Call::new(Method::PUT, "/api/v1/vm.pause", Value::Null),
    resume: || Call::new(Method::PUT, "/api/v1/vm.resume", Value::Null),
    save: || Call::new(Method::PUT, "/api/v1/vm.snapshot", json!({ "destination_url": HERE })),
    load: || Call::new(Method::PUT, "/api/v1/vm.restore", json!({ "source_url": HERE })),
};

fn command(_: &Guest) -> Result<Command> {
    let mut vmm = Command::new(requirements::CLOUD_HYPERVISOR.find()?);
    vmm.args(["--api-socket", &format!("path={SOCKET}")]);
    Ok(vmm)
}

fn boot(shape: Shape) -> Vec<Call> {
    let link = Link::default();
    let config = json!({
        "cpus": { "boot_vcpus": shape.cpus, "max_vcpus": shape.cpus, "nested": false },
        "memory": { "size": shape.memory },
        "payload": { "kernel": KERNEL, "initramfs": INITRAMFS, "cmdline": "console=ttyS0 quiet" },
        // Left to guess, it could take a raw disk for whatever the guest has written at its start.
        "disks": [{ "path": DISK, "image_type": "Raw" }],
        "net": [{ "tap": link.tap, "mac": link.mac }],
        "serial": { "mode": "Tty" },
        "console": { "mode": "Off" },
    });
    vec![
        Call::new(Method::PUT, "/api/v1/vm.create", config),
        Call::new(Method::PUT, "/api/v1/vm.boot", Value::Null),
    ]
}
