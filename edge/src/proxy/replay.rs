//! Records a request as it is sent, so that it can be sent again. The body is not held back.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http::Request;
use http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;

use super::body::PolledFrame;
use super::{Body, BoxError};

const MAX_RECORDED_BYTES: usize = 64 << 10;

pub(crate) struct Replay {
    head: Parts,
    /// `None` if the request has no body.
    recording: Option<Arc<Mutex<Recording>>>,
}

struct Recording {
    /// `None` once it has ended.
    source: Option<Body>,
    /// All that has been read from `source`. `None` if that was too much, or was not only data.
    data: Option<BytesMut>,
    /// Only the latest attempt may read.
    attempt: u32,
}

struct RecordedBody {
    recording: Arc<Mutex<Recording>>,
    attempt: u32,
    /// What earlier attempts have read.
    prefix: Bytes,
}

impl Replay {
    pub(crate) fn record(request: Request<Body>) -> (Request<Body>, Self) {
        let (head, body) = request.into_parts();
        if hyper::body::Body::is_end_stream(&body) {
            return (Request::from_parts(head.clone(), body), Self { head, recording: None });
        }
        let recording =
            Arc::new(Mutex::new(Recording { source: Some(body), data: Some(BytesMut::new()), attempt: 0 }));
        let body = RecordedBody { recording: Arc::clone(&recording), attempt: 0, prefix: Bytes::new() };
        (Request::from_parts(head.clone(), body.boxed_unsync()), Self { head, recording: Some(recording) })
    }

    /// The request once more, unless too much of its body has been sent. The earlier upload fails if it is unfinished.
    pub(crate) fn request(&self) -> Option<Request<Body>> {
        let Some(shared) = &self.recording else {
            return Some(Request::from_parts(self.head.clone(), super::empty()));
        };
        let mut recording = shared.lock();
        let prefix = recording.data.clone()?.freeze();
        recording.attempt += 1;
        let body = RecordedBody { recording: Arc::clone(shared), attempt: recording.attempt, prefix };
        Some(Request::from_parts(self.head.clone(), body.boxed_unsync()))
    }
}

impl hyper::body::Body for RecordedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> PolledFrame {
        if !self.prefix.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.prefix)))));
        }
        let recording = &mut *self.recording.lock();
        if recording.attempt != self.attempt {
            return Poll::Ready(Some(Err("the request has been sent again".into())));
        }
        let Some(source) = &mut recording.source else { return Poll::Ready(None) };
        let Some(frame) = ready!(Pin::new(source).poll_frame(context)) else {
            recording.source = None;
            return Poll::Ready(None);
        };
        match (&mut recording.data, frame.as_ref().ok().and_then(Frame::data_ref)) {
            (Some(data), Some(chunk)) if data.len() + chunk.len() <= MAX_RECORDED_BYTES => {
                data.extend_from_slice(chunk)
            }
            (data, _) => *data = None,
        }
        Poll::Ready(Some(frame))
    }

    fn is_end_stream(&self) -> bool {
        let recording = self.recording.lock();
        self.prefix.is_empty()
            && recording.attempt == self.attempt
            && recording.source.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.recording.lock().source.as_ref().map_or(Some(0), |source| source.size_hint().exact());
        rest.map_or_else(SizeHint::new, |rest| SizeHint::with_exact(rest + self.prefix.len() as u64))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use http_body_util::StreamBody;

    use super::*;

    #[tokio::test]
    async fn a_partly_sent_body_is_replayed_whole_unless_too_much_was_sent() {
        for (size, is_replayed) in [(3, true), (MAX_RECORDED_BYTES + 1, false)] {
            let chunks = [vec![1; size], vec![2; MAX_RECORDED_BYTES]];
            let frames = chunks.clone().map(|chunk| Ok(Frame::data(Bytes::from(chunk))));
            let (mut first, replay) =
                Replay::record(Request::new(StreamBody::new(stream::iter(frames)).boxed_unsync()));
            first.frame().await.unwrap().unwrap();
            let second = replay.request();
            assert_eq!((second.is_some(), first.frame().await.unwrap().is_err()), (is_replayed, is_replayed));
            if let Some(second) = second {
                assert_eq!(second.collect().await.unwrap().to_bytes(), chunks.concat());
            }
        }
    }
}
