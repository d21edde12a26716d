//! Drops the privileges that bubblewrap leaves the helper. These system calls affect only the calling thread, so no
//! other thread may exist yet.

use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};

use rustix::process::{DumpableBehavior, Resource, Rlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, LinkNameSpaceType, Uid};

use porthole_helper_protocol::MAX_THREADS;

/// What root keeps in a container: enough for package managers and for servers that change user. They reach only what
/// the container's user namespace maps.
const CONTAINER_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

pub(crate) fn become_user(id: u32) -> io::Result<()> {
    limit_threads()?;
    if rustix::process::getuid().as_raw() != id {
        switch_to(id)?;
    }
    keep_only(CapabilitySet::empty())
}

/// `namespace` is the user namespace to be root of, unless bubblewrap has made one.
#[allow(unsafe_code)]
pub(crate) fn become_container_root(namespace: Option<RawFd>) -> io::Result<()> {
    limit_threads()?;
    if let Some(namespace) = namespace {
        // SAFETY: the host passes this descriptor for this one use.
        let namespace = unsafe { OwnedFd::from_raw_fd(namespace) };
        thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?;
        switch_to(0)?;
    }
    for bit in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        if !CONTAINER_CAPABILITIES.contains(bit) && thread::capability_is_in_bounding_set(bit) == Ok(true) {
            thread::remove_capability_from_bounding_set(bit)?;
        }
    }
    // The helper reads other users' system call arguments. No program inherits this, since it is out of bounds.
    keep_only(CONTAINER_CAPABILITIES | CapabilitySet::SYS_PTRACE)
}

fn limit_threads() -> io::Result<()> {
    let limit =
        Some(rustix::process::getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX).min(MAX_THREADS));
    Ok(rustix::process::setrlimit(Resource::Nproc, Rlimit { current: limit, maximum: limit })?)
}

fn switch_to(id: u32) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    // Changing the user id does not clear the ambient and inheritable capabilities, which children would inherit.
    thread::clear_ambient_capability_set()?;
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?;
    // Programs of the same user must not trace the helper, or take its descriptors.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
