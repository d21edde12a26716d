//! CPU and memory limits for `process` sandboxes, set through cgroup v1 or v2, whichever has the controller.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use porthole_config::Size;
use porthole_config::sandbox::Resources;
use rustix::fs::Access;

use super::cgroup::Cgroup;
use super::cgroup_v1;
use crate::error::{Context, Result};

/// The kernel's default period for CPU quotas.
const PERIOD_MICROS: u64 = 100_000;
/// Where the processes of a delegated cgroup or a container go, including Porthole's own.
const LEAF: &str = "porthole.main";
/// An empty cgroup that has the sandboxes' controllers enabled. The kernel then refuses to disable them in the parent,
/// as systemd would once none of its own units needs them, which would lift every sandbox's limits.
const CONTROLLER_PIN: &str = "porthole.controllers";
const MAX_MOVE_PASSES: usize = 100;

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

/// Whether the host may use a controller for `cgroup`, which need not exist.
pub(crate) fn can_use(cgroup: &Cgroup, controller: &str) -> bool {
    match cgroup_v1::path(cgroup.path(), controller) {
        Some(v1) => rustix::fs::access(v1.with_file_name(""), Access::WRITE_OK).is_ok(),
        None => fs::read_to_string(cgroup.path().with_file_name("cgroup.controllers"))
            .is_ok_and(|available| available.split_whitespace().any(|name| name == controller)),
    }
}

/// Like [`can_use`], but also enables the controller, which can still fail.
pub(crate) fn try_enable(cgroup: &Cgroup, controller: &str) -> bool {
    can_use(cgroup, controller)
        && (cgroup_v1::path(cgroup.path(), controller).is_some() || enable(cgroup, controller).is_ok())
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

/// Enables a controller for `cgroup` and its siblings.
fn enable(cgroup: &Cgroup, controller: &str) -> io::Result<()> {
    let sibling = |name| cgroup.path().with_file_name(name);
    // Only the machine's root cgroup, which has no type, may have both processes and controllers for its children.
    if sibling("cgroup.type").exists() {
        move_processes(&sibling("cgroup.procs"), &sibling(LEAF))?;
    }
    fs::create_dir_all(sibling(CONTROLLER_PIN))?;
    let files = [sibling("cgroup.subtree_control"), sibling(CONTROLLER_PIN).join("cgroup.subtree_control")];
    files.iter().try_for_each(|file| fs::write(file, format!("+{controller}")))
}

/// Repeats, since a process may fork before it is moved.
fn move_processes(list: &Path, cgroup: &Path) -> io::Result<()> {
    for _ in 0..MAX_MOVE_PASSES {
        let processes = fs::read_to_string(list)?;
        if processes.is_empty() {
            break;
        }
        fs::create_dir_all(cgroup)?;
        // A process may have exited. Any that remains makes enabling the controller fail.
        processes.lines().for_each(|process| drop(fs::write(cgroup.join("cgroup.procs"), process)));
    }
    Ok(())
}

/// Sums the values of the lines that start with one of `names`.
fn sum_of(text: &str, names: &[&str]) -> u64 {
    let value = |line: &str| {
        let mut words = line.split_whitespace();
        words.next().filter(|name| names.contains(name)).and_then(|_| words.next()?.parse::<u64>().ok())
    };
    text.lines().filter_map(value).sum()
}
