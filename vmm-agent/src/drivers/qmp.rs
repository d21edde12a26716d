//! A client for QMP, the QEMU Machine Protocol. QEMU may be compromised, so replies are bounded in size and
//! time.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use crate::error::{Context, Result, bail, ensure, with_timeout};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: u64 = 256 * 1024;
/// The timeout of a migration or block job, whose duration depends on the size of the memory or disk.
const LONG_TIMEOUT: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(1);

/// A QMP connection. QEMU serves only one connection at a time.
pub(crate) struct Monitor {
    stream: BufReader<UnixStream>,
    /// Distinguishes the current command's reply from a late reply to an earlier command.
    last_id: u64,
}

impl Monitor {
    pub(super) async fn open(stream: UnixStream) -> Result<Self> {
        let mut monitor = Self { stream: BufReader::new(stream), last_id: 0 };
        monitor.run("qmp_capabilities").await?;
        Ok(monitor)
    }

    pub(super) async fn run(&mut self, command: &str) -> Result<Value> {
        self.execute(command, json!({})).await
    }

    pub(super) async fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.exchange(command, arguments, None).await
    }

    /// Passes a descriptor to QEMU, which later commands refer to by `name`.
    pub(super) async fn pass(&mut self, name: &str, descriptor: BorrowedFd<'_>) -> Result<()> {
        self.exchange("getfd", json!({ "fdname": name }), Some(descriptor)).await.map(drop)
    }

    /// Repeats a query until `conclude` returns `Some` for its reply.
    pub(super) async fn until(
        &mut self,
        query: &str,
        conclude: impl Fn(&Value) -> Option<Result<()>>,
    ) -> Result<()> {
        let poll = async {
            loop {
                match conclude(&self.run(query).await?) {
                    Some(outcome) => return outcome,
                    None => sleep(POLL).await,
                }
            }
        };
        timeout(LONG_TIMEOUT, poll).await.context("QEMU took too long")?
    }

    async fn exchange(
        &mut self,
        command: &str,
        arguments: Value,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<Value> {
        self.last_id += 1;
        let message = json!({ "execute": command, "arguments": arguments, "id": self.last_id }).to_string();
        let exchange = async {
            self.send(message.as_bytes(), descriptor.as_slice()).await?;
            self.receive().await
        };
        let reply = with_timeout(TIMEOUT, exchange).await;
        reply.with_context(|| format!("QEMU did not carry out `{command}`"))
    }

    async fn send(&mut self, message: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let stream = self.stream.get_mut();
        let write = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !descriptors.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(descriptors));
            }
            Ok(rustix::net::sendmsg(&*stream, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL)?)
        };
        let sent = stream.async_io(Interest::WRITABLE, write).await?;
        Ok(stream.write_all(&message[sent..]).await?)
    }

    async fn receive(&mut self) -> Result<Value> {
        let mut bounded = (&mut self.stream).take(MAX_REPLY_BYTES);
        loop {
            let mut line = String::new();
            ensure!(bounded.read_line(&mut line).await? > 0, "it hung up");
            let mut message: Value = serde_json::from_str(&line)?;
            match message["error"]["desc"].as_str() {
                _ if message["id"] != self.last_id => {}
                Some(reason) => bail!("{}", porthole_wire::helper::printable(reason)),
                None => return Ok(message["return"].take()),
            }
        }
    }
}
