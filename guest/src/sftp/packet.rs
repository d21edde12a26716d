//! Parses and builds SFTP packets, including their file attributes.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const HAS_SIZE: u32 = 1;
const HAS_OWNER: u32 = 2;
const HAS_MODE: u32 = 4;
const HAS_TIMES: u32 = 8;

/// A cursor over the unread fields of a request.
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

pub(super) struct Attributes {
    pub(super) size: Option<u64>,
    pub(super) owner: Option<(u32, u32)>,
    pub(super) mode: Option<u32>,
    /// The access time and the modification time.
    pub(super) times: Option<(u32, u32)>,
}

impl<'a> Fields<'a> {
    pub(super) fn u8(&mut self) -> io::Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub(super) fn u32(&mut self) -> io::Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub(super) fn u64(&mut self) -> io::Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    pub(super) fn bytes(&mut self) -> io::Result<&'a [u8]> {
        let length = self.u32()? as usize;
        self.0.split_off(..length).ok_or(ErrorKind::InvalidData.into())
    }

    pub(super) fn path(&mut self) -> io::Result<&'a Path> {
        self.bytes().map(|bytes| Path::new(OsStr::from_bytes(if bytes.is_empty() { b"." } else { bytes })))
    }

    pub(super) fn attributes(&mut self) -> io::Result<Attributes> {
        let flags = self.u32()?;
        let has = |flag| flags & flag != 0;
        Ok(Attributes {
            size: if has(HAS_SIZE) { Some(self.u64()?) } else { None },
            owner: if has(HAS_OWNER) { Some((self.u32()?, self.u32()?)) } else { None },
            mode: if has(HAS_MODE) { Some(self.u32()? & 0o7777) } else { None },
            times: if has(HAS_TIMES) { Some((self.u32()?, self.u32()?)) } else { None },
        })
    }

    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or(ErrorKind::InvalidData)?;
        self.0 = rest;
        Ok(*array)
    }
}

/// A builder for a response packet.
pub(super) struct Packet(Vec<u8>);

impl Packet {
    pub(super) fn new(kind: u8, id: u32) -> Self {
        Self(vec![0, 0, 0, 0, kind]).u32(id)
    }

    pub(super) fn u32(mut self, number: u32) -> Self {
        self.0.extend(number.to_be_bytes());
        self
    }

    pub(super) fn u64(mut self, number: u64) -> Self {
        self.0.extend(number.to_be_bytes());
        self
    }

    pub(super) fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        let mut packet = self.u32(bytes.as_ref().len() as u32);
        packet.0.extend(bytes.as_ref());
        packet
    }

    pub(super) fn attributes(self, file: &Metadata) -> Self {
        let packet = self.u32(HAS_SIZE | HAS_OWNER | HAS_MODE | HAS_TIMES).u64(file.size());
        [file.uid(), file.gid(), file.mode(), file.atime() as u32, file.mtime() as u32]
            .into_iter()
            .fold(packet, Self::u32)
    }

    /// Appends a directory entry, with the `ls -l` line that some clients show and others parse.
    pub(super) fn entry(self, name: &OsStr, file: &Metadata) -> Self {
        let kind = b"?pc?d?b?-?l?s???"[(file.mode() >> 12 & 15) as usize] as char;
        let permissions = "rwxrwxrwx".chars().zip((0..9).rev());
        let permissions: String =
            permissions.map(|(letter, bit)| if file.mode() >> bit & 1 == 1 { letter } else { '-' }).collect();
        let (links, user, group, size) = (file.nlink(), file.uid(), file.gid(), file.size());
        let line =
            format!("{kind}{permissions} {links:>3} {user:<8} {group:<8} {size:>8} {} ", date(file.mtime()));
        self.bytes(name.as_bytes()).bytes([line.as_bytes(), name.as_bytes()].concat()).attributes(file)
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        let length = self.0.len() as u32 - 4;
        self.0[..4].copy_from_slice(&length.to_be_bytes());
        self.0
    }
}

/// Formats a date as `ls -l` does, such as `Feb 29  2024`.
fn date(unix_seconds: i64) -> String {
    const MONTHS: [&str; 12] =
        ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
    let mut day = unix_seconds as u32 / 86_400;
    for (year, month) in (1970..).flat_map(|year| (0..12).map(move |month| (year, month))) {
        let february = if year % 4 == 0 && year != 2100 { 29 } else { 28 };
        match day.checked_sub([31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month]) {
            Some(rest) => day = rest,
            None => return format!("{} {:>2}  {year}", MONTHS[month], day + 1),
        }
    }
    String::new()
}
