//! Flow control for what an SSH client sends.
//!
//! russh opens a channel's window as soon as data arrives, so the only brake is to take nothing from it,
//! which stops the connection in both directions. A program such as `cat` would then wait for ever to
//! write, and so never read. The brake therefore gives way, up to a bound, while output is waiting.

use std::convert::Infallible;

use bytes::Bytes;
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{mpsc, watch};

pub(super) const BUFFER_BYTES: usize = 8 << 10;
const USUAL_BYTES: usize = 256 << 10;
const MAX_BYTES: usize = 32 << 20;
const BYTES_PER_MESSAGE: usize = 256;

/// Of one connection.
#[derive(Default)]
pub(super) struct Backlog(watch::Sender<Load>);

#[derive(Default)]
struct Load {
    queued_bytes: usize,
    waiting_outputs: usize,
}

/// Part of the load, until it is dropped.
pub(super) struct Share<'a>(&'a Backlog, Load);

pub(super) type Inbox<'a> = mpsc::UnboundedReceiver<(ChannelMsg, Share<'a>)>;

impl Backlog {
    /// The second part fills the first for as long as it is polled.
    pub(super) fn inbox(
        &self,
        mut channel: ChannelReadHalf,
    ) -> (Inbox<'_>, impl Future<Output = Infallible>) {
        let (queue, inbox) = mpsc::unbounded_channel();
        let fill = async move {
            let mut load = self.0.subscribe();
            let has_room = |load: &Load| {
                load.queued_bytes < if load.waiting_outputs > 0 { MAX_BYTES } else { USUAL_BYTES }
            };
            while load.wait_for(has_room).await.is_ok()
                && let Some(message) = channel.wait().await
            {
                if let Some(size) = size_if_wanted(&message) {
                    let load = Load { queued_bytes: BYTES_PER_MESSAGE + size, waiting_outputs: 0 };
                    let _ = queue.send((message, self.add(load)));
                }
            }
            drop(queue);
            std::future::pending().await
        };
        (inbox, fill)
    }

    /// All that is sent to the client goes through here.
    pub(super) async fn send<T>(&self, sending: impl Future<Output = T>) -> T {
        let _share = self.add(Load { queued_bytes: 0, waiting_outputs: 1 });
        sending.await
    }

    /// Passes a channel's bytes to and from a stream, and closes the channel when both have ended.
    pub(super) async fn join(&self, channel: Channel<Msg>, stream: DuplexStream) {
        let ((input, output), (mut reader, mut writer)) = (channel.split(), tokio::io::split(stream));
        let (mut inbox, fill) = self.inbox(input);
        let inward = async {
            loop {
                match inbox.recv().await? {
                    (ChannelMsg::Data { data }, _share) => writer.write_all(&data).await.ok()?,
                    (ChannelMsg::Eof, _) => return writer.shutdown().await.ok(),
                    (ChannelMsg::Close, _) => return None,
                    _ => {}
                }
            }
        };
        let outward = async {
            let mut buffer = vec![0; BUFFER_BYTES];
            while let length @ 1.. = reader.read(&mut buffer).await.ok()? {
                self.send(output.data_bytes(Bytes::copy_from_slice(&buffer[..length]))).await.ok()?;
            }
            self.send(output.eof()).await.ok()
        };
        tokio::select! {
            _ = async { tokio::try_join!(async { inward.await.ok_or(()) }, async { outward.await.ok_or(()) }) } => {}
            never = fill => match never {},
        }
        let _ = self.send(output.close()).await;
    }

    fn add(&self, part: Load) -> Share<'_> {
        self.0.send_modify(|load| {
            load.queued_bytes += part.queued_bytes;
            load.waiting_outputs += part.waiting_outputs;
        });
        Share(self, part)
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|load| {
            load.queued_bytes -= self.1.queued_bytes;
            load.waiting_outputs -= self.1.waiting_outputs;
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
        ChannelMsg::RequestShell { .. }
        | ChannelMsg::WindowChange { .. }
        | ChannelMsg::Eof
        | ChannelMsg::Close => Some(0),
        _ => None,
    }
}
