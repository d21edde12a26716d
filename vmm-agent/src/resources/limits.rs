//! CPU and memory limits for `process` sandboxes, set through cgroup v1 or v2, whichever has the controller.

use std::fs::{self, File};
use std::io;

use porthole_config::Size;
use porthole_config::sandbox::Resources;
use rustix::fs::Access;

use super::cgroup::Cgroup;
use super::cgroup_v1;
use crate::error::{Context, Result};

/// The kernel's default period for CPU quotas.
const PERIOD_MICROS: u64 = 100_000;

/// Sets the limits of an existing cgroup. Returns the `tasks` files of the v1 cgroups, which the sandbox's
/// first process must join by writing "0" to each.
pub(crate) fn apply(cgroup: &Cgroup, Resources { cpus, memory, .. }: Resources) -> Result<Vec<File>> {
    let limits = [
        cpus.map(|cpus| ("cpu", "cpu.cfs_quota_us", u64::from(cpus) * PERIOD_MICROS)),
        memory.map(|Size(bytes)| ("memory", "memory.limit_in_bytes", bytes)),
    ];
    let apply = |(controller, v1_file, value): (&str, &str, u64)| {
        let set = || match cgroup_v1::path(cgroup.path(), controller) {
            Some(v1) => {
                fs::create_dir_all(&v1)?;
                fs::write(v1.join(v1_file), value.to_string())?;
                // Moving a thread (`tasks`) avoids the global lock that moving a process (`cgroup.procs`)
                // takes.
                File::options().write(true).open(v1.join("tasks")).map(Some)
            }
            None => {
                enable(cgroup, controller)?;
                fs::write(cgroup.path().join(format!("{controller}.max")), value.to_string()).map(|()| None)
            }
        };
        let failure = || format!("cannot limit the sandbox with the cgroup controller `{controller}`");
        set().with_context(failure).transpose()
    };
    let task_files = limits.into_iter().flatten().filter_map(apply).collect::<Result<_>>()?;
    if let Some(Size(bytes)) = memory {
        // Allow as much swap as memory. These files are missing if the kernel has no swap accounting.
        let _ = match cgroup_v1::path(cgroup.path(), "memory") {
            Some(v1) => fs::write(v1.join("memory.memsw.limit_in_bytes"), (2 * bytes).to_string()),
            None => fs::write(cgroup.path().join("memory.swap.max"), bytes.to_string()),
        };
    }
    Ok(task_files)
}

/// Whether the host may use the memory controller. `cgroup` need not exist.
pub(crate) fn can_limit_memory(cgroup: &Cgroup) -> bool {
    match cgroup_v1::path(cgroup.path(), "memory") {
        Some(v1) => rustix::fs::access(v1.with_file_name(""), Access::WRITE_OK).is_ok(),
        None => enable(cgroup, "memory").is_ok(),
    }
}

/// The bytes that a cgroup's processes use. Excludes the page cache, which the kernel can reclaim.
pub(crate) fn memory_in_use(cgroup: &Cgroup) -> u64 {
    let folder = cgroup_v1::path(cgroup.path(), "memory").unwrap_or_else(|| cgroup.path().into());
    match fs::read_to_string(folder.join("memory.stat")) {
        Ok(statistics) => sum_of(&statistics, &["rss", "anon", "shmem"]),
        Err(_) => {
            let status = |pid| fs::read_to_string(format!("/proc/{pid}/status")).ok();
            let statuses = cgroup.processes().into_iter().flatten().filter_map(status);
            statuses.map(|status| sum_of(&status, &["RssAnon:", "RssShmem:"]) << 10).sum()
        }
    }
}

fn enable(cgroup: &Cgroup, controller: &str) -> io::Result<()> {
    fs::write(cgroup.path().with_file_name("cgroup.subtree_control"), format!("+{controller}"))
}

/// Sums the values of the lines that start with one of `names`.
fn sum_of(text: &str, names: &[&str]) -> u64 {
    let value = |line: &str| {
        let mut words = line.split_whitespace();
        words.next().filter(|name| names.contains(name)).and_then(|_| words.next()?.parse::<u64>().ok())
    };
    text.lines().filter_map(value).sum()
}
