//! Formats sandboxes as text.

use std::fmt::Display;

use porthole_api::model::Sandbox;
use porthole_config::lifecycle::{Lease, Sleep};
use porthole_config::link::SlotInfo;
use porthole_config::{Name, Period};

use crate::output::{self, cells, escaped, or_dash, pairs, table, table_with_headings};

pub(super) fn summary(sandbox: &Sandbox) -> String {
    format!("{} is {}", sandbox.name, state(sandbox))
}

fn state(sandbox: &Sandbox) -> String {
    format!("{}{}", sandbox.status.state, if sandbox.quarantined { ", in quarantine" } else { "" })
}

pub(super) fn list(sandboxes: &[Sandbox]) -> String {
    let row = |sandbox @ Sandbox { name, spec, policy, labels, host, .. }: &Sandbox| {
        let (host, policy) = (or_dash(host.as_ref()), or_dash(policy.as_ref()));
        cells([name, &state(sandbox), &spec.driver, &host, &policy, &pairs(labels)])
    };
    table_with_headings(["NAME", "STATE", "DRIVER", "HOST", "POLICY", "LABELS"], sandboxes.iter().map(row))
}

pub(super) fn details(sandbox: &Sandbox) -> String {
    let Sandbox { id, name, status, idle_status, spec, sleep, policy, traffic, .. } = sandbox;
    let lease = |Lease { name, expires_at, .. }: &Lease| format!("{name} until {expires_at:.0}");
    let words = spec.command.iter().map(|word| {
        if word.contains(char::is_whitespace) { format!("{word:?}") } else { word.escape_debug().to_string() }
    });
    let fields = [
        ("name", name.to_string()),
        ("id", id.to_string()),
        ("state", state(sandbox)),
        ("cause", status.cause.to_string()),
        ("failure", status.failure.clone().unwrap_or_default()),
        ("host", joined(&sandbox.host)),
        ("host labels", pairs(&sandbox.host_labels)),
        ("wakes", status.wakes.to_string()),
        ("awake for", joined(&idle_status.awake_because)),
        ("sleeps at", joined(idle_status.sleeps_at.map(|time| format!("{time:.0}")))),
        ("leases", joined(idle_status.leases.iter().map(lease))),
        ("timers", timers(sleep)),
        ("cpus", joined(spec.resources.cpus)),
        ("memory", joined(spec.resources.memory)),
        ("disk", joined(spec.resources.disk)),
        ("driver", spec.driver.to_string()),
        ("accelerator", joined(&status.accelerator)),
        ("image", joined(&spec.image)),
        ("digest", joined(&spec.image_digest)),
        ("user", joined(spec.user.as_deref().map(escaped))),
        ("folder", joined(spec.cwd.as_deref().map(escaped))),
        ("hook", joined(&spec.hook)),
        ("netns", joined(sandbox.slot.iter().map(|slot| slot.netns.display()))),
        ("link", joined(sandbox.slot.iter().map(link))),
        ("policy", policy.as_ref().map_or("none: all egress is denied".into(), Name::to_string)),
        ("egress", format!("{} bytes in, {} out", traffic.bytes_in, traffic.bytes_out)),
        ("command", output::joined(words, " ")),
        ("env", pairs(&spec.env)),
        ("secrets", pairs(&sandbox.secrets)),
        ("mounts", output::joined(&spec.mounts, " ")),
        ("labels", pairs(&sandbox.labels)),
        ("created", format!("{:.0}", sandbox.created_at)),
    ];
    let fields = fields.into_iter().filter(|(_, value)| !value.is_empty());
    table(fields.map(|(field, value)| [field.into(), value]))
}

fn link(SlotInfo { tap, veth, mac, address, prefix, gateway, .. }: &SlotInfo) -> String {
    format!("{}{}: {address}/{prefix} at {mac}, via {gateway}", joined(tap), joined(veth))
}

fn timers(sleep: &Sleep) -> String {
    let timers = [
        ("pause after", sleep.pause_after),
        ("hibernate after", sleep.hibernate_after),
        ("archive after", sleep.archive_after),
        ("stop after", sleep.stop_after),
        ("delete after", sleep.delete_after),
        ("lifetime", sleep.lifetime),
    ];
    let timers = timers.into_iter().filter(|(_, period)| *period != Period::Never);
    let timers = timers.map(|(name, period)| format!("{name} {period}"));
    let options =
        [(sleep.sleep_while_waiting, "sleeps while waiting"), (!sleep.wake, "traffic does not wake it")];
    joined(timers.chain(options.into_iter().filter(|(is_on, _)| *is_on).map(|(_, words)| words.into())))
}

fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    output::joined(items, ", ")
}
