//! The cgroup v1 counterparts of a sandbox's cgroup, on machines whose CPU or memory controller is still on v1.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The host role's own cgroup under each v1 controller. Sandboxes' v1 cgroups are nested there, so that they
/// stay within the role's own limits.
static OWN_CGROUPS: LazyLock<Vec<(&str, PathBuf)>> = LazyLock::new(|| {
    let [mounts, own] =
        ["mounts", "cgroup"].map(|file| fs::read_to_string(format!("/proc/self/{file}")).unwrap_or_default());
    let find = |controller: &'static str| {
        let is_among = |list: &str| list.split(',').any(|item| item == controller);
        let mount = mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, mount_point, "cgroup", options, ..] if is_among(options) => Some(mount_point),
            _ => None,
        });
        let mut own = own.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let path = own.find(|(list, _)| is_among(list));
        Some((controller, PathBuf::from(format!("{}{}", mount?, path?.1))))
    };
    ["cpu", "memory"].into_iter().filter_map(find).collect()
});

/// The counterpart of the v2 cgroup at `cgroup`, or `None` if `controller` is not on v1.
pub(super) fn path(cgroup: &Path, controller: &str) -> Option<PathBuf> {
    let (_, own) = OWN_CGROUPS.iter().find(|(name, _)| *name == controller)?;
    Some(own.join(cgroup.file_name()?))
}

/// Removes all counterparts of `cgroup`. Returns `false` if one is still busy.
pub(super) fn remove(cgroup: &Path) -> bool {
    let mut paths = OWN_CGROUPS.iter().filter_map(|(controller, _)| path(cgroup, controller));
    paths.all(|path| !fs::remove_dir(path).is_err_and(|error| error.kind() == ErrorKind::ResourceBusy))
}
