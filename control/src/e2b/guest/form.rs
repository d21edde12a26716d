//! Reads the files of a multipart form as streams, with bounded memory.
//!
//! `multer` reads all the input that is ready, and buffers without limit while it looks for a part's header. So it gets
//! one chunk at a time, and only so much between two chunks of a file.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::Body;
use futures_util::{StreamExt, TryStreamExt, stream};
use multer::Multipart;

use crate::error::{Error, Result};

const MAX_BUFFERED_BYTES: usize = 8 << 20;

pub(super) struct Form {
    parts: Multipart<'static>,
    /// What has been read since a file's contents were last passed on.
    buffered: Arc<AtomicUsize>,
}

impl Form {
    pub(super) fn new(body: Body, boundary: String) -> Self {
        let buffered = Arc::<AtomicUsize>::default();
        let counter = Arc::clone(&buffered);
        let chunks = body.into_data_stream().then(move |chunk| {
            let counted = chunk.map_err(anyhow::Error::new).and_then(|chunk| {
                let before = counter.fetch_add(chunk.len(), Ordering::Relaxed);
                anyhow::ensure!(
                    before <= MAX_BUFFERED_BYTES,
                    "over {MAX_BUFFERED_BYTES} bytes are outside any file"
                );
                Ok(chunk)
            });
            async {
                tokio::task::yield_now().await;
                counted
            }
        });
        // `multer` calls the form incomplete if its first boundary and its end arrive in the same poll.
        let pause = stream::once(tokio::task::yield_now()).filter_map(async |()| None);
        Self { parts: Multipart::new(chunks.chain(pause), boundary), buffered }
    }

    /// The next file's name and contents. The previous file's contents must have been dropped.
    pub(super) async fn next_file(&mut self) -> Result<Option<(Option<String>, Body)>> {
        let malformed = |error| Error::Invalid(format!("the form is not valid: {error}"));
        while let Some(part) = self.parts.next_field().await.map_err(malformed)? {
            if part.name() == Some("file") {
                let (name, buffered) = (part.file_name().map(String::from), Arc::clone(&self.buffered));
                let contents = part.inspect_ok(move |_| buffered.store(0, Ordering::Relaxed));
                return Ok(Some((name, Body::from_stream(contents))));
            }
        }
        Ok(None)
    }
}
