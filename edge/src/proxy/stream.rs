//! Carries bytes whose protocol is not read, and tells from who spoke last whether an answer is due.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use porthole_cluster::{Activity, ActivityGuard};
use porthole_config::lifecycle::Use;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::stall::TunnelClient;

const CHUNK_BYTES: usize = 64 * 1024;

/// Not everything that is said gets an answer. A guest that is paused cannot give one, though, whereas an
/// upstream's would wake it.
const TIMEOUT_FOR_GUEST: Duration = Duration::from_secs(15 * 60);
const TIMEOUT_FOR_UPSTREAM: Duration = Duration::from_secs(60);
const TIMEOUT_CHECK: Duration = Duration::from_secs(15);
/// A TLS server sends tickets and settings after the client's first request, and they are no answer to it.
const TLS_PREAMBLE: Duration = Duration::from_secs(1);

/// Who is at the other end from the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Remote {
    Visitor,
    Upstream,
    TlsUpstream,
}

pub(crate) async fn splice(
    guest: impl AsyncRead + AsyncWrite + Unpin,
    far: impl AsyncRead + AsyncWrite + Unpin,
    who: Remote,
    activity: Arc<Activity>,
) -> io::Result<()> {
    let talk = Talk::new(who, activity);
    match who {
        Remote::Visitor => talk.carry(TunnelClient::new(far), guest).await,
        Remote::Upstream | Remote::TlsUpstream => talk.carry(TunnelClient::new(guest), far).await,
    }
}

/// The same, where nobody need know of it.
pub(crate) async fn join(
    server: impl AsyncRead + AsyncWrite,
    client: impl AsyncRead + AsyncWrite + Unpin,
) -> io::Result<()> {
    pass_both_ways(TunnelClient::new(client), server, |_| {}, |_| {}).await
}

async fn pass_both_ways(
    client: TunnelClient<impl AsyncRead + AsyncWrite + Unpin>,
    server: impl AsyncRead + AsyncWrite,
    client_says: impl Fn(&[u8]),
    server_says: impl Fn(&[u8]),
) -> io::Result<()> {
    let (from_server, to_server) = tokio::io::split(server);
    let both_ways = async {
        tokio::try_join!(pass(&client, to_server, client_says), pass(from_server, &client, server_says))
    };
    let departure = async {
        loop {
            client.stalled().await?;
        }
    };
    tokio::select! {
        biased;
        ended = both_ways => ended.map(drop),
        gone = departure => gone,
    }
}

/// Empty at the end. No buffer is held while it waits, so an idle stream costs none.
pub(crate) async fn next_chunk(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let read = std::future::poll_fn(|context| {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        tokio_util::io::poll_read_buf(Pin::new(&mut *from), context, &mut chunk).map_ok(|_| chunk)
    });
    read.await
}

/// `hear` is given no bytes at the end, whether that is clean or not.
async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    hear: impl Fn(&[u8]),
) -> io::Result<()> {
    loop {
        let chunk = next_chunk(&mut from).await.inspect_err(|_| hear(&[]))?;
        hear(&chunk);
        if chunk.is_empty() {
            return to.shutdown().await;
        }
        to.write_all(&chunk).await?;
        to.flush().await?;
    }
}

struct Talk {
    who: Remote,
    activity: Arc<Activity>,
    began: Instant,
    question: Mutex<Option<Question>>,
}

/// The client's last words, while they have no answer.
struct Question {
    asked: Instant,
    hold: Option<ActivityGuard>,
    may_be_answered: bool,
}

impl Talk {
    fn new(who: Remote, activity: Arc<Activity>) -> Self {
        Self { who, activity, began: Instant::now(), question: Mutex::default() }
    }

    async fn carry(
        &self,
        client: TunnelClient<impl AsyncRead + AsyncWrite + Unpin>,
        server: impl AsyncRead + AsyncWrite,
    ) -> io::Result<()> {
        let says = |is_client: bool| {
            move |bytes: &[u8]| match is_client == (self.who == Remote::Visitor) {
                true => self.far_says(bytes),
                false => self.guest_says(bytes),
            }
        };
        tokio::select! {
            ended = pass_both_ways(client, server, says(true), says(false)) => ended,
            never = self.lose_timeout() => never,
        }
    }

    fn guest_says(&self, bytes: &[u8]) {
        match self.who {
            _ if bytes.is_empty() => {}
            Remote::Visitor => {
                self.activity.mark(Use::Stream);
                self.question().take();
            }
            Remote::Upstream | Remote::TlsUpstream => {
                self.activity.mark(Use::Outbound);
                self.ask(Use::Waiting);
            }
        }
    }

    fn far_says(&self, bytes: &[u8]) {
        let is_goodbye = bytes.is_empty() || (self.who == Remote::TlsUpstream && may_be_tls_alert(bytes));
        match self.who {
            Remote::Visitor if is_goodbye => {}
            Remote::Visitor => {
                self.activity.mark_and_wake(Use::Stream);
                self.ask(Use::Request);
            }
            Remote::TlsUpstream if !is_goodbye && self.began.elapsed() < TLS_PREAMBLE => {
                self.question().iter_mut().for_each(|question| question.may_be_answered = true);
                self.activity.mark_and_wake(Use::Outbound);
            }
            // That an idle connection has closed can wait until the guest wakes for something else.
            Remote::Upstream | Remote::TlsUpstream => {
                if self.question().take().is_some_and(|question| !question.may_be_answered) || !is_goodbye {
                    self.activity.mark_and_wake(Use::Outbound);
                }
            }
        }
    }

    fn ask(&self, kind: Use) {
        *self.question() = Some(Question {
            asked: Instant::now(),
            hold: Some(self.activity.hold(kind)),
            may_be_answered: false,
        });
    }

    async fn lose_timeout(&self) -> ! {
        let time_limit = if self.who == Remote::Visitor { TIMEOUT_FOR_GUEST } else { TIMEOUT_FOR_UPSTREAM };
        loop {
            tokio::time::sleep(TIMEOUT_CHECK).await;
            self.question()
                .as_mut()
                .and_then(|Question { asked, hold, .. }| hold.take_if(|_| asked.elapsed() >= time_limit));
        }
    }

    fn question(&self) -> MutexGuard<'_, Option<Question>> {
        self.question.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// TLS 1.3 dresses an alert as data, and only its length shows.
fn may_be_tls_alert(bytes: &[u8]) -> bool {
    matches!((bytes, bytes.len()), ([21, 3, 3, ..], ..=85) | ([23, 3, 3, 0, 19, ..], 24))
}
