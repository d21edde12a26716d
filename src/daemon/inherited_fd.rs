//! File descriptors that are inherited across `exec`, by a role or by the next supervisor, and serialised by number.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::FdFlags;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The environment variable with the number of the memfd that holds the supervisor's state during a reload.
pub(super) const HANDOVER_VARIABLE: &str = "PORTHOLE_HANDOVER";

/// Deserialising takes ownership of the descriptor, so only the inheriting process may deserialise it, and only once.
pub(super) struct InheritedFd(pub(super) OwnedFd);

impl InheritedFd {
    pub(super) fn duplicate(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }
}

/// Sets whether `descriptors` stay open across `exec`.
pub(super) fn set_inheritable<'a>(
    descriptors: impl IntoIterator<Item = &'a InheritedFd>,
    is_inheritable: bool,
) -> io::Result<()> {
    let flags = if is_inheritable { FdFlags::empty() } else { FdFlags::CLOEXEC };
    descriptors.into_iter().try_for_each(|descriptor| Ok(rustix::io::fcntl_setfd(descriptor, flags)?))
}

impl AsFd for InheritedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Serialize for InheritedFd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.as_raw_fd().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for InheritedFd {
    #[allow(unsafe_code)]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = RawFd::from(u16::deserialize(deserializer)?);
        // SAFETY: the supervisor left this descriptor open across `exec`, and nothing else in this program owns it.
        let descriptor = Self(unsafe { OwnedFd::from_raw_fd(number) });
        set_inheritable([&descriptor], false).map(|()| descriptor).map_err(de::Error::custom)
    }
}
