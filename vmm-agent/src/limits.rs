//! Holds a process sandbox to its CPUs and memory, with the controllers of whichever cgroup version has them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use porthole_config::Size;
use porthole_config::sandbox::Resources;
use rustix::fs::Access;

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
                // Moving one thread, unlike a whole process, does not wait for a global lock.
                File::options().write(true).open(twin.join("tasks")).map(Some)
            }
            None => {
                enable(cgroup, controller)?;
                fs::write(cgroup.path().join(format!("{controller}.max")), value.to_string()).map(|()| None)
            }
        };
        set()
            .with_context(|| format!("cannot limit the sandbox with the cgroup controller `{controller}`"))
            .transpose()
    };
    let entrances = limits.into_iter().flatten().filter_map(apply).collect::<Result<_>>()?;
    if let Some(Size(bytes)) = memory {
        // As much again may go to swap. A kernel that does not account for swap lacks these files.
        let _ = match memory_twin(cgroup) {
            Some(twin) => fs::write(twin.join("memory.memsw.limit_in_bytes"), (2 * bytes).to_string()),
            None => fs::write(cgroup.path().join("memory.swap.max"), bytes.to_string()),
        };
    }
    Ok(entrances)
}

/// Whether this role may use the memory controller. `cgroup` need not exist.
pub(crate) fn can_limit_memory(cgroup: &Cgroup) -> bool {
    match memory_twin(cgroup) {
        Some(twin) => rustix::fs::access(twin.with_file_name(""), Access::WRITE_OK).is_ok(),
        None => enable(cgroup, "memory").is_ok(),
    }
}

/// In bytes. Cached files are left out, since the kernel takes that memory back when it needs to.
pub(crate) fn memory_in_use(cgroup: &Cgroup) -> u64 {
    let folder = memory_twin(cgroup).unwrap_or_else(|| cgroup.path().into());
    match fs::read_to_string(folder.join("memory.stat")) {
        Ok(statistics) => sum_of(&statistics, &["rss", "anon", "shmem"]),
        Err(_) => {
            let status = |pid| fs::read_to_string(format!("/proc/{pid}/status")).ok();
            let statuses = cgroup.processes().into_iter().flatten().filter_map(status);
            statuses.map(|status| sum_of(&status, &["RssAnon:", "RssShmem:"]) << 10).sum()
        }
    }
}

/// Whether nothing is left of what [`apply`] made.
pub(crate) fn remove(cgroup: &Cgroup) -> bool {
    twins(cgroup)
        .all(|(_, twin)| !fs::remove_dir(twin).is_err_and(|error| error.kind() == ErrorKind::ResourceBusy))
}

fn enable(cgroup: &Cgroup, controller: &str) -> io::Result<()> {
    fs::write(cgroup.path().with_file_name("cgroup.subtree_control"), format!("+{controller}"))
}

/// Of the numbers that follow these names, each at the start of a line.
fn sum_of(text: &str, names: &[&str]) -> u64 {
    let value = |line: &str| {
        let mut words = line.split_whitespace();
        words.next().filter(|name| names.contains(name)).and_then(|_| words.next()?.parse::<u64>().ok())
    };
    text.lines().filter_map(value).sum()
}

fn memory_twin(cgroup: &Cgroup) -> Option<PathBuf> {
    twins(cgroup).find(|(controller, _)| *controller == "memory").map(|(_, twin)| twin)
}

fn twins(cgroup: &Cgroup) -> impl Iterator<Item = (&'static str, PathBuf)> {
    VERSION_1.iter().filter_map(|(controller, own)| Some((*controller, own.join(cgroup.path().file_name()?))))
}
