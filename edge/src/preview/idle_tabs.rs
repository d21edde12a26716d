//! Keeps a tab that nobody uses from keeping a sandbox awake by its event stream, or from starting the sandbox again
//! after a stop.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use porthole_cluster::Activity;
use porthole_config::Port;
use porthole_config::lifecycle::ActivityKind;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

use crate::proxy::Body;

/// A page that has lost its stream retries within this time, without any person.
const RECONNECT_WINDOW: Duration = Duration::from_secs(10);
const MAX_RECONNECT_PATHS: usize = 32;
/// How long an event keeps the sandbox awake while its stream is open, since it may announce a job that sends no events.
const EVENT_HOLD: Duration = Duration::from_secs(15 * 60);
const MAX_HEARTBEAT_BYTES: usize = 256;
const HEARTBEAT_WORDS: [&str; 5] = ["ping", "pong", "heartbeat", "keepalive", "alive"];

/// The paths that pages poll since the sandbox went to sleep and their streams ended.
#[derive(Default)]
pub(super) struct Reconnects(Mutex<Option<(Instant, Vec<u64>)>>);

impl Reconnects {
    pub(super) fn on_stream_lost(&self) {
        let mut state = self.0.lock();
        state.get_or_insert_with(|| (Instant::now(), Vec::new())).0 = Instant::now();
    }

    /// Whether a page's GET is such a poll: its path was first requested just after a stream was lost.
    pub(super) fn includes(&self, port: Port, path: &str) -> bool {
        let (mut state, key) = (self.0.lock(), hash((port, path)));
        let Some((lost_at, paths)) = &mut *state else { return false };
        if !paths.contains(&key) && lost_at.elapsed() < RECONNECT_WINDOW && paths.len() < MAX_RECONNECT_PATHS
        {
            paths.push(key);
        }
        paths.contains(&key)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().as_ref().is_none_or(|(_, paths)| paths.is_empty())
    }

    pub(super) fn forget(&self) {
        *self.0.lock() = None;
    }
}

pub(super) fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

/// Makes a page's event stream count as use by its events, apart from its greeting and its heartbeats.
pub(super) fn track_events(body: Body, activity: Arc<Activity>) -> Body {
    let (events, received) = mpsc::channel(1);
    tokio::spawn(hold_after_events(received, activity));
    let mut previous = None;
    let track = move |frame: hyper::body::Frame<Bytes>| {
        if let Some(chunk) = frame.data_ref().filter(|chunk| !is_heartbeat(chunk))
            && previous.replace(hash(chunk)).is_some_and(|earlier| Some(earlier) != previous)
        {
            let _ = events.try_send(());
        }
        frame
    };
    body.map_frame(track).boxed_unsync()
}

async fn hold_after_events(mut events: mpsc::Receiver<()>, activity: Arc<Activity>) {
    while events.recv().await.is_some() {
        let _in_use = activity.hold(ActivityKind::Stream);
        while let Ok(Some(())) = timeout(EVENT_HOLD, events.recv()).await {}
    }
}

/// A comment, or a short event with one of [`HEARTBEAT_WORDS`] as its type, its data, or a JSON string.
fn is_heartbeat(chunk: &[u8]) -> bool {
    let Some(text) = str::from_utf8(chunk).ok().filter(|text| text.len() <= MAX_HEARTBEAT_BYTES) else {
        return false;
    };
    text.lines().all(|line| line.is_empty() || line.starts_with(':'))
        || text
            .split([':', '"', '\n'])
            .any(|part| HEARTBEAT_WORDS.iter().any(|word| part.trim().eq_ignore_ascii_case(word)))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_bare_words_are_heartbeats() {
        for event in [
            ":\n\n",
            "data: ALIVE\n\n",
            "event: ping\r\ndata: 12:00\r\n\r\n",
            "data: {\"msg\":\"heartbeat\"}\n\n",
        ] {
            assert!(is_heartbeat(event.as_bytes()), "{event}");
        }
        for event in ["data: ping me later\n\n", ": note\ndata: 1\n\n"] {
            assert!(!is_heartbeat(event.as_bytes()), "{event}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_paths_of_the_first_seconds_are_reconnects() {
        let (reconnects, port) = (Reconnects::default(), Port::HTTP);
        assert!(!reconnects.includes(port, "/health"));
        reconnects.on_stream_lost();
        assert!(reconnects.includes(port, "/health"));
        tokio::time::advance(RECONNECT_WINDOW).await;
        assert!(reconnects.includes(port, "/health") && !reconnects.includes(port, "/clicked"));
        reconnects.forget();
        assert!(!reconnects.includes(port, "/health"));
    }
}
