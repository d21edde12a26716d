//! The flags of `sandbox create`, `set` and `fork`, and their conversion to API requests.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Context as _, Result};
use clap::Args;
use porthole_api::model::{NewForks, NewSandbox, SandboxChange, SleepChange};
use porthole_config::link::{DeviceName, Link, Mac};
use porthole_config::sandbox::{Driver, Hook, Mount};
use porthole_config::{EnvName, Name, Period, Size};

use crate::cli::image;
use crate::flag_values::{map_patch, parse_enum, parse_pair};

#[derive(Args)]
struct MutableFlags {
    /// The sandbox's egress policy. Without a policy, all egress is denied
    #[arg(long, value_name = "NAME")]
    policy: Option<Name>,
    /// Set a label, by which sandboxes can be listed and selected
    #[arg(long = "label", value_name = "K=V", value_parser = parse_pair::<String, String>)]
    labels: Vec<(String, String)>,
    /// Set an environment variable for the sandbox's programs
    #[arg(long, value_name = "K=V", value_parser = parse_pair::<EnvName, String>)]
    env: Vec<(EnvName, String)>,
    /// Use the stored secret STORED wherever the sandbox's policy names the secret NAME
    #[arg(long = "secret", value_name = "NAME=STORED", value_parser = parse_pair::<Name, Name>)]
    secrets: Vec<(Name, Name)>,
    /// The number of CPUs [default: 1 for a VM, otherwise no limit]
    #[arg(long, value_name = "N")]
    cpus: Option<u8>,
    /// The memory size, such as 2GiB [default: 256MiB for a VM, 4GiB for a process sandbox]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// The size of the sandbox's writable disk [default: 10GiB, or the size of a VM's image folder]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// The program or URL that Porthole calls to pause, hibernate, stop and wake an external sandbox
    #[arg(long, value_name = "PROGRAM|URL", value_parser = parse_hook)]
    hook: Option<Hook>,
    /// Declare that an external sandbox's guest runs Porthole's helper
    #[arg(long)]
    helper: bool,
    /// Declare that an external sandbox's guest does not run the helper (the default)
    #[arg(long, conflicts_with = "helper")]
    no_helper: bool,
    #[command(flatten)]
    timers: SleepFlags,
}

#[derive(Args)]
pub(crate) struct Create {
    /// A name for the sandbox: lower-case letters, digits and hyphens
    name: Name,
    /// What runs the guest: process, qemu, firecracker, cloud-hypervisor or external [default: process]
    #[arg(long, value_parser = parse_enum::<Driver>)]
    driver: Option<Driver>,
    /// Start from this snapshot's memory and disk
    #[arg(long, value_name = "NAME")]
    snapshot: Option<Name>,
    /// An OCI image's name or source, such as python:3.12, or the folder of a VM's image [default: the host's programs, or the base image for a VM]
    #[arg(long, value_name = "NAME|SOURCE|DIR")]
    image: Option<String>,
    /// Run this program in place of the image's entrypoint and command, or nothing if it is empty
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// The user that runs the sandbox's programs [default: the image's]
    #[arg(long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// The working folder of the sandbox's programs [default: the image's, or else the user's home]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    #[command(flatten)]
    mutable: MutableFlags,
    /// The host to run the sandbox on [default: the least loaded host]
    #[arg(long, value_name = "NAME")]
    host: Option<Name>,
    /// Run the sandbox only on a host that has this label
    #[arg(long = "host-label", value_name = "K=V", value_parser = parse_pair::<String, String>)]
    host_labels: Vec<(String, String)>,
    /// Mount a folder or file of the host. With :protected, the guest cannot change git's hooks or other tools' settings
    #[arg(long = "mount", value_name = "HOST:GUEST[:ro|:protected]", value_parser = parse_mount)]
    mounts: Vec<Mount>,
    #[command(flatten)]
    link: LinkFlags,
    /// The command that the sandbox runs each time it starts
    #[arg(last = true, help_heading = None)]
    command: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Set {
    /// The sandbox
    pub(super) name: Name,
    #[command(flatten)]
    mutable: MutableFlags,
    /// Remove the sandbox's policy, so that all egress is denied
    #[arg(long, conflicts_with = "policy")]
    no_policy: bool,
    /// Remove a label
    #[arg(long, value_name = "K")]
    remove_label: Vec<String>,
    /// Remove an environment variable
    #[arg(long, value_name = "K")]
    remove_env: Vec<EnvName>,
    /// Undo --secret for NAME, so that the sandbox uses the secret that its policy names
    #[arg(long, value_name = "NAME")]
    remove_secret: Vec<Name>,
}

#[derive(Args)]
pub(crate) struct Fork {
    /// The VM sandbox to fork
    pub(super) name: Name,
    /// A name for each new sandbox
    #[arg(required = true, value_name = "CHILD")]
    children: Vec<Name>,
    /// Set a label on the children, in addition to the labels that they inherit
    #[arg(long = "label", value_name = "K=V", value_parser = parse_pair::<String, String>)]
    labels: Vec<(String, String)>,
    #[command(flatten)]
    timers: SleepFlags,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Network link of an external sandbox")]
struct LinkFlags {
    /// Create a veth device for a container, instead of a tap device
    #[arg(long, conflicts_with = "tap")]
    veth: bool,
    /// The tap device's name [default: guest0]
    #[arg(long, value_name = "NAME")]
    tap: Option<DeviceName>,
    /// The user id that may open the tap device, for a VMM that is not root, such as the jailer's --uid
    #[arg(long, value_name = "UID", conflicts_with = "veth")]
    tap_owner: Option<u32>,
    /// The guest's IPv4 address. The prefix is /24 if omitted [default: 192.0.0.2/30]
    #[arg(long, value_name = "ADDRESS[/PREFIX]", value_parser = parse_address, requires = "gateway")]
    address: Option<(Ipv4Addr, Option<u8>)>,
    /// The address of the guest's default gateway [default: 192.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    gateway: Option<Ipv4Addr>,
    /// The guest's MAC address
    #[arg(long)]
    mac: Option<Mac>,
    /// The default gateway's MAC address, which a guest restored from a snapshot may have cached
    #[arg(long, value_name = "MAC")]
    gateway_mac: Option<Mac>,
}

impl LinkFlags {
    fn into_request(self) -> Option<Link> {
        let default = Link::default();
        (self != Self::default()).then(|| Link {
            veth: self.veth,
            tap: self.tap.unwrap_or(default.tap),
            tap_owner: self.tap_owner,
            address: self.address.map_or(default.address, |(address, _)| address),
            prefix: self.address.map_or(default.prefix, |(_, prefix)| prefix.unwrap_or(24)),
            gateway: self.gateway.unwrap_or(default.gateway),
            mac: self.mac.unwrap_or(default.mac),
            gateway_mac: self.gateway_mac.unwrap_or(default.gateway_mac),
        })
    }
}

#[derive(Args)]
struct SleepFlags {
    /// Pause the sandbox after it has been idle this long, such as 90s, 15m, 7d or never
    #[arg(long, value_name = "DUR")]
    pause_after: Option<Period>,
    /// Hibernate the sandbox after it has been idle this long
    #[arg(long, value_name = "DUR")]
    hibernate_after: Option<Period>,
    /// Archive a hibernated VM after it has been idle this long
    #[arg(long, value_name = "DUR")]
    archive_after: Option<Period>,
    /// Stop the sandbox after it has been idle this long
    #[arg(long, value_name = "DUR")]
    stop_after: Option<Period>,
    /// Delete the sandbox after it has been idle this long
    #[arg(long, value_name = "DUR")]
    delete_after: Option<Period>,
    /// Delete the sandbox this long after its creation, even if it is in use
    #[arg(long, value_name = "DUR")]
    lifetime: Option<Period>,
    /// Do not let traffic wake or start the sandbox
    #[arg(long)]
    no_wake: bool,
    /// Let traffic wake or start the sandbox (the default)
    #[arg(long, conflicts_with = "no_wake")]
    wake: bool,
    /// Count the sandbox as in use while it uses at least this percentage of one core. 0 ignores CPU use [default: 10]
    #[arg(long, value_name = "PERCENT")]
    busy_cpu: Option<u16>,
    /// Let the sandbox pause and hibernate while it is only waiting for an upstream's response
    #[arg(long)]
    sleep_while_waiting: bool,
    /// Keep the sandbox awake while it waits for an upstream's response (the default)
    #[arg(long, conflicts_with = "sleep_while_waiting")]
    no_sleep_while_waiting: bool,
}

impl Create {
    pub(super) fn into_request(self) -> Result<NewSandbox> {
        let flags = self.mutable;
        let image = self.image.map(image::resolve_flag).transpose()?;
        Ok(NewSandbox {
            name: self.name,
            snapshot: self.snapshot,
            driver: self.driver,
            credentials: image.as_deref().and_then(image::saved_credentials),
            image,
            entrypoint: self
                .entrypoint
                .map(|program| Vec::from_iter((!program.is_empty()).then_some(program))),
            user: self.user,
            cwd: self.cwd,
            policy: flags.policy,
            labels: BTreeMap::from_iter(flags.labels),
            env: BTreeMap::from_iter(flags.env),
            secrets: BTreeMap::from_iter(flags.secrets),
            mounts: self.mounts,
            command: self.command,
            cpus: flags.cpus,
            memory: flags.memory,
            disk: flags.disk,
            sleep: flags.timers.into_request(),
            hook: flags.hook,
            link: self.link.into_request(),
            helper: on_or_off(flags.helper, flags.no_helper),
            host: self.host,
            host_labels: BTreeMap::from_iter(self.host_labels),
        })
    }
}

impl Set {
    pub(super) fn into_request(self) -> SandboxChange {
        let flags = self.mutable;
        SandboxChange {
            policy: if self.no_policy { Some(None) } else { flags.policy.map(Some) },
            labels: map_patch(self.remove_label, flags.labels),
            env: map_patch(self.remove_env, flags.env),
            secrets: map_patch(self.remove_secret, flags.secrets),
            sleep: flags.timers.into_request(),
            helper: on_or_off(flags.helper, flags.no_helper),
            hook: flags.hook,
            cpus: flags.cpus,
            memory: flags.memory,
            disk: flags.disk,
        }
    }
}

impl Fork {
    pub(super) fn into_request(self) -> NewForks {
        let labels = BTreeMap::from_iter(self.labels);
        NewForks { names: self.children, labels, sleep: self.timers.into_request() }
    }
}

impl SleepFlags {
    fn into_request(self) -> SleepChange {
        SleepChange {
            pause_after: self.pause_after,
            hibernate_after: self.hibernate_after,
            archive_after: self.archive_after,
            stop_after: self.stop_after,
            delete_after: self.delete_after,
            lifetime: self.lifetime,
            wake: on_or_off(self.wake, self.no_wake),
            busy_cpu: self.busy_cpu,
            sleep_while_waiting: on_or_off(self.sleep_while_waiting, self.no_sleep_while_waiting),
        }
    }
}

/// Combines `--x` and `--no-x`. `None` means that neither flag was given.
fn on_or_off(on: bool, off: bool) -> Option<bool> {
    (on || off).then_some(on)
}

fn parse_hook(text: &str) -> Result<Hook> {
    Ok(if text.contains("://") { text.parse()? } else { Hook::Program(std::path::absolute(text)?) })
}

fn parse_address(text: &str) -> Result<(Ipv4Addr, Option<u8>)> {
    let (address, prefix) =
        text.split_once('/').map_or((text, None), |(address, prefix)| (address, Some(prefix)));
    Ok((address.parse()?, prefix.map(str::parse).transpose()?))
}

/// Canonicalises the host path, because the API accepts neither relative paths nor symlinks.
fn parse_mount(text: &str) -> Result<Mount> {
    let (host, rest) = text.split_once(':').context("expected HOST:GUEST or HOST:GUEST:ro")?;
    let host = std::fs::canonicalize(host).or_else(|_| std::path::absolute(host))?;
    Ok(format!("{}:{rest}", host.display()).parse()?)
}
