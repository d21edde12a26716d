//! The protocol of the helper inside a guest.
//!
//! A connection starts with one [`Frame::Request`] and its [`Frame::Reply`]. A frame is its kind
//! (1 byte), its length (4 bytes, big-endian) and its payload. The guest is hostile, so whoever reads
//! from it does so with [`MAX_FROM_GUEST`].
//!
//! A guest keeps its helper until it next boots, so the two sides may be of different releases. Before the
//! request, the host may exchange a [`Frame::Hello`] to learn which version they share. Version 1 has no
//! such frame, and closes the connection at that or at anything else that it does not know.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};

/// The helper's port on the guest's own address. It is unassigned, and no preview can name it.
pub const PORT: u16 = 4;

/// The versions of the protocol that this release speaks.
pub const VERSIONS: Versions = Versions { oldest: 1, newest: 2 };

pub const MAX_FROM_GUEST: usize = 32 * 1024;
pub const MAX_TO_GUEST: usize = 4 << 20;
pub const MAX_LISTED_PORTS: usize = 1024;

/// The latest output of the sandbox's command, inside the guest.
pub const COMMAND_LOG: &str = "/run/porthole/command.log";

/// Where a guest finds the roots that it should trust.
pub const BUNDLE_PATH: &str = "/run/porthole/ca-bundle.pem";
pub const JAVA_STORE_PATH: &str = "/run/porthole/ca-bundle.jks";
pub const CHROMIUM_POLICY_PATH: &str = "/run/porthole/chromium-policy.json";

/// Where programs look for roots by default, and the file that a link there leads to.
pub const STORE_LINKS: [(&str, &str); 7] = [
    ("/etc/ssl/certs/ca-certificates.crt", BUNDLE_PATH),
    ("/etc/ssl/cert.pem", BUNDLE_PATH),
    ("/etc/ssl/ca-bundle.pem", BUNDLE_PATH),
    ("/etc/pki/tls/certs/ca-bundle.crt", BUNDLE_PATH),
    ("/etc/ssl/certs/java/cacerts", JAVA_STORE_PATH),
    ("/etc/chromium/policies/managed/porthole.json", CHROMIUM_POLICY_PATH),
    ("/etc/opt/chrome/policies/managed/porthole.json", CHROMIUM_POLICY_PATH),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Versions {
    pub oldest: u8,
    pub newest: u8,
}

impl Versions {
    /// The newest version that both sides speak.
    pub fn shared_with(self, other: Self) -> Option<u8> {
        Some(self.newest.min(other.newest)).filter(|version| *version >= self.oldest.max(other.oldest))
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "versions {} to {}", self.oldest, self.newest)
    }
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Sent once after boot. The command may be empty.
    Start { hostname: String, trust: Trust, unix_millis: u64, program: Program },
    /// After the reply, the connection carries bytes to and from that port of the guest's loopback.
    Relay { port: u16 },
    /// After the reply, frames carry the job's streams and then its exit status.
    Exec { job: Job, env: BTreeMap<String, String> },
    /// For a guest that the helper has not started.
    Trust(Trust),
    /// For a VM that has slept. It also ends a freeze.
    SetClock { unix_millis: u64 },
    /// For a VM that goes on from saved memory in a new slot. It reseeds the kernel and resets the
    /// connections that the VM had, and then ends a freeze.
    Renew {
        hostname: String,
        unix_millis: u64,
        entropy: [u8; 32],
        /// Since version 2. Whether the VM was made from a snapshot, and so needs a `boot_id` of its own.
        #[serde(default)]
        is_copy: bool,
    },
    /// Since version 2. Freezes a VM's programs before its memory is saved. Closing the connection thaws
    /// them, but a reset does not, since that is what a copy of the VM gets.
    Freeze {
        /// Whether to flush the disk too. That is done even if the programs cannot be frozen.
        sync: bool,
    },
    /// For [`Reply::Listening`].
    ListPorts,
    /// Ends every process and flushes the disk. Version 1 lets those that survive SIGTERM run on.
    Shutdown,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trust {
    pub bundle: String,
    /// Base64.
    pub java_store: String,
    #[serde(default)]
    pub gateway_root: Option<GatewayRoot>,
}

/// The gateway's root by itself, for the stores that have roots of their own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GatewayRoot {
    pub pem: String,
    /// The file's name by which OpenSSL finds it in a folder of roots.
    pub hashed_name: String,
    pub chromium_policy: String,
    /// Base64.
    pub nss_database: String,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub task: Task,
    /// With a terminal, all output comes as [`Frame::Stdout`].
    pub terminal: Option<Terminal>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    Program(Vec<String>),
    /// A line for the user's shell, or else a login.
    Shell(Option<String>),
    /// The helper's own SFTP server.
    Sftp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terminal {
    /// For `TERM`.
    pub kind: String,
    pub size: WindowSize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub columns: u16,
    pub rows: u16,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// The guest's TCP ports.
    Listening(Vec<u16>),
    /// To [`Request::Relay`]: nothing listens on that port.
    Refused,
    Failed(String),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    Request(Request),
    Reply(Reply),
    /// Empty at the end of the input.
    Stdin(Vec<u8>),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// As a shell gives it: 128 plus the number of a fatal signal.
    Exit(u8),
    Resize(WindowSize),
    /// Since version 2. The helper answers it with its own.
    Hello(Versions),
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, payload) = match self {
            Self::Request(request) => (0, &serde_json::to_vec(request).expect("a request is plain data")),
            Self::Reply(reply) => (1, &serde_json::to_vec(reply).expect("a reply is plain data")),
            Self::Stdin(bytes) => (2, bytes),
            Self::Stdout(bytes) => (3, bytes),
            Self::Stderr(bytes) => (4, bytes),
            Self::Exit(status) => (5, &vec![*status]),
            Self::Resize(size) => (6, &[size.columns.to_be_bytes(), size.rows.to_be_bytes()].concat()),
            Self::Hello(versions) => (7, &vec![versions.oldest, versions.newest]),
        };
        let length = u32::try_from(payload.len()).unwrap_or(u32::MAX);
        [&[kind][..], &length.to_be_bytes(), payload].concat()
    }

    /// Reads not one byte past the frame.
    pub fn read(source: &mut impl Read, limit: usize) -> io::Result<Self> {
        let mut header = [0; 5];
        source.read_exact(&mut header)?;
        let mut payload = room_for(header, limit)?;
        source.read_exact(&mut payload)?;
        Self::decode(header[0], payload)
    }

    /// Reads a frame that a guest sent, and not one byte past it.
    #[cfg(feature = "async")]
    pub async fn from_guest(source: &mut (impl tokio::io::AsyncRead + Unpin)) -> io::Result<Self> {
        use tokio::io::AsyncReadExt;

        let mut header = [0; 5];
        source.read_exact(&mut header).await?;
        let mut payload = room_for(header, MAX_FROM_GUEST)?;
        source.read_exact(&mut payload).await?;
        Self::decode(header[0], payload)
    }

    fn decode(kind: u8, payload: Vec<u8>) -> io::Result<Self> {
        match (kind, &payload[..]) {
            (0, json) => serde_json::from_slice(json).map(Self::Request).map_err(|_| malformed()),
            (1, json) => serde_json::from_slice(json).map(Self::Reply).map_err(|_| malformed()),
            (2, _) => Ok(Self::Stdin(payload)),
            (3, _) => Ok(Self::Stdout(payload)),
            (4, _) => Ok(Self::Stderr(payload)),
            (5, [status]) => Ok(Self::Exit(*status)),
            (6, &[a, b, c, d]) => Ok(Self::Resize(WindowSize {
                columns: u16::from_be_bytes([a, b]),
                rows: u16::from_be_bytes([c, d]),
            })),
            (7, &[oldest, newest, ..]) => Ok(Self::Hello(Versions { oldest, newest })),
            _ => Err(malformed()),
        }
    }
}

#[cfg(feature = "async")]
impl Request {
    /// Opens a conversation on a new connection to the helper. The caller sets the deadline.
    pub async fn ask(self, helper: &mut tokio::net::TcpStream) -> io::Result<Reply> {
        tokio::io::AsyncWriteExt::write_all(helper, &Frame::Request(self).encode()).await?;
        match Frame::from_guest(helper).await? {
            Frame::Reply(Reply::Failed(reason)) => Ok(Reply::Failed(printable(&reason))),
            Frame::Reply(reply) => Ok(reply),
            _ => Err(malformed()),
        }
    }
}

/// Makes a guest's words safe for a terminal or a log: one short line, with no control characters.
pub fn printable(text: &str) -> String {
    text.trim()
        .chars()
        .take(600)
        .map(|character| if character.is_control() { ' ' } else { character })
        .collect()
}

fn room_for([_, length @ ..]: [u8; 5], limit: usize) -> io::Result<Vec<u8>> {
    let length = u32::from_be_bytes(length) as usize;
    if length > limit { Err(malformed()) } else { Ok(vec![0; length]) }
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the helper's protocol was broken")
}

#[cfg(any(test, fuzzing))]
pub mod invariants {
    use super::*;

    /// A frame takes just the bytes that it claims, and reads back as it was written.
    pub fn check(mut bytes: &[u8]) {
        let text = printable(&String::from_utf8_lossy(bytes));
        assert!(text.chars().count() <= 600 && !text.contains(char::is_control));

        while let Some(&[_, length @ ..]) = bytes.first_chunk::<5>() {
            let (length, before) = (u32::from_be_bytes(length) as usize, bytes.len());
            let Ok(frame) = Frame::read(&mut bytes, MAX_FROM_GUEST) else { return };
            assert!(length <= MAX_FROM_GUEST && before - bytes.len() == 5 + length);
            assert_eq!(Frame::read(&mut &frame.encode()[..], MAX_TO_GUEST).ok(), Some(frame));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn frames_read_back_and_leave_the_rest() {
        for frame in [
            Frame::Request(Request::Relay { port: 80 }),
            Frame::Stdout(vec![0, 255]),
            Frame::Exit(5),
            Frame::Hello(VERSIONS),
            Frame::Resize(WindowSize { columns: 300, rows: 2 }),
        ] {
            let bytes = [frame.encode(), b"rest".to_vec()].concat();
            let mut source = &bytes[..];
            assert_eq!(Frame::read(&mut source, MAX_FROM_GUEST).unwrap(), frame);
            assert_eq!(source, b"rest");
        }
    }

    #[test]
    fn the_newest_shared_version_is_spoken() {
        for (oldest, newest, shared) in [(1, 1, Some(1)), (2, 9, Some(2)), (3, 9, None), (2, 1, None)] {
            assert_eq!(Versions { oldest: 1, newest: 2 }.shared_with(Versions { oldest, newest }), shared);
        }
    }

    #[test]
    fn a_lying_length_is_refused_before_it_is_allocated() {
        let error = Frame::read(&mut &[3, 255, 255, 255, 255][..], MAX_FROM_GUEST).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn a_guest_cannot_steer_a_terminal() {
        assert_eq!(printable("a\x1b[2J\nb\n"), "a [2J b");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn any_frame_takes_what_it_claims_and_reads_back(
            frames in vec((0..9_u8, r#"(?s).{0,4}|"Done"|"Shutdown"|\{"Failed":".{0,4}"\}"#, 0..8_u8), 0..4),
        ) {
            let frame = |(kind, payload, luck): &(u8, String, u8)| {
                let claimed = payload.len() as u32 + u32::from(*luck == 0);
                [&[*kind][..], &claimed.to_be_bytes(), payload.as_bytes()].concat()
            };
            invariants::check(&frames.iter().flat_map(frame).collect::<Vec<_>>());
        }
    }
}
