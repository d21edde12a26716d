//! Descriptors that pass to a new program by their numbers: to a role, or to the supervisor's next self.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::FdFlags;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Reading one takes it over, so each number may be read only once, and only by its heir.
pub(super) struct Descriptor(pub(super) OwnedFd);

impl Descriptor {
    pub(super) fn duplicate(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }
}

/// Says whether these stay open in the next program that this process becomes.
pub(super) fn bequeath<'a>(
    descriptors: impl IntoIterator<Item = &'a Descriptor>,
    is_kept: bool,
) -> io::Result<()> {
    let flags = if is_kept { FdFlags::empty() } else { FdFlags::CLOEXEC };
    descriptors.into_iter().try_for_each(|descriptor| Ok(rustix::io::fcntl_setfd(descriptor, flags)?))
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Serialize for Descriptor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.as_raw_fd().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Descriptor {
    #[allow(unsafe_code)]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = RawFd::from(u16::deserialize(deserializer)?);
        // SAFETY: the supervisor left it open for this program, in which nothing else knows of it.
        let descriptor = Self(unsafe { OwnedFd::from_raw_fd(number) });
        bequeath([&descriptor], false).map(|()| descriptor).map_err(de::Error::custom)
    }
}
