//! The part of a request's body that is held for a plugin. No instance waits while it comes.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as _, Frame};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::{Body, Error, Share};

const MAX_BYTES: usize = 16 << 20;
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Buffer {
    start: Bytes,
    rest: Body,
    is_whole: bool,
    pub(crate) trailers: Option<HeaderMap>,
    room: Arc<Semaphore>,
}

/// Counts against the sandbox's share for as long as anything holds the bytes.
struct Counted(BytesMut, #[expect(dead_code, reason = "it is held to be dropped")] OwnedSemaphorePermit);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Buffer {
    pub(crate) fn new(body: Body, share: &Share) -> Self {
        let room = Arc::clone(&share.buffered_bytes);
        Self { start: Bytes::new(), is_whole: body.is_end_stream(), rest: body, trailers: None, room }
    }

    pub(crate) fn bytes(&self) -> &Bytes {
        &self.start
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.is_whole
    }

    pub(crate) fn consume(&mut self, length: usize) {
        self.start.advance(length);
    }

    /// Reads on until it holds `wanted` bytes, or all.
    pub(crate) async fn fill(&mut self, wanted: usize) -> Result<(), Error> {
        if wanted > MAX_BYTES {
            return Err(Error::Body("it asked for more than 16 MiB of a body"));
        }
        let take = |room: &Arc<Semaphore>, bytes: usize| {
            let place = Arc::clone(room).try_acquire_many_owned(bytes as u32);
            place.map_err(|_| Error::Body("too much of the sandbox's bodies is being held at once"))
        };
        let (mut bytes, mut place) = (BytesMut::from(std::mem::take(&mut self.start)), take(&self.room, 0)?);
        while bytes.len() < wanted && !self.is_whole {
            let frame = timeout(SILENCE_TIMEOUT, self.rest.frame())
                .await
                .map_err(|_| Error::Body("the body stalled"))?;
            match frame.transpose().map_err(|_| Error::Body("the body broke off"))?.map(Frame::into_data) {
                Some(Ok(data)) => bytes.extend_from_slice(&data),
                Some(Err(other)) => self.trailers = other.into_trailers().ok(),
                None => self.is_whole = true,
            }
            self.is_whole |= self.rest.is_end_stream();
            place.merge(take(&self.room, bytes.len() - place.num_permits())?);
        }
        self.start = Bytes::from_owner(Counted(bytes, place));
        Ok(())
    }

    /// The body as it came.
    pub(crate) fn release(self) -> Body {
        if self.start.is_empty() && self.trailers.is_none() {
            return self.rest;
        }
        let read = [Frame::data(self.start)].into_iter().chain(self.trailers.map(Frame::trailers)).map(Ok);
        let rest = BodyStream::new(if self.is_whole { Body::default() } else { self.rest });
        BodyExt::boxed_unsync(StreamBody::new(stream::iter(read).chain(rest)))
    }

    /// A client that is in the middle of an upload looks at no answer until that has ended.
    pub(crate) async fn discard(mut self) {
        if !self.start.is_empty() && !self.is_whole {
            self.start.clear();
            while let Ok(Some(Ok(_))) = timeout(SILENCE_TIMEOUT, self.rest.frame()).await {}
        }
    }
}
