//! Typed message channels between roles. On one machine a channel is a Unix socket, and a message can carry file
//! descriptors. Between machines it runs over any byte stream, without descriptors.
//!
//! A frame is the length of its JSON (4 bytes, big-endian), the number of its descriptors (1 byte), and the JSON. A
//! channel keeps the protocol [`Version`] with which it was opened.

use std::collections::VecDeque;
use std::fs::{self, Permissions};
use std::io::{self, IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::select_all;
use porthole_config::settings::UidBlock;
use porthole_wire::{Role, Version, Versions};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use crate::drain::Work;
use crate::{StateDir, drain, log_incompatible};

const HEADER_BYTES: usize = 5;
const MAX_DESCRIPTORS: usize = 8;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));
const QUEUED_FRAMES: usize = 1024;
const READ_SIZE: usize = 16 * 1024;
/// The size limit of a message from the connecting role, whose largest message is a log batch.
pub const MAX_FROM_CALLER: usize = 32 << 20;
/// The size limit of a message from the listening role, which may send a whole snapshot of the watch stream.
pub const MAX_FROM_LISTENER: usize = 1 << 30;
const RETRY_BACKOFF: Duration = Duration::from_millis(25);

/// The channel is closed, or cannot take the message.
#[derive(Debug, thiserror::Error)]
#[error("the other role has closed the channel")]
pub struct Closed;

/// A role's listening sockets, one for each protocol version. They are bound before the role drops its privileges.
pub struct Listener {
    sockets: Vec<(Version, std::os::unix::net::UnixListener)>,
    uids: UidBlock,
}

/// An accepted connection from another role.
pub struct Caller {
    pub role: Role,
    pub pid: u32,
    version: Version,
    stream: UnixStream,
}

impl Listener {
    /// The process must hold `role`'s lock file, so that any existing socket is stale and can be removed.
    pub fn bind(role: Role, uids: UidBlock) -> io::Result<Self> {
        for version in StateDir::socket_versions(role) {
            let _ = fs::remove_file(StateDir::socket(role, version));
        }
        // The newest version is bound first, which `connect_up_to` relies on.
        let bind = |version| {
            let path = StateDir::socket(role, version);
            let socket = std::os::unix::net::UnixListener::bind(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o666))?;
            socket.set_nonblocking(true).map(|()| (version, socket))
        };
        Ok(Self { sockets: Version::NEWEST.and_older().map(bind).collect::<io::Result<_>>()?, uids })
    }

    /// Accepts connections and passes each to `serve`. A caller's role comes from its peer credentials, which it cannot
    /// forge.
    pub async fn serve(&self, mut serve: impl FnMut(Caller)) -> io::Result<()> {
        let sockets = self.sockets.iter().map(|(_, socket)| UnixListener::from_std(socket.try_clone()?));
        let sockets = sockets.collect::<io::Result<Vec<_>>>()?;
        loop {
            let (accepted, index, _) =
                select_all(sockets.iter().map(|socket| Box::pin(socket.accept()))).await;
            let (version, _) = self.sockets[index];
            match accepted.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream))) {
                Ok((peer, stream)) => {
                    let (uid, pid) = (peer.uid(), peer.pid().unwrap_or(0).unsigned_abs());
                    match crate::users::role_of_process(uid, pid, self.uids) {
                        Some(role) => serve(Caller { role, pid, version, stream }),
                        None => tracing::warn!(uid, "refused a connection from a process that is not a role"),
                    }
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection from a role");
                    tokio::time::sleep(RETRY_BACKOFF).await;
                }
            }
        }
    }
}

impl Caller {
    pub fn split<Out, In>(self) -> (Sender<Out>, Receiver<In>) {
        split(self.stream, self.version, MAX_FROM_CALLER)
    }
}

/// Connects to `role` on this machine, retrying until it listens.
pub async fn connect<Out, In>(role: Role) -> (Sender<Out>, Receiver<In>) {
    loop {
        match try_connect(role).await {
            Ok(channel) => return channel,
            Err(_) => tokio::time::sleep(RETRY_BACKOFF).await,
        }
    }
}

pub async fn try_connect<Out, In>(role: Role) -> io::Result<(Sender<Out>, Receiver<In>)> {
    connect_up_to(role, Version::NEWEST).await
}

/// Makes one attempt to connect to `role`, in the newest version that it offers up to `newest`.
pub async fn connect_up_to<Out, In>(role: Role, newest: Version) -> io::Result<(Sender<Out>, Receiver<In>)> {
    let connect = async |newest: Version, stop_at: Option<Version>| {
        for version in newest.and_older().take_while(|version| Some(*version) != stop_at) {
            if let Ok(stream) = UnixStream::connect(StateDir::socket(role, version)).await {
                return Some((stream, version));
            }
        }
        None
    };
    let Some(found) = connect(newest, None).await else {
        let versions = StateDir::socket_versions(role).into_iter();
        if let Some((oldest, newest)) = versions.clone().min().zip(versions.max())
            && let Err(incompatible) =
                (Versions { oldest, newest }).negotiate(format_args!("the {role} role"))
        {
            log_incompatible(&incompatible);
        }
        return Err(io::ErrorKind::ConnectionRefused.into());
    };
    // A role that is starting may have bound all its sockets just after the newer versions were tried, so try those
    // again.
    let (stream, version) = connect(newest, Some(found.1)).await.unwrap_or(found);
    Ok(split(stream, version, MAX_FROM_LISTENER))
}

/// Runs a channel over a byte stream to another machine. `limit` is the size limit of a received message.
pub fn over<Out, In>(
    mut stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    version: Version,
    limit: usize,
) -> io::Result<(Sender<Out>, Receiver<In>)> {
    let (ours, mut theirs) = UnixStream::pair()?;
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut stream, &mut theirs).await });
    Ok(split(ours, version, limit))
}

/// A short backoff, so that a role whose connections keep failing does not spin.
pub async fn reconnect_backoff() {
    tokio::time::sleep(RETRY_BACKOFF).await;
}

fn split<Out, In>(stream: UnixStream, version: Version, limit: usize) -> (Sender<Out>, Receiver<In>) {
    let stream = Arc::new(stream);
    let (queue, frames) = mpsc::channel(QUEUED_FRAMES);
    tokio::spawn(write_frames(Arc::clone(&stream), frames));
    let sender = Sender { queue, stream: Arc::downgrade(&stream), version, message: PhantomData };
    let (bytes, descriptors) = (Vec::new(), VecDeque::new());
    (sender, Receiver { stream, version, limit, bytes, descriptors, message: PhantomData })
}

/// The sending half of a channel. It queues whole frames for a writer task, so a cancelled send cannot leave half a
/// frame on the socket.
pub struct Sender<T> {
    queue: mpsc::Sender<Frame>,
    stream: Weak<UnixStream>,
    version: Version,
    message: PhantomData<fn(T)>,
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), stream: self.stream.clone(), ..*self }
    }
}

impl<T: Serialize> Sender<T> {
    /// The channel's protocol version. The peer understands no message of a newer version.
    pub fn version(&self) -> Version {
        self.version
    }

    pub async fn send(&self, message: T) -> Result<(), Closed> {
        self.send_with(message, Vec::new()).await
    }

    pub async fn send_with(&self, message: T, descriptors: Vec<OwnedFd>) -> Result<(), Closed> {
        self.queue.send(Frame::new(&message, descriptors)?).await.map_err(|_| Closed)
    }

    /// Closes the channel in both directions. The peer then knows that it may have missed messages.
    pub fn close(&self) {
        if let Some(stream) = self.stream.upgrade() {
            let _ = rustix::net::shutdown(&stream, Shutdown::Both);
        }
    }

    /// Fails instead of waiting if the queue is full, which means that the peer has fallen behind.
    pub fn try_send(&self, message: &T) -> Result<(), Closed> {
        self.queue.try_send(Frame::new(message, Vec::new())?).map_err(|_| Closed)
    }
}

struct Frame {
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
    /// Keeps a draining process alive until the frame is written.
    _unsent: Work,
}

impl Frame {
    fn new(message: &impl Serialize, descriptors: Vec<OwnedFd>) -> Result<Self, Closed> {
        let mut bytes = vec![0; HEADER_BYTES];
        serde_json::to_writer(&mut bytes, message).map_err(|_| Closed)?;
        let length = u32::try_from(bytes.len() - HEADER_BYTES).map_err(|_| Closed)?;
        bytes[..4].copy_from_slice(&length.to_be_bytes());
        bytes[4] = u8::try_from(descriptors.len()).map_err(|_| Closed)?;
        Ok(Self { bytes, descriptors, _unsent: drain::work() })
    }

    async fn write_to(&self, stream: &UnixStream) -> io::Result<()> {
        let mut rest = &self.bytes[..];
        let mut descriptors: Vec<BorrowedFd<'_>> = self.descriptors.iter().map(AsFd::as_fd).collect();
        while !rest.is_empty() {
            let write = || {
                let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
                let mut control = SendAncillaryBuffer::new(&mut space);
                if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&descriptors)) {
                    return Err(io::Error::other("too many descriptors for one message"));
                }
                Ok(rustix::net::sendmsg(stream, &[IoSlice::new(rest)], &mut control, SendFlags::NOSIGNAL)?)
            };
            rest = &rest[stream.async_io(Interest::WRITABLE, write).await?..];
            descriptors.clear();
        }
        Ok(())
    }
}

async fn write_frames(stream: Arc<UnixStream>, mut frames: mpsc::Receiver<Frame>) {
    while let Some(frame) = frames.recv().await {
        if frame.write_to(&stream).await.is_err() {
            break;
        }
    }
    let _ = rustix::net::shutdown(&stream, Shutdown::Both);
}

/// The receiving half of a channel. Dropping it closes the channel, as does dropping the last [`Sender`].
pub struct Receiver<T> {
    stream: Arc<UnixStream>,
    version: Version,
    limit: usize,
    bytes: Vec<u8>,
    descriptors: VecDeque<OwnedFd>,
    message: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Receiver<T> {
    /// Returns the next message and its descriptors, or `None` once the peer has closed the channel or sent an invalid
    /// frame. Cancel safe.
    pub async fn receive(&mut self) -> Option<(T, Vec<OwnedFd>)> {
        loop {
            let progress = match take_frame(&mut self.bytes, &mut self.descriptors, self.limit) {
                Ok(Some(message)) => return Some(message),
                Ok(None) => self.read_more().await,
                Err(error) => Err(error),
            };
            match progress {
                Ok(0) => return None,
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return None,
                Err(error) => {
                    tracing::warn!(%error, version = %self.version, "hanging up on another role");
                    return None;
                }
            }
        }
    }

    async fn read_more(&mut self) -> io::Result<usize> {
        let Self { stream, bytes, descriptors, .. } = self;
        let read = || {
            let mut chunk = [0; READ_SIZE];
            let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let buffers = &mut [IoSliceMut::new(&mut chunk)];
            let received = rustix::net::recvmsg(&*stream, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?;
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(passed) = message {
                    descriptors.extend(passed);
                }
            }
            if received.flags.contains(ReturnFlags::CTRUNC) || descriptors.len() > 2 * MAX_DESCRIPTORS {
                return Err(io::Error::other("descriptors were lost or are left over"));
            }
            bytes.extend_from_slice(&chunk[..received.bytes]);
            Ok(received.bytes)
        };
        stream.async_io(Interest::READABLE, read).await
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.stream, Shutdown::Both);
    }
}

fn take_frame<T: DeserializeOwned>(
    bytes: &mut Vec<u8>,
    descriptors: &mut VecDeque<OwnedFd>,
    limit: usize,
) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    let Some(&[length @ .., count]) = bytes.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    let (length, count) = (u32::from_be_bytes(length) as usize, usize::from(count));
    if length > limit {
        return Err(io::Error::other("a message is too long"));
    }
    let Some(json) = bytes.get(HEADER_BYTES..HEADER_BYTES + length) else { return Ok(None) };
    // serde's error is discarded, because it could quote a secret.
    let message = serde_json::from_slice(json)
        .map_err(|_| io::Error::other("a message is not valid in this protocol version"))?;
    if count > descriptors.len() {
        return Err(io::Error::other("a message lacks its descriptors"));
    }
    bytes.drain(..HEADER_BYTES + length);
    bytes.shrink_to(4 * READ_SIZE);
    Ok(Some((message, descriptors.drain(..count).collect())))
}

#[cfg(any(test, fuzzing))]
pub mod invariants {
    use serde_json::value::RawValue;

    use super::*;

    const LIMIT: usize = 1024;

    /// The decoded messages do not depend on how the bytes are split into reads, and at most one frame is buffered.
    pub fn check(bytes: &[u8]) {
        let whole = receive(bytes, usize::MAX);
        assert!([1, 3, 16].into_iter().all(|size| receive(bytes, size) == whole));

        let frame = |json: &String| {
            let message = RawValue::from_string(json.clone()).expect("it was read as JSON");
            Frame::new(&message, Vec::new()).expect("it is short").bytes
        };
        let again: Vec<_> = whole.0.iter().flat_map(frame).collect();
        assert_eq!(receive(&again, usize::MAX), (whole.0, true));
    }

    /// Decodes `bytes` in reads of `size` bytes. Returns the messages, and whether the channel stays open.
    fn receive(bytes: &[u8], size: usize) -> (Vec<String>, bool) {
        let (mut messages, mut buffered) = (Vec::new(), Vec::new());
        for chunk in bytes.chunks(size) {
            buffered.extend(chunk);
            while let Some(taken) =
                take_frame::<Box<RawValue>>(&mut buffered, &mut VecDeque::new(), LIMIT).transpose()
            {
                let Ok((message, _)) = taken else { return (messages, false) };
                messages.push(message.get().into());
            }
            assert!(buffered.len() < HEADER_BYTES + LIMIT);
        }
        (messages, true)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::string::bytes_regex;
    use proptest::test_runner::RngSeed;

    use super::*;

    type End = (Sender<String>, Receiver<String>);

    fn pair(limit: usize) -> (End, End) {
        let (left, right) = UnixStream::pair().unwrap();
        (split(left, Version::NEWEST, limit), split(right, Version::NEWEST, limit))
    }

    #[tokio::test]
    async fn a_descriptor_stays_with_its_message() {
        let ((sender, _other_receiver), (_other_sender, mut receiver)) = pair(1 << 22);
        let (reader, mut writer) = io::pipe().unwrap();
        let long = "x".repeat(1 << 20);
        sender.send("before".into()).await.unwrap();
        sender.send_with(long.clone(), vec![reader.into()]).await.unwrap();
        sender.send("after".into()).await.unwrap();

        assert!(receiver.receive().await.unwrap().1.is_empty());
        let (message, mut descriptors) = receiver.receive().await.unwrap();
        assert_eq!(message, long);
        assert!(receiver.receive().await.unwrap().1.is_empty());

        writer.write_all(b"!").unwrap();
        let mut byte = [0];
        fs::File::from(descriptors.remove(0)).read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"!");
    }

    #[tokio::test]
    async fn a_message_over_the_limit_ends_the_channel() {
        let ((sender, _other_receiver), (_other_sender, mut receiver)) = pair(8);
        sender.send("far too long".into()).await.unwrap();
        assert!(receiver.receive().await.is_none());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn decoding_does_not_depend_on_how_reads_split_the_bytes(
            frames in vec(bytes_regex(
                r#"(?s-u)\x00\x00\x00(\x01\x00[0-9]|\x02\x00\[\]|\x04\x00".."|.[\x00\x01]1)|."#
            ).unwrap(), 0..8),
        ) {
            invariants::check(&frames.concat());
        }
    }
}
