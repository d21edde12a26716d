//! Flow control for the data that an SSH client sends.
//!
//! russh reopens a channel's window as soon as data arrives. The only backpressure is to stop reading from russh,
//! which stalls the connection in both directions. A program such as `cat` would then deadlock: it cannot write, so
//! it never reads. The limit on queued input is therefore raised, up to a bound, while any output is waiting.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};

pub(crate) const BUFFER_BYTES: usize = 8 << 10;
const NORMAL_LIMIT_BYTES: usize = 256 << 10;
/// Below this, one more message is read after each output, because a stalled russh sends its queue only then.
const FLUSH_LIMIT_BYTES: usize = 4 << 20;
const MAX_LIMIT_BYTES: usize = 32 << 20;
/// The overhead that is counted for each queued message, so that empty messages are bounded too.
const BYTES_PER_MESSAGE: usize = 256;

/// Tracks the queued input and the waiting output of all of one connection's channels.
#[derive(Default)]
pub(crate) struct FlowControl {
    load: watch::Sender<Load>,
    /// Counts the input above the normal limit, with that of other connections. A channel that exceeds it ends.
    budget: Option<Arc<Semaphore>>,
}

#[derive(Default)]
struct Load {
    queued_bytes: usize,
    waiting_outputs: usize,
    /// Whether output has been handed to russh since the last message was read.
    needs_flush: bool,
}

/// Counts towards the connection's [`Load`] until dropped.
pub(crate) struct LoadGuard<'a> {
    total: &'a watch::Sender<Load>,
    part: Load,
    _permit: Option<OwnedSemaphorePermit>,
}

pub(crate) type Inbox<'a> = mpsc::UnboundedReceiver<(ChannelMsg, LoadGuard<'a>)>;

impl FlowControl {
    pub(crate) fn with_budget(budget: Arc<Semaphore>) -> Self {
        Self { budget: Some(budget), ..Self::default() }
    }

    /// Returns a queue of the channel's messages, and a future that fills the queue while it is polled.
    pub(crate) fn inbox(
        &self,
        mut channel: ChannelReadHalf,
    ) -> (Inbox<'_>, impl Future<Output = Infallible>) {
        let (queue, inbox) = mpsc::unbounded_channel();
        let fill = async move {
            let mut load = self.load.subscribe();
            let has_room = |load: &Load| match load.waiting_outputs {
                0 if load.needs_flush => load.queued_bytes < FLUSH_LIMIT_BYTES,
                0 => load.queued_bytes < NORMAL_LIMIT_BYTES,
                _ => load.queued_bytes < MAX_LIMIT_BYTES,
            };
            while load.wait_for(has_room).await.is_ok()
                && let Some(message) = channel.wait().await
            {
                self.load.send_if_modified(|load| std::mem::take(&mut load.needs_flush));
                if let Some(size) = size_if_wanted(&message) {
                    let load = Load { queued_bytes: BYTES_PER_MESSAGE + size, ..Load::default() };
                    let budget =
                        self.budget.clone().filter(|_| self.load.borrow().queued_bytes >= NORMAL_LIMIT_BYTES);
                    let permit = budget.map(|budget| budget.try_acquire_many_owned(load.queued_bytes as u32));
                    let Ok(permit) = permit.transpose() else { break };
                    let _ = queue.send((message, self.add(load, permit)));
                }
            }
            drop(queue);
            std::future::pending().await
        };
        (inbox, fill)
    }

    /// Counts `sending` as waiting output until it completes. All output to the client must go through this method.
    pub(crate) async fn send<T>(&self, sending: impl Future<Output = T>) -> T {
        let _load = self.add(Load { waiting_outputs: 1, ..Load::default() }, None);
        let sent = sending.await;
        self.load.send_modify(|load| load.needs_flush = true);
        sent
    }

    /// Copies between a channel and a stream, and closes the channel when both directions have ended.
    pub(crate) async fn join(&self, channel: Channel<Msg>, stream: DuplexStream) {
        let ((input, output), (mut reader, mut writer)) = (channel.split(), tokio::io::split(stream));
        let (mut inbox, fill) = self.inbox(input);
        let from_client = async {
            loop {
                match inbox.recv().await? {
                    (ChannelMsg::Data { data }, _load) => writer.write_all(&data).await.ok()?,
                    (ChannelMsg::Eof, _) => return writer.shutdown().await.ok(),
                    (ChannelMsg::Close, _) => return None,
                    _ => {}
                }
            }
        };
        let to_client = async {
            let mut buffer = vec![0; BUFFER_BYTES];
            while let length @ 1.. = reader.read(&mut buffer).await.ok()? {
                self.send(output.data_bytes(Bytes::copy_from_slice(&buffer[..length]))).await.ok()?;
            }
            self.send(output.eof()).await.ok()
        };
        tokio::select! {
            _ = async { tokio::try_join!(async { from_client.await.ok_or(()) }, async { to_client.await.ok_or(()) }) } => {}
            never = fill => match never {},
        }
        let _ = self.send(output.close()).await;
    }

    fn add(&self, part: Load, permit: Option<OwnedSemaphorePermit>) -> LoadGuard<'_> {
        self.load.send_modify(|load| {
            load.queued_bytes += part.queued_bytes;
            load.waiting_outputs += part.waiting_outputs;
        });
        LoadGuard { total: &self.load, part, _permit: permit }
    }
}

impl Drop for LoadGuard<'_> {
    fn drop(&mut self) {
        self.total.send_modify(|load| {
            load.queued_bytes -= self.part.queued_bytes;
            load.waiting_outputs -= self.part.waiting_outputs;
        });
    }
}

fn size_if_wanted(message: &ChannelMsg) -> Option<usize> {
    match message {
        ChannelMsg::Data { data } => Some(data.len()),
        ChannelMsg::Exec { command, .. } => Some(command.len()),
        ChannelMsg::RequestPty { term: text, .. } | ChannelMsg::RequestSubsystem { name: text, .. } => {
            Some(text.len())
        }
        ChannelMsg::SetEnv { variable_name, variable_value, .. } => {
            Some(variable_name.len() + variable_value.len())
        }
        ChannelMsg::RequestShell { .. }
        | ChannelMsg::WindowChange { .. }
        | ChannelMsg::Eof
        | ChannelMsg::Close => Some(0),
        _ => None,
    }
}
