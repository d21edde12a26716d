//! The machine's resources that sandboxes use: cgroups, CPU, memory and disk space.

pub(crate) mod cgroup;
mod cgroup_v1;
pub(crate) mod cpu;
pub(crate) mod ext4;
pub(crate) mod limits;
pub(crate) mod memory;
pub(crate) mod mount_namespace;
pub(crate) mod programs;
pub(crate) mod storage;
