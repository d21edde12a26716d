//! Copies bytes both ways without parsing them. The side that sent last shows whether a reply is pending, and a
//! pending reply keeps the sandbox awake.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use porthole_cluster::{Activity, ActivityGuard};
use porthole_config::lifecycle::ActivityKind;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::chunk::next_chunk;
use super::disconnect_monitor::MonitoredClient;

/// How long a pending reply keeps the sandbox awake, since some messages never get a reply. A guest has longer than
/// an upstream: a paused guest cannot reply, whereas an upstream's late reply wakes the guest.
const GUEST_REPLY_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const UPSTREAM_REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(15);
/// For this long after a connection opens, data from a TLS server may be only session tickets and settings, and not
/// the reply to the guest's first request.
const TLS_PREAMBLE: Duration = Duration::from_secs(1);

/// The guest's peer on a spliced connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Remote {
    Visitor,
    Upstream,
    TlsUpstream,
}

/// Copies between a guest and its peer until both directions end, and reports the traffic as the sandbox's activity.
pub(crate) async fn splice(
    guest: impl AsyncRead + AsyncWrite + Unpin,
    remote: impl AsyncRead + AsyncWrite + Unpin,
    kind: Remote,
    activity: Arc<Activity>,
) -> io::Result<()> {
    let tracker =
        ActivityTracker { kind, activity, started: Instant::now(), pending_reply: Mutex::default() };
    match kind {
        Remote::Visitor => tracker.run(MonitoredClient::new(remote), guest).await,
        Remote::Upstream | Remote::TlsUpstream => tracker.run(MonitoredClient::new(guest), remote).await,
    }
}

/// Copies between a server and a client until both directions end, and reports no activity.
pub(crate) async fn splice_untracked(
    server: impl AsyncRead + AsyncWrite,
    client: impl AsyncRead + AsyncWrite + Unpin,
) -> io::Result<()> {
    copy_bidirectional(MonitoredClient::new(client), server, |_| {}, |_| {}).await
}

async fn copy_bidirectional(
    client: MonitoredClient<impl AsyncRead + AsyncWrite + Unpin>,
    server: impl AsyncRead + AsyncWrite,
    on_client_data: impl Fn(&[u8]),
    on_server_data: impl Fn(&[u8]),
) -> io::Result<()> {
    let (from_server, to_server) = tokio::io::split(server);
    let both_ways = async {
        tokio::try_join!(copy(&client, to_server, on_client_data), copy(from_server, &client, on_server_data))
    };
    let disconnect = async {
        loop {
            client.stalled().await?;
        }
    };
    tokio::select! {
        biased;
        ended = both_ways => ended.map(drop),
        disconnected = disconnect => disconnected,
    }
}

/// Copies one direction. `on_data` sees each chunk, and then an empty chunk at EOF or after a read error.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    on_data: impl Fn(&[u8]),
) -> io::Result<()> {
    loop {
        let chunk = next_chunk(&mut from).await.inspect_err(|_| on_data(&[]))?;
        on_data(&chunk);
        if chunk.is_empty() {
            return to.shutdown().await;
        }
        to.write_all(&chunk).await?;
        to.flush().await?;
    }
}

/// Turns the traffic of one spliced connection into the sandbox's activity.
struct ActivityTracker {
    kind: Remote,
    activity: Arc<Activity>,
    started: Instant,
    pending_reply: Mutex<Option<PendingReply>>,
}

/// The client has sent data, and the server has not replied yet.
struct PendingReply {
    since: Instant,
    /// Keeps the sandbox awake until the reply times out.
    guard: Option<ActivityGuard>,
    /// Whether data has come during [`TLS_PREAMBLE`], which may or may not have been the reply.
    may_have_arrived: bool,
}

impl ActivityTracker {
    async fn run(
        &self,
        client: MonitoredClient<impl AsyncRead + AsyncWrite + Unpin>,
        server: impl AsyncRead + AsyncWrite,
    ) -> io::Result<()> {
        let on_data = |is_client: bool| {
            move |bytes: &[u8]| match is_client == (self.kind == Remote::Visitor) {
                true => self.on_remote_data(bytes),
                false => self.on_guest_data(bytes),
            }
        };
        tokio::select! {
            biased;
            ended = copy_bidirectional(client, server, on_data(true), on_data(false)) => ended,
            never = self.expire_pending_reply() => never,
        }
    }

    fn on_guest_data(&self, bytes: &[u8]) {
        match self.kind {
            _ if bytes.is_empty() => {}
            Remote::Visitor => {
                self.activity.mark(ActivityKind::Stream);
                self.pending_reply.lock().take();
            }
            Remote::Upstream | Remote::TlsUpstream => {
                self.activity.mark(ActivityKind::Outbound);
                self.expect_reply(ActivityKind::Waiting);
            }
        }
    }

    fn on_remote_data(&self, bytes: &[u8]) {
        let is_close = bytes.is_empty() || (self.kind == Remote::TlsUpstream && may_be_tls_alert(bytes));
        match self.kind {
            Remote::Visitor if is_close => {}
            Remote::Visitor => {
                self.activity.mark_and_wake(ActivityKind::Stream);
                self.expect_reply(ActivityKind::Request);
            }
            Remote::TlsUpstream if !is_close && self.started.elapsed() < TLS_PREAMBLE => {
                self.pending_reply.lock().iter_mut().for_each(|reply| reply.may_have_arrived = true);
                self.activity.mark_and_wake(ActivityKind::Outbound);
            }
            // The close of an idle connection does not wake the guest, which will see the close at its next wake.
            Remote::Upstream | Remote::TlsUpstream => {
                if self.pending_reply.lock().take().is_some_and(|reply| !reply.may_have_arrived) || !is_close
                {
                    self.activity.mark_and_wake(ActivityKind::Outbound);
                }
            }
        }
    }

    fn expect_reply(&self, kind: ActivityKind) {
        let (since, guard) = (Instant::now(), Some(self.activity.hold(kind)));
        *self.pending_reply.lock() = Some(PendingReply { since, guard, may_have_arrived: false });
    }

    async fn expire_pending_reply(&self) -> ! {
        let timeout = if self.kind == Remote::Visitor { GUEST_REPLY_TIMEOUT } else { UPSTREAM_REPLY_TIMEOUT };
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            if let Some(PendingReply { since, guard, .. }) = &mut *self.pending_reply.lock() {
                guard.take_if(|_| since.elapsed() >= timeout);
            }
        }
    }
}

/// TLS 1.3 encrypts an alert as application data, so only the record's length gives the alert away.
fn may_be_tls_alert(bytes: &[u8]) -> bool {
    matches!((bytes, bytes.len()), ([21, 3, 3, ..], ..=85) | ([23, 3, 3, 0, 19, ..], 24))
}
