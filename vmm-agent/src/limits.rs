//! Holds a process sandbox to its CPUs and memory, with the controllers of whichever cgroup version has them.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use porthole_config::Size;
use porthole_config::sandbox::Resources;

use crate::cgroup::Cgroup;

/// The kernel's period for CPU quotas.
const PERIOD_MICROS: u64 = 100_000;

/// This role's own cgroup under each controller that is on version 1. Limits there go below it, and so
/// stay within the role's own.
static VERSION_1: LazyLock<Vec<(&str, PathBuf)>> = LazyLock::new(|| {
    let [mounts, own] =
        ["mounts", "cgroup"].map(|file| fs::read_to_string(format!("/proc/self/{file}")).unwrap_or_default());
    let find = |controller: &'static str| {
        let is_among = |list: &str| list.split(',').any(|item| item == controller);
        let mount = mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, place, "cgroup", options, ..] if is_among(options) => Some(place),
            _ => None,
        });
        let path = own
            .lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(':'))
            .find(|(list, _)| is_among(list));
        Some((controller, PathBuf::from(format!("{}{}", mount?, path?.1))))
    };
    ["cpu", "memory"].into_iter().filter_map(find).collect()
});

/// `cgroup` exists. The sandbox's first process must also join the results, by writing "0" to each.
pub(crate) fn apply(cgroup: &Cgroup, Resources { cpus, memory, .. }: Resources) -> Result<Vec<File>> {
    let limits = [
        cpus.map(|cpus| ("cpu", "cpu.cfs_quota_us", u64::from(cpus) * PERIOD_MICROS)),
        memory.map(|Size(bytes)| ("memory", "memory.limit_in_bytes", bytes)),
    ];
    let apply = |(controller, old_name, value): (&str, &str, u64)| {
        let set = || match twins(cgroup).find(|(name, _)| *name == controller) {
            Some((_, twin)) => {
                fs::create_dir_all(&twin)?;
                fs::write(twin.join(old_name), value.to_string())?;
                File::options().write(true).open(twin.join("cgroup.procs")).map(Some)
            }
            None => {
                fs::write(cgroup.path().with_file_name("cgroup.subtree_control"), format!("+{controller}"))?;
                fs::write(cgroup.path().join(format!("{controller}.max")), value.to_string()).map(|()| None)
            }
        };
        set()
            .with_context(|| format!("cannot limit the sandbox with the cgroup controller `{controller}`"))
            .transpose()
    };
    limits.into_iter().flatten().filter_map(apply).collect()
}

/// Whether nothing is left of what [`apply`] made.
pub(crate) fn remove(cgroup: &Cgroup) -> bool {
    twins(cgroup)
        .all(|(_, twin)| !fs::remove_dir(twin).is_err_and(|error| error.kind() == ErrorKind::ResourceBusy))
}

fn twins(cgroup: &Cgroup) -> impl Iterator<Item = (&'static str, PathBuf)> {
    VERSION_1.iter().filter_map(|(controller, own)| Some((*controller, own.join(cgroup.path().file_name()?))))
}
