//! Reads a stream in chunks, and holds no buffer while it waits, so that an idle stream costs no memory.

use std::cell::Cell;
use std::io;
use std::pin::Pin;

use tokio::io::AsyncRead;

const CHUNK_BYTES: usize = 64 * 1024;

thread_local! {
    /// The emptied buffer of the last chunk, which is still in the CPU's cache.
    static SPARE: Cell<Option<Vec<u8>>> = const { Cell::new(None) };
}

#[derive(derive_more::Deref)]
#[deref(forward)]
pub(crate) struct Chunk(Vec<u8>);

impl Drop for Chunk {
    fn drop(&mut self) {
        self.0.clear();
        let _ = SPARE.try_with(|spare| spare.set(Some(std::mem::take(&mut self.0))));
    }
}

/// The chunk is empty at EOF.
pub(crate) async fn next_chunk(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Chunk> {
    let read = std::future::poll_fn(|context| {
        let mut chunk = Chunk(SPARE.take().unwrap_or_else(|| Vec::with_capacity(CHUNK_BYTES)));
        tokio_util::io::poll_read_buf(Pin::new(&mut *from), context, &mut chunk.0).map_ok(|_| chunk)
    });
    read.await
}
