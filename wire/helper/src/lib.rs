//! The protocol between the host and the helper, Porthole's agent inside a guest.
//!
//! The host opens a TCP connection and sends a [`Frame::Request`], and the helper sends a [`Frame::Reply`]. A frame is
//! its kind (1 byte), its length (4 bytes, big-endian) and its payload. The guest is untrusted, so frames from it are
//! limited to [`MAX_FROM_GUEST`] bytes.
//!
//! A guest keeps its helper until it next boots, so the two sides may be of different releases. Before the request, the
//! host may exchange a [`Frame::Hello`] to negotiate a version. A helper of version 1 has no `Hello`, and closes the
//! connection on any frame that it does not know.

pub mod fuse;
mod job;

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};

pub use self::job::*;

/// The TCP port on which the helper listens. IANA has not assigned it, and no preview can use it.
pub const PORT: u16 = 4;

/// The versions of the protocol that this release speaks.
pub const VERSIONS: Versions = Versions { oldest: 1, newest: 2 };

pub const MAX_FROM_GUEST: usize = 32 * 1024;
pub const MAX_TO_GUEST: usize = 4 << 20;
pub const MAX_LISTED_PORTS: usize = 1024;

/// The most processes and threads of a guest that shares the host's kernel, where a fork bomb would bring the host down.
pub const MAX_THREADS: u64 = 4096;

/// The layout of the read-only disk from which a VM boots an OCI image.
pub mod image_disk {
    /// An empty file in the initramfs, which says that there is such a disk.
    pub const MARKER: &str = "has-image";
    pub const ROOTFS: &str = "rootfs";
    /// Owners that the files lack, as records of the form `UID GID RELATIVE-PATH`, each ended by a NUL.
    pub const OWNERS: &str = "owners";
}

/// The file in the guest that holds the latest output of the sandbox's command.
pub const COMMAND_LOG: &str = "/run/porthole/command.log";

/// The files in the guest that hold the root certificates to trust: as PEM, as a Java key store, and as a Chromium
/// policy.
pub const BUNDLE_PATH: &str = "/run/porthole/ca-bundle.pem";
pub const JAVA_STORE_PATH: &str = "/run/porthole/ca-bundle.jks";
pub const CHROMIUM_POLICY_PATH: &str = "/run/porthole/chromium-policy.json";
/// The authority of the host certificates with which the gateway terminates SSH.
pub const KNOWN_HOSTS_PATH: &str = "/run/porthole/ssh_known_hosts";

/// Symbolic links to make in a guest: (a default trust store's path, the Porthole file that it points to).
pub const STORE_LINKS: [(&str, &str); 8] = [
    ("/etc/ssl/certs/ca-certificates.crt", BUNDLE_PATH),
    ("/etc/ssl/cert.pem", BUNDLE_PATH),
    ("/etc/ssl/ca-bundle.pem", BUNDLE_PATH),
    ("/etc/pki/tls/certs/ca-bundle.crt", BUNDLE_PATH),
    ("/etc/ssl/certs/java/cacerts", JAVA_STORE_PATH),
    // OpenSSH reads this second file too, and images leave it free.
    ("/etc/ssh/ssh_known_hosts2", KNOWN_HOSTS_PATH),
    ("/etc/chromium/policies/managed/porthole.json", CHROMIUM_POLICY_PATH),
    ("/etc/opt/chrome/policies/managed/porthole.json", CHROMIUM_POLICY_PATH),
];

/// The range of protocol versions that one side speaks.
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

/// How a `process` sandbox's helper sets itself up. This is its argument, in JSON.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProcessSetup {
    pub identity: Identity,
    /// Whether the guest can write to a host's folder directly, and so must not make set-id files.
    pub forbids_set_id: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Identity {
    /// An unprivileged user.
    User { id: u32, home: String },
    /// Root of the user namespace that this descriptor refers to, or else of the helper's own.
    Root { namespace: Option<i32> },
}

/// From the host to the helper.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Sent once after boot: sets up name resolution and the trusted roots. It says nothing about the sandbox, since a
    /// snapshot that other sandboxes start from may follow. Like `Start`, it goes only to this release's helper.
    SetUp(Trust),
    /// Follows `SetUp`: gives the guest its identity, and starts the sandbox's command unless that is empty.
    Start { hostname: String, unix_millis: u64, entropy: [u8; 32], program: Program },
    /// Connects to a port on the guest's loopback. After the reply, the connection carries that port's raw bytes.
    Relay { port: u16 },
    /// Runs a job. After the reply, frames carry the job's standard streams and then its exit status.
    Exec { job: Box<Job>, env: BTreeMap<String, String> },
    /// Writes the trusted roots in an `external` guest, which gets no `SetUp`.
    Trust(Trust),
    /// Sets the clock of a VM that has been paused, and thaws its programs if they are frozen.
    SetClock { unix_millis: u64 },
    /// Sent to a VM that has been restored from saved memory into a new slot. The helper reseeds the kernel's random
    /// number generator, sets the clock and host name, resets the VM's old connections, and thaws its programs.
    Renew {
        hostname: String,
        unix_millis: u64,
        entropy: [u8; 32],
        /// Since version 2. Whether the VM was made from a snapshot, and so needs a `boot_id` of its own.
        #[serde(default)]
        is_copy: bool,
    },
    /// Since version 2. Freezes a VM's programs before its memory is saved. Closing the connection thaws them. A TCP
    /// reset does not, because that is what a restored copy of the VM sees, and the copy must wait for `Renew`.
    Freeze {
        /// Whether to flush the disk too. The helper flushes even if the programs cannot be frozen.
        sync: bool,
    },
    /// Since version 2. Mounts a FUSE file system in a VM, and asks for [`Reply::Mounted`]. After the reply, the
    /// connection carries [`fuse`] messages.
    Mount { path: String, is_file: bool, read_only: bool, user: Option<String> },
    /// Asks for [`Reply::Listening`].
    ListPorts,
    /// Terminates every process and flushes the disk. A helper of version 1 does not kill processes that ignore
    /// SIGTERM.
    Shutdown,
}

/// The root certificates that a guest's programs should trust.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trust {
    /// All roots, in PEM.
    pub bundle: String,
    /// The same roots as a Java key store, in base64.
    pub java_store: String,
    #[serde(default)]
    pub gateway_root: Option<GatewayRoot>,
}

/// The gateway's root certificate alone, to add to trust stores that already hold other roots.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GatewayRoot {
    pub pem: String,
    /// The file name by which OpenSSL looks the certificate up in a folder of roots.
    pub hashed_name: String,
    pub chromium_policy: String,
    /// An NSS `cert9.db` that trusts the certificate, in base64.
    pub nss_database: String,
    #[serde(default)]
    pub known_hosts: String,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Since version 2, like `cwd`. [`Options`] describes both.
    pub user: Option<String>,
    pub cwd: Option<String>,
}

/// From the helper to the host, once for each [`Request`].
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// The TCP ports on which the guest's programs listen.
    Listening(Vec<u16>),
    /// The ids of the user that the request named, who should appear to own the files.
    Mounted {
        uid: u32,
        gid: u32,
    },
    /// Answers [`Request::Relay`] if nothing listens on the port.
    Refused,
    Failed(String),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    Request(Request),
    Reply(Reply),
    /// To a job. An empty payload means end of file.
    Stdin(Vec<u8>),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// The job's exit status, as a shell reports it: 128 plus the signal's number if a signal killed the job.
    Exit(u8),
    /// From the host, when the job's terminal has changed size.
    Resize(WindowSize),
    /// Since version 2. The host sends its versions, and the helper replies with its own.
    Hello(Versions),
    /// Since version 2. The last frame of an operation on files or processes that has failed.
    Failure(Failure),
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
            Self::Failure(failure) => (8, &serde_json::to_vec(failure).expect("a failure is plain data")),
        };
        let length = u32::try_from(payload.len()).unwrap_or(u32::MAX);
        [&[kind][..], &length.to_be_bytes(), payload].concat()
    }

    /// Reads exactly one frame, without buffering, since raw bytes may follow it.
    pub fn read(source: &mut impl Read, limit: usize) -> io::Result<Self> {
        let mut header = [0; 5];
        source.read_exact(&mut header)?;
        let mut payload = payload_buffer(header, limit)?;
        source.read_exact(&mut payload)?;
        Self::decode(header[0], payload)
    }

    /// Reads exactly one frame of at most [`MAX_FROM_GUEST`] bytes, without buffering, since raw bytes may follow it.
    #[cfg(feature = "async")]
    pub async fn from_guest(source: &mut (impl tokio::io::AsyncRead + Unpin)) -> io::Result<Self> {
        use tokio::io::AsyncReadExt;

        let mut header = [0; 5];
        source.read_exact(&mut header).await?;
        let mut payload = payload_buffer(header, MAX_FROM_GUEST)?;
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
            (8, json) => serde_json::from_slice(json).map(Self::Failure).map_err(|_| malformed()),
            _ => Err(malformed()),
        }
    }
}

#[cfg(feature = "async")]
impl Request {
    /// Sends this request to the helper and reads the reply. The caller must set a timeout.
    pub async fn ask(self, helper: &mut tokio::net::TcpStream) -> io::Result<Reply> {
        tokio::io::AsyncWriteExt::write_all(helper, &Frame::Request(self).encode()).await?;
        match Frame::from_guest(helper).await? {
            Frame::Reply(Reply::Failed(reason)) => Ok(Reply::Failed(printable(&reason))),
            Frame::Reply(reply) => Ok(reply),
            _ => Err(malformed()),
        }
    }
}

/// Makes text from a guest safe for a terminal or a log: one short line, with no control characters.
pub fn printable(text: &str) -> String {
    let start = text.trim().chars().take(600);
    start.map(|character| if character.is_control() { ' ' } else { character }).collect()
}

fn payload_buffer([_, length @ ..]: [u8; 5], limit: usize) -> io::Result<Vec<u8>> {
    let length = u32::from_be_bytes(length) as usize;
    if length > limit { Err(malformed()) } else { Ok(vec![0; length]) }
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a frame of the helper's protocol is malformed")
}

#[cfg(any(test, fuzzing))]
pub mod invariants {
    use super::*;

    /// Reading a frame consumes exactly its declared length, and a frame survives encoding and decoding.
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
    fn frames_round_trip_and_leave_later_bytes_unread() {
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
    fn the_newest_shared_version_is_chosen() {
        for (oldest, newest, shared) in [(1, 1, Some(1)), (2, 9, Some(2)), (3, 9, None), (2, 1, None)] {
            assert_eq!(Versions { oldest: 1, newest: 2 }.shared_with(Versions { oldest, newest }), shared);
        }
    }

    #[test]
    fn an_oversized_length_is_refused_before_allocating() {
        let error = Frame::read(&mut &[3, 255, 255, 255, 255][..], MAX_FROM_GUEST).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn control_characters_from_a_guest_are_removed() {
        assert_eq!(printable("a\x1b[2J\nb\n"), "a [2J b");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn any_frame_consumes_its_declared_length_and_round_trips(
            frames in vec((0..10_u8, r#"(?s).{0,4}|"Done"|"Shutdown"|\{"Failed":".{0,4}"\}"#, 0..8_u8), 0..4),
        ) {
            let frame = |(kind, payload, overstate_if_zero): &(u8, String, u8)| {
                let claimed = payload.len() as u32 + u32::from(*overstate_if_zero == 0);
                [&[*kind][..], &claimed.to_be_bytes(), payload.as_bytes()].concat()
            };
            invariants::check(&frames.iter().flat_map(frame).collect::<Vec<_>>());
        }
    }
}
