//! The flags that say what a sandbox is to be, and the requests that they become.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::Args;
use porthole_api::model::{NewForks, NewSandbox, SandboxChange, SleepChange};
use porthole_config::link::{DeviceName, Link, Mac};
use porthole_config::sandbox::{Driver, Hook, Mount};
use porthole_config::{EnvName, Name, Period, Size};

use crate::cli::as_in_json;
use crate::cli::values::{changes, pair};

#[derive(Args)]
struct Changeable {
    /// Its egress policy; without one it reaches nothing
    #[arg(long, value_name = "NAME")]
    policy: Option<Name>,
    /// A label to find it by
    #[arg(long = "label", value_name = "K=V", value_parser = pair::<String, String>)]
    labels: Vec<(String, String)>,
    /// A variable for its programs
    #[arg(long, value_name = "K=V", value_parser = pair::<EnvName, String>)]
    env: Vec<(EnvName, String)>,
    /// Use the stored secret STORED wherever its policy names the secret NAME
    #[arg(long = "secret", value_name = "NAME=STORED", value_parser = pair::<Name, Name>)]
    secrets: Vec<(Name, Name)>,
    /// How many CPUs it has [default: 1 for a VM, else no limit]
    #[arg(long, value_name = "N")]
    cpus: Option<u8>,
    /// Such as 2GiB [default: 256MiB for a VM, 4GiB for a process sandbox]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// The size of its disk or home [default: the image's for a VM, 10GiB for a process sandbox]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// What pauses, hibernates, stops and wakes an external sandbox
    #[arg(long, value_name = "PROGRAM|URL", value_parser = hook)]
    hook: Option<Hook>,
    /// An external sandbox's guest runs Porthole's helper
    #[arg(long)]
    helper: bool,
    /// It does not, as by default
    #[arg(long, conflicts_with = "helper")]
    no_helper: bool,
    #[command(flatten)]
    timers: Timers,
}

#[derive(Args)]
pub(crate) struct Create {
    /// Lower-case letters, digits and hyphens
    name: Name,
    /// process, qemu, firecracker, cloud-hypervisor or external [default: process]
    #[arg(long, value_parser = as_in_json::<Driver>)]
    driver: Option<Driver>,
    /// Go on from this snapshot
    #[arg(long, value_name = "NAME")]
    snapshot: Option<Name>,
    /// The folder of a VM's image
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    #[command(flatten)]
    changeable: Changeable,
    /// The host to run it on [default: the least full]
    #[arg(long, value_name = "NAME")]
    host: Option<Name>,
    /// A label that its host must have
    #[arg(long = "host-label", value_name = "K=V", value_parser = pair::<String, String>)]
    host_labels: Vec<(String, String)>,
    /// A host folder to show in a process sandbox
    #[arg(long = "mount", value_name = "HOST:GUEST[:ro]", value_parser = mount)]
    mounts: Vec<Mount>,
    #[command(flatten)]
    link: LinkFlags,
    /// What it runs each time it starts
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Set {
    pub(super) name: Name,
    #[command(flatten)]
    changeable: Changeable,
    /// Take its policy away, so that it reaches nothing
    #[arg(long, conflicts_with = "policy")]
    no_policy: bool,
    /// Remove a label
    #[arg(long, value_name = "K")]
    remove_label: Vec<String>,
    /// Remove a variable
    #[arg(long, value_name = "K")]
    remove_env: Vec<EnvName>,
    /// Use the secret that its policy names again
    #[arg(long, value_name = "NAME")]
    remove_secret: Vec<Name>,
}

#[derive(Args)]
pub(crate) struct Fork {
    /// The parent, a VM
    pub(super) name: Name,
    #[arg(required = true, value_name = "CHILD")]
    children: Vec<Name>,
    /// A label, over those that they inherit
    #[arg(long = "label", value_name = "K=V", value_parser = pair::<String, String>)]
    labels: Vec<(String, String)>,
    #[command(flatten)]
    timers: Timers,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "An external sandbox's link")]
struct LinkFlags {
    /// Make a veth for a container, in place of a tap
    #[arg(long, conflicts_with = "tap")]
    veth: bool,
    /// The tap's name [default: guest0]
    #[arg(long, value_name = "NAME")]
    tap: Option<DeviceName>,
    /// The user id of a VMM that is not root, such as the jailer's --uid
    #[arg(long, value_name = "UID", conflicts_with = "veth")]
    tap_owner: Option<u32>,
    /// The guest's [default: 192.0.0.2/30; without a prefix, /24]
    #[arg(long, value_name = "ADDRESS[/PREFIX]", value_parser = address, requires = "gateway")]
    address: Option<(Ipv4Addr, Option<u8>)>,
    /// The guest's router [default: 192.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    gateway: Option<Ipv4Addr>,
    /// The guest's
    #[arg(long)]
    mac: Option<Mac>,
    /// The router's, which a snapshot may remember
    #[arg(long, value_name = "MAC")]
    gateway_mac: Option<Mac>,
}

impl LinkFlags {
    fn into_request(self) -> Option<Link> {
        let usual = Link::default();
        (self != Self::default()).then(|| Link {
            veth: self.veth,
            tap: self.tap.unwrap_or(usual.tap),
            tap_owner: self.tap_owner,
            address: self.address.map_or(usual.address, |(address, _)| address),
            prefix: self.address.map_or(usual.prefix, |(_, prefix)| prefix.unwrap_or(24)),
            gateway: self.gateway.unwrap_or(usual.gateway),
            mac: self.mac.unwrap_or(usual.mac),
            gateway_mac: self.gateway_mac.unwrap_or(usual.gateway_mac),
        })
    }
}

#[derive(Args)]
struct Timers {
    /// Pause it when it has not been used for this long: 90s, 15m, 7d or never
    #[arg(long, value_name = "DUR")]
    pause_after: Option<Period>,
    /// The same for hibernating
    #[arg(long, value_name = "DUR")]
    hibernate_after: Option<Period>,
    /// The same for archiving a VM that is hibernated by then
    #[arg(long, value_name = "DUR")]
    archive_after: Option<Period>,
    /// The same for stopping
    #[arg(long, value_name = "DUR")]
    stop_after: Option<Period>,
    /// The same for deleting
    #[arg(long, value_name = "DUR")]
    delete_after: Option<Period>,
    /// Delete it this long after its creation, in use or not
    #[arg(long, value_name = "DUR")]
    lifetime: Option<Period>,
    /// Let no traffic wake or start it
    #[arg(long)]
    no_wake: bool,
    /// Let traffic wake it, as by default
    #[arg(long, conflicts_with = "no_wake")]
    wake: bool,
    /// From this percentage of one core on, it is in use; 0 for never [default: 10]
    #[arg(long, value_name = "PERCENT")]
    busy_cpu: Option<u16>,
    /// Let it pause and hibernate while it only waits for an upstream's answer
    #[arg(long)]
    sleep_while_waiting: bool,
    /// Keep it awake for that, as by default
    #[arg(long, conflicts_with = "sleep_while_waiting")]
    no_sleep_while_waiting: bool,
}

impl Create {
    pub(super) fn into_request(self) -> Result<NewSandbox> {
        let Self { name, snapshot, driver, image, changeable, host, host_labels, mounts, link, command } =
            self;
        let Changeable { policy, labels, env, secrets, cpus, memory, disk, hook, helper, no_helper, timers } =
            changeable;
        mounts.iter().for_each(warn_of_closed);
        let image = image.map(std::path::absolute).transpose().context("--image is no path")?;
        let (labels, env, secrets) =
            (BTreeMap::from_iter(labels), BTreeMap::from_iter(env), BTreeMap::from_iter(secrets));
        let (sleep, link, helper) = (timers.into_request(), link.into_request(), switch(helper, no_helper));
        Ok(NewSandbox {
            name,
            snapshot,
            driver,
            image,
            policy,
            labels,
            env,
            secrets,
            mounts,
            command,
            cpus,
            memory,
            disk,
            sleep,
            hook,
            link,
            helper,
            host,
            host_labels: host_labels.into_iter().collect(),
        })
    }
}

impl Set {
    pub(super) fn into_request(self) -> SandboxChange {
        let Changeable { policy, labels, env, secrets, cpus, memory, disk, hook, helper, no_helper, timers } =
            self.changeable;
        SandboxChange {
            policy: if self.no_policy { Some(None) } else { policy.map(Some) },
            labels: changes(self.remove_label, labels),
            env: changes(self.remove_env, env),
            secrets: changes(self.remove_secret, secrets),
            sleep: timers.into_request(),
            helper: switch(helper, no_helper),
            hook,
            cpus,
            memory,
            disk,
        }
    }
}

impl Fork {
    pub(super) fn into_request(self) -> NewForks {
        NewForks {
            names: self.children,
            labels: BTreeMap::from_iter(self.labels),
            sleep: self.timers.into_request(),
        }
    }
}

impl Timers {
    fn into_request(self) -> SleepChange {
        let Self {
            pause_after,
            hibernate_after,
            archive_after,
            stop_after,
            delete_after,
            lifetime,
            busy_cpu,
            ..
        } = self;
        let (wake, sleep_while_waiting) =
            (switch(self.wake, self.no_wake), switch(self.sleep_while_waiting, self.no_sleep_while_waiting));
        SleepChange {
            pause_after,
            hibernate_after,
            archive_after,
            stop_after,
            delete_after,
            lifetime,
            wake,
            busy_cpu,
            sleep_while_waiting,
        }
    }
}

fn switch(on: bool, off: bool) -> Option<bool> {
    (on || off).then_some(on)
}

fn hook(text: &str) -> Result<Hook> {
    Ok(if text.contains("://") { text.parse()? } else { Hook::Program(std::path::absolute(text)?) })
}

fn address(text: &str) -> Result<(Ipv4Addr, Option<u8>)> {
    let (address, prefix) =
        text.split_once('/').map_or((text, None), |(address, prefix)| (address, Some(prefix)));
    Ok((address.parse()?, prefix.map(str::parse).transpose()?))
}

/// Here the host's path may be relative or lead through links, though not in the API.
fn mount(text: &str) -> Result<Mount> {
    let (host, rest) = text.split_once(':').context("write it as HOST:GUEST or HOST:GUEST:ro")?;
    let host = std::fs::canonicalize(host).or_else(|_| std::path::absolute(host))?;
    Ok(format!("{}:{rest}", host.display()).parse()?)
}

/// A sandbox runs as a user of its own, and so has the rights that a folder gives to others.
fn warn_of_closed(mount: &Mount) {
    let (needed, letters) = if mount.read_only { (0o4, "rX") } else { (0o6, "rwX") };
    if std::fs::metadata(&mount.host).is_ok_and(|file| file.mode() & needed != needed) {
        let verb = if mount.read_only { "read" } else { "write to" };
        eprintln!(
            "warning: the sandbox's own user cannot {verb} {0:?}; allow it with: chmod -R o+{letters} {0:?}",
            mount.host
        );
    }
}
