//! Typed messages, with descriptors beside them, over a Unix socket between two roles. Between machines
//! there are no descriptors.
//!
//! A frame is the length of its JSON (4 bytes, big-endian), the number of its descriptors (1 byte),
//! and the JSON. A channel keeps the [`Version`] with which it was opened.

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
use crate::{StateDir, drain};

const HEADER: usize = 5;
const MAX_DESCRIPTORS: usize = 8;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));
const QUEUED_FRAMES: usize = 1024;
const READ_SIZE: usize = 16 * 1024;
/// The most that a caller sends is a batch for the log. Answers can hold a whole snapshot.
pub const MAX_FROM_CALLER: usize = 32 << 20;
pub const MAX_FROM_LISTENER: usize = 1 << 30;
const RETRY_PAUSE: Duration = Duration::from_millis(25);

/// The other end has hung up.
#[derive(Debug, thiserror::Error)]
#[error("the other role has hung up")]
pub struct Closed;

/// A role's sockets, one for each version. They are bound before the role gives up its privileges.
pub struct Listener {
    sockets: Vec<(Version, std::os::unix::net::UnixListener)>,
    uids: UidBlock,
}

/// A role that has connected.
pub struct Caller {
    pub role: Role,
    pub pid: u32,
    version: Version,
    stream: UnixStream,
}

impl Listener {
    /// The caller holds `role`'s lock, so any socket that is already there is stale.
    pub fn bind(role: Role, uids: UidBlock) -> io::Result<Self> {
        for version in StateDir::socket_versions(role) {
            let _ = fs::remove_file(StateDir::socket(role, version));
        }
        // The newest comes first, which `connect_up_to` relies on.
        let bind = |version| {
            let path = StateDir::socket(role, version);
            let socket = std::os::unix::net::UnixListener::bind(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o666))?;
            socket.set_nonblocking(true).map(|()| (version, socket))
        };
        Ok(Self { sockets: Version::NEWEST.and_older().map(bind).collect::<io::Result<_>>()?, uids })
    }

    /// Hands each caller to `serve`. The kernel, not the caller, says which role it is.
    pub async fn serve(&self, mut serve: impl FnMut(Caller)) -> io::Result<()> {
        let sockets = self.sockets.iter().map(|(_, socket)| UnixListener::from_std(socket.try_clone()?));
        let sockets = sockets.collect::<io::Result<Vec<_>>>()?;
        loop {
            let (accepted, index, _) =
                select_all(sockets.iter().map(|socket| Box::pin(socket.accept()))).await;
            let (version, _) = self.sockets[index];
            match accepted.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream))) {
                Ok((peer, stream)) => {
                    let pid = peer.pid().unwrap_or(0).unsigned_abs();
                    match crate::users::role_of_process(peer.uid(), pid, self.uids) {
                        Some(role) => serve(Caller { role, pid, version, stream }),
                        None => tracing::warn!(uid = peer.uid(), "refused a caller that is no role"),
                    }
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a role");
                    tokio::time::sleep(RETRY_PAUSE).await;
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

/// Connects to `role`, waiting for as long as it is away.
pub async fn connect<Out, In>(role: Role) -> (Sender<Out>, Receiver<In>) {
    loop {
        match try_to_connect(role).await {
            Ok(channel) => return channel,
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}

pub async fn try_to_connect<Out, In>(role: Role) -> io::Result<(Sender<Out>, Receiver<In>)> {
    connect_up_to(role, Version::NEWEST).await
}

/// Connects once, in the newest version that `role` listens for and that is no newer than `newest`.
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
            incompatible.log();
        }
        return Err(io::ErrorKind::ConnectionRefused.into());
    };
    // The role may have bound its sockets just after the newer ones were tried.
    let (stream, version) = connect(newest, Some(found.1)).await.unwrap_or(found);
    Ok(split(stream, version, MAX_FROM_LISTENER))
}

/// A channel to another machine. `limit` is the most bytes that it may send in a message.
pub fn over<Out, In>(
    mut stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    version: Version,
    limit: usize,
) -> io::Result<(Sender<Out>, Receiver<In>)> {
    let (ours, mut theirs) = UnixStream::pair()?;
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut stream, &mut theirs).await });
    Ok(split(ours, version, limit))
}

/// Keeps a role that is refused again and again from spinning.
pub async fn pause_before_reconnecting() {
    tokio::time::sleep(RETRY_PAUSE).await;
}

fn split<Out, In>(stream: UnixStream, version: Version, limit: usize) -> (Sender<Out>, Receiver<In>) {
    let stream = Arc::new(stream);
    let (queue, frames) = mpsc::channel(QUEUED_FRAMES);
    tokio::spawn(write_frames(Arc::clone(&stream), frames));
    let receiver = Receiver {
        stream,
        version,
        limit,
        bytes: Vec::new(),
        descriptors: VecDeque::new(),
        message: PhantomData,
    };
    (Sender { queue, stream: Arc::downgrade(&receiver.stream), version, message: PhantomData }, receiver)
}

/// Queues whole frames, so that a cancelled send cannot leave half of one on the socket.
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
    /// The other end understands no message that is newer than this.
    pub fn version(&self) -> Version {
        self.version
    }

    pub async fn send(&self, message: T) -> Result<(), Closed> {
        self.send_with(message, Vec::new()).await
    }

    pub async fn send_with(&self, message: T, descriptors: Vec<OwnedFd>) -> Result<(), Closed> {
        self.queue.send(Frame::new(&message, descriptors)?).await.map_err(|_| Closed)
    }

    /// Ends the channel for both ends. This is how a role learns that it has missed something.
    pub fn hang_up(&self) {
        if let Some(stream) = self.stream.upgrade() {
            let _ = rustix::net::shutdown(&stream, Shutdown::Both);
        }
    }

    /// Fails, rather than waits, when the other end has fallen behind.
    pub fn try_send(&self, message: &T) -> Result<(), Closed> {
        self.queue.try_send(Frame::new(message, Vec::new())?).map_err(|_| Closed)
    }
}

struct Frame {
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
    _unsent: Work,
}

impl Frame {
    fn new(message: &impl Serialize, descriptors: Vec<OwnedFd>) -> Result<Self, Closed> {
        let mut bytes = vec![0; HEADER];
        serde_json::to_writer(&mut bytes, message).map_err(|_| Closed)?;
        let length = u32::try_from(bytes.len() - HEADER).map_err(|_| Closed)?;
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

/// Dropping it hangs up, and so does dropping the last [`Sender`].
pub struct Receiver<T> {
    stream: Arc<UnixStream>,
    version: Version,
    limit: usize,
    bytes: Vec<u8>,
    descriptors: VecDeque<OwnedFd>,
    message: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Receiver<T> {
    /// The next message, or `None` once the other end has gone or made no sense. Safe to cancel.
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
                Err(error) => {
                    if error.kind() != io::ErrorKind::ConnectionReset {
                        tracing::warn!(%error, version = %self.version, "hanging up on another role");
                    }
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
    let Some(&[length @ .., count]) = bytes.first_chunk::<HEADER>() else { return Ok(None) };
    let (length, count) = (u32::from_be_bytes(length) as usize, usize::from(count));
    if length > limit {
        return Err(io::Error::other("a message is too long"));
    }
    let Some(json) = bytes.get(HEADER..HEADER + length) else { return Ok(None) };
    // serde's message could quote a secret.
    let message = serde_json::from_slice(json)
        .map_err(|_| io::Error::other("a message is not valid in this protocol version"))?;
    if count > descriptors.len() {
        return Err(io::Error::other("a message lacks its descriptors"));
    }
    bytes.drain(..HEADER + length);
    bytes.shrink_to(4 * READ_SIZE);
    Ok(Some((message, descriptors.drain(..count).collect())))
}

#[cfg(any(test, fuzzing))]
pub mod invariants {
    use serde_json::value::RawValue;

    use super::*;

    const LIMIT: usize = 1024;

    /// The same messages come out however the bytes arrive, and no more than one of them is ever kept.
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

    /// The messages, and whether the channel stays open.
    fn receive(bytes: &[u8], size: usize) -> (Vec<String>, bool) {
        let (mut messages, mut kept) = (Vec::new(), Vec::new());
        for chunk in bytes.chunks(size) {
            kept.extend(chunk);
            while let Some(taken) =
                take_frame::<Box<RawValue>>(&mut kept, &mut VecDeque::new(), LIMIT).transpose()
            {
                let Ok((message, _)) = taken else { return (messages, false) };
                messages.push(message.get().into());
            }
            assert!(kept.len() < HEADER + LIMIT);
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
        let ((sender, _open), (_kept, mut receiver)) = pair(1 << 22);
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
        let ((sender, _open), (_kept, mut receiver)) = pair(8);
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
        fn the_same_messages_come_out_however_the_bytes_arrive(
            frames in vec(bytes_regex(
                r#"(?s-u)\x00\x00\x00(\x01\x00[0-9]|\x02\x00\[\]|\x04\x00".."|.[\x00\x01]1)|."#
            ).unwrap(), 0..8),
        ) {
            invariants::check(&frames.concat());
        }
    }
}
