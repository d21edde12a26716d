//! Attaches a file to a loop device.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use crate::resources::ext4::BLOCK_BYTES;

pub(super) const CONTROL: &str = "/dev/loop-control";

const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
/// Avoids caching every block twice. The kernel ignores the flag if the file does not support direct I/O.
const LO_FLAGS_DIRECT_IO: u32 = 16;
/// Attaching is retried, because another process may take the free device first.
const MAX_ATTEMPTS: usize = 1000;

/// The kernel's `struct loop_config`.
#[repr(C, align(8))]
struct Config {
    file: u32,
    block_bytes: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u64; 30],
}

const _: () = assert!(size_of::<Config>() == 304);

/// The kernel detaches the device once this value is dropped and the device is no longer mounted.
pub(super) struct LoopDevice {
    pub(super) path: PathBuf,
    _device: File,
}

impl LoopDevice {
    pub(super) fn attach(file: &File) -> io::Result<Self> {
        let control = File::open(CONTROL)?;
        let config = Config {
            file: file.as_raw_fd() as u32,
            block_bytes: BLOCK_BYTES,
            before_flags: [0; _],
            flags: LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO,
            after_flags: [0; _],
        };
        for _ in 0..MAX_ATTEMPTS {
            // SAFETY: this request takes no argument.
            let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })?;
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let device = match File::options().read(true).write(true).open(&path) {
                // Another process took the device, and is detaching it.
                Err(error) if error.raw_os_error() == Some(libc::ENXIO) => continue,
                device => device?,
            };
            // SAFETY: this request reads one `loop_config`.
            match checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config) }) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
                configured => return configured.map(|_| Self { path, _device: device }),
            }
        }
        Err(io::ErrorKind::ResourceBusy.into())
    }
}

fn checked(status: libc::c_int) -> io::Result<libc::c_int> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}
