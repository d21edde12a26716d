//! One job's connection to a guest's helper. Everything that arrives on it is untrusted.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use jiff::Timestamp;
use porthole_cluster::{Activity, ActivityGuard, Connection};
use porthole_config::ScopedName;
use porthole_config::lifecycle::ActivityKind;
use porthole_wire::helper::{Failure, FailureKind, Frame, Job, printable};
use porthole_wire::host::{Refusal, Request};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncWriteExt, BufReader, ReadHalf, WriteHalf};

use crate::error::{Error, Result};
use crate::leader::Leader;

const MAX_STDIN_FRAME: usize = 256 * 1024;
/// Above a full page of a listing whose names all have the greatest length.
const MAX_ANSWER_BYTES: usize = 32 << 20;

type GuestExit = Shared<BoxFuture<'static, ()>>;

/// The job ends when both halves have been dropped, or [`ToGuest::hang_up`] is called.
pub(crate) async fn start(leader: &Leader, name: ScopedName, job: Job) -> Result<(FromGuest, ToGuest)> {
    let row = leader.created_sandbox(name).await?;
    let started = leader.hosts.with_client(&row, |client, id| {
        let (activity, job) = (client.activity(&id), job.clone());
        async move {
            Ok((
                activity.hold(ActivityKind::Exec),
                client.dial(&id, Request::Run(job.into())).await?,
                activity,
            ))
        }
    });
    let (awake, helper, activity) = started.await?;
    let ((reader, writer), exit) =
        (tokio::io::split(helper), leader.hosts.guest_exit(row.id).boxed().shared());
    let from_guest = FromGuest { reader: BufReader::new(reader), exit: exit.clone(), _awake: awake };
    Ok((from_guest, ToGuest { writer, exit, activity }))
}

pub(crate) struct FromGuest {
    reader: BufReader<ReadHalf<Connection>>,
    pub(super) exit: GuestExit,
    _awake: ActivityGuard,
}

impl FromGuest {
    /// An operation's failure becomes an error.
    pub(crate) async fn next_frame(&mut self) -> Result<Frame> {
        tokio::select! {
            biased;
            frame = Frame::from_guest(&mut self.reader) => match frame {
                Ok(Frame::Failure(failure)) => Err(error_of(failure)),
                frame => frame.map_err(|_| cut_off()),
            },
            () = self.exit.clone() => Err(cut_off()),
        }
    }

    /// The next part of an operation's output, or `None` after a complete output.
    pub(crate) async fn next_output(&mut self) -> Result<Option<Vec<u8>>> {
        match self.next_frame().await? {
            Frame::Stdout(bytes) => Ok(Some(bytes)),
            Frame::Exit(0) => Ok(None),
            Frame::Stderr(bytes) => Err(Refusal::Failed(printable(&String::from_utf8_lossy(&bytes))).into()),
            _ => Err(malformed()),
        }
    }

    /// Reads an operation's whole output, as JSON.
    pub(crate) async fn answer<T: DeserializeOwned>(self) -> Result<T> {
        self.answer_within(MAX_ANSWER_BYTES).await
    }

    pub(crate) async fn answer_within<T: DeserializeOwned>(mut self, max_bytes: usize) -> Result<T> {
        let mut json = Vec::new();
        while let Some(bytes) = self.next_output().await? {
            json.extend(bytes);
            if json.len() > max_bytes {
                return Err(malformed());
            }
        }
        parse(&json)
    }
}

pub(crate) struct ToGuest {
    writer: WriteHalf<Connection>,
    exit: GuestExit,
    activity: Arc<Activity>,
}

impl ToGuest {
    pub(crate) async fn send(&mut self, frame: Frame) -> Result<()> {
        self.activity.mark_and_wake(ActivityKind::Exec);
        let bytes = frame.encode();
        tokio::select! {
            biased;
            written = self.writer.write_all(&bytes) => written.map_err(|_| cut_off()),
            () = self.exit.clone() => Err(cut_off()),
        }
    }

    pub(crate) async fn send_input(&mut self, bytes: &[u8]) -> Result<()> {
        for part in bytes.chunks(MAX_STDIN_FRAME) {
            self.send(Frame::Stdin(part.into())).await?;
        }
        Ok(())
    }

    pub(crate) async fn end_input(&mut self) -> Result<()> {
        self.send(Frame::Stdin(Vec::new())).await
    }

    /// Kills a program in the foreground, so that it cannot mistake truncated input for complete input.
    pub(crate) async fn hang_up(mut self) {
        let _ = self.writer.shutdown().await;
    }
}

pub(crate) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|_| malformed())
}

/// A time that no timestamp can hold becomes the epoch.
pub(crate) fn timestamp(unix_millis: i64) -> Timestamp {
    Timestamp::from_millisecond(unix_millis).unwrap_or_default()
}

pub(crate) fn malformed() -> Error {
    Refusal::Failed("the guest's helper sent a malformed answer".into()).into()
}

fn cut_off() -> Error {
    Refusal::Failed("the connection to the guest was cut off: the sandbox has stopped or moved".into()).into()
}

fn error_of(Failure { kind, message }: Failure) -> Error {
    let message = printable(&message);
    match kind {
        FailureKind::NotFound => Error::NotFound(message),
        FailureKind::Invalid => Error::Invalid(message),
        FailureKind::Conflict => Error::Conflict(message),
        FailureKind::DiskFull => Refusal::DiskFull(message).into(),
        FailureKind::Other => Refusal::Failed(message).into(),
    }
}
