//! FUSE between a guest's kernel and the host's file server. On a TCP connection the messages follow each other as the
//! kernel defines them: each begins with its own length.

use std::io::{self, Read};

/// The most data in one read or write. A message of this size fits a Unix socket's default buffer.
pub const MAX_DATA: u32 = 128 * 1024;
pub const MAX_MESSAGE: usize = MAX_DATA as usize + 8192;

/// The options that have values. The caller adds `allow_other`.
pub fn mount_options(device: i32, is_file: bool) -> [(&'static str, String); 5] {
    [
        ("fd", device.to_string()),
        ("rootmode", if is_file { "100000" } else { "40000" }.into()),
        ("user_id", "0".into()),
        ("group_id", "0".into()),
        ("max_read", MAX_DATA.to_string()),
    ]
}

/// Replaces `message` with the next message.
pub fn read_message(source: &mut impl Read, message: &mut Vec<u8>) -> io::Result<()> {
    let mut prefix = [0; 4];
    source.read_exact(&mut prefix)?;
    let length = u32::from_ne_bytes(prefix) as usize;
    if !(prefix.len()..=MAX_MESSAGE).contains(&length) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    message.resize(length, 0);
    message[..prefix.len()].copy_from_slice(&prefix);
    source.read_exact(&mut message[prefix.len()..])
}
