//! Buffers the start of a body for a plugin. No wasm instance is held while the bytes arrive.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::body::{Body as _, Frame};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::{Body, BoxError, Error, SandboxLimits};

const MAX_BYTES: usize = 16 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct BodyBuffer {
    /// The bytes that have been read and not yet consumed.
    pub(crate) buffered: Bytes,
    rest: Body,
    pub(crate) is_whole: bool,
    pub(crate) trailers: Option<HeaderMap>,
    /// The sandbox's budget of buffered bytes, one permit for each byte.
    budget: Arc<Semaphore>,
}

/// Bytes that count against the sandbox's budget until their last reference is dropped.
struct BudgetedBytes {
    bytes: BytesMut,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for BudgetedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// A new body, which counts against the budget in the original's place.
struct Replacement {
    bytes: Bytes,
    _original: Bytes,
}

impl AsRef<[u8]> for Replacement {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl BodyBuffer {
    pub(crate) fn new(body: Body, share: &SandboxLimits) -> Self {
        let budget = Arc::clone(&share.buffered_bytes);
        Self { buffered: Bytes::new(), is_whole: body.is_end_stream(), rest: body, trailers: None, budget }
    }

    /// Reads until `wanted` bytes are buffered, or the body ends.
    pub(crate) async fn fill(&mut self, wanted: usize) -> Result<(), Error> {
        if wanted > MAX_BYTES {
            return Err(Error::Body("it asked for more than 16 MiB of a body"));
        }
        let reserve = |budget: &Arc<Semaphore>, bytes: usize| {
            let permit = Arc::clone(budget).try_acquire_many_owned(bytes as u32);
            permit
                .map_err(|_| Error::Body("the sandbox has too many bytes of request bodies buffered at once"))
        };
        let (mut bytes, mut permit) =
            (BytesMut::from(std::mem::take(&mut self.buffered)), reserve(&self.budget, 0)?);
        while bytes.len() < wanted && !self.is_whole {
            let frame = timeout(IDLE_TIMEOUT, self.rest.frame()).await;
            let frame = frame.map_err(|_| Error::Body("the body stalled"))?.transpose();
            match frame.map_err(|_| Error::Body("the body ended unexpectedly"))?.map(Frame::into_data) {
                Some(Ok(data)) => bytes.extend_from_slice(&data),
                Some(Err(other)) => self.trailers = other.into_trailers().ok(),
                None => self.is_whole = true,
            }
            self.is_whole |= self.rest.is_end_stream();
            permit.merge(reserve(&self.budget, bytes.len() - permit.num_permits())?);
        }
        self.buffered = Bytes::from_owner(BudgetedBytes { bytes, _permit: permit });
        Ok(())
    }

    /// `replacement`, or else the original body, reassembled from the buffered bytes and the unread rest.
    pub(crate) fn into_body_or(self, replacement: Option<Bytes>) -> Body {
        if let Some(bytes) = replacement {
            let counted = Replacement { bytes, _original: self.buffered };
            return Full::new(Bytes::from_owner(counted)).map_err(BoxError::from).boxed_unsync();
        } else if self.buffered.is_empty() && self.trailers.is_none() {
            return self.rest;
        }
        let read = [Frame::data(self.buffered)].into_iter().chain(self.trailers.map(Frame::trailers)).map(Ok);
        let rest = BodyStream::new(if self.is_whole { Body::default() } else { self.rest });
        BodyExt::boxed_unsync(StreamBody::new(stream::iter(read).chain(rest)))
    }

    /// Reads and discards the rest of a partly read body, because a client in the middle of an upload reads no response
    /// until the upload ends.
    pub(crate) async fn discard(mut self) {
        if !self.buffered.is_empty() && !self.is_whole {
            self.buffered.clear();
            while let Ok(Some(Ok(_))) = timeout(IDLE_TIMEOUT, self.rest.frame()).await {}
        }
    }
}
