//! Passes the text messages of a guest's WebSocket through a function. All other frames stream through unchanged.

use std::io::{self, Cursor};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::io::StreamReader;
use tungstenite::protocol::frame::coding::{Data, OpCode};
use tungstenite::protocol::frame::{Frame, FrameHeader};

const MAX_TEXT_BYTES: u64 = 1 << 20;
const CHUNK_BYTES: u64 = 16 << 10;

struct Filter<R, E> {
    guest: R,
    edit: E,
    /// The fragments so far of a text message.
    text: Option<Vec<u8>>,
    /// The sandbox's budget of buffered bytes, and this message's share of it.
    budget: Arc<Semaphore>,
    reserved: Option<OwnedSemaphorePermit>,
    /// What is left of a frame that streams through.
    payload_left: u64,
}

pub(crate) fn filter<F: Future<Output = io::Result<String>> + Send>(
    guest: impl AsyncRead + Unpin + Send,
    budget: Arc<Semaphore>,
    edit: impl Fn(String) -> F + Send,
) -> impl AsyncRead + Unpin + Send {
    let filter = Filter {
        guest: tokio::io::BufReader::with_capacity(1024, guest),
        edit,
        text: None,
        budget,
        reserved: None,
        payload_left: 0,
    };
    let chunks = stream::try_unfold(filter, |mut filter| async move {
        match filter.next().await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            chunk => chunk.map(|chunk| Some((Bytes::from(chunk), filter))),
        }
    });
    StreamReader::new(Box::pin(chunks))
}

impl<R: AsyncRead + Unpin, E: Fn(String) -> F, F: Future<Output = io::Result<String>>> Filter<R, E> {
    /// The next bytes for the server, which may be none.
    async fn next(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reserved.take_if(|_| self.text.is_none());
        if self.payload_left > 0 {
            bytes.resize(self.payload_left.min(CHUNK_BYTES) as usize, 0);
            self.payload_left -= self.guest.read_exact(&mut bytes).await? as u64;
            return Ok(bytes);
        }
        let (header, length) = loop {
            bytes.push(self.guest.read_u8().await?);
            if let Some(parsed) = FrameHeader::parse(&mut Cursor::new(&bytes)).map_err(io::Error::other)? {
                break parsed;
            }
        };
        let mut text = match (header.opcode, self.text.take()) {
            _ if header.rsv1 || header.rsv2 || header.rsv3 => {
                return Err(io::Error::other("a message is compressed"));
            }
            (OpCode::Data(Data::Text), None) => Vec::new(),
            (OpCode::Data(Data::Continue), Some(text)) => text,
            (OpCode::Data(_), Some(_)) => return Err(io::Error::other("a message begins inside another")),
            (_, text) => {
                (self.text, self.payload_left) = (text, length);
                return Ok(bytes);
            }
        };
        let start = text.len();
        if length > MAX_TEXT_BYTES - start as u64 {
            return Err(io::Error::other("a text message has more than 1 MiB"));
        }
        self.reserved = None;
        let reserved = Arc::clone(&self.budget).try_acquire_many_owned((start as u64 + length) as u32);
        self.reserved =
            Some(reserved.map_err(|_| io::Error::other("the sandbox has too many bytes buffered"))?);
        text.resize(start + length as usize, 0);
        self.guest.read_exact(&mut text[start..]).await?;
        text[start..]
            .iter_mut()
            .zip(header.mask.iter().flatten().cycle())
            .for_each(|(byte, mask)| *byte ^= mask);
        if !header.is_final {
            self.text = Some(text);
            return Ok(Vec::new());
        }
        let text = (self.edit)(String::from_utf8(text).map_err(io::Error::other)?).await?;
        let header = FrameHeader { opcode: OpCode::Data(Data::Text), ..header };
        bytes.clear();
        Frame::from_payload(header, text.into()).format(&mut bytes).map_err(io::Error::other)?;
        Ok(bytes)
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) mod invariants {
    use futures_util::FutureExt;
    use tungstenite::protocol::{Message, Role, WebSocketContext};

    use super::*;

    /// A server reads the same messages as without the filter, except that each text has been edited.
    pub(crate) fn check(sent: &[u8]) {
        let mut filtered = Vec::new();
        let mut reader =
            filter(sent, Semaphore::new(MAX_TEXT_BYTES as usize).into(), async |text| Ok(text + "!"));
        let outcome = reader.read_to_end(&mut filtered).now_or_never().expect("nothing waits");
        let edited = |message| match message {
            Message::Text(text) => Message::text(format!("{text}!")),
            other => other,
        };
        let (expected, received) =
            (Vec::from_iter(messages(sent).into_iter().map(edited)), messages(&filtered));
        let is_text = |message: &&Message| message.is_text();
        assert!(received.iter().filter(is_text).all(|text| text.to_string().ends_with('!')));
        assert!(received.starts_with(&expected) || outcome.is_err() && expected.starts_with(&received));
    }

    fn messages(bytes: &[u8]) -> Vec<Message> {
        let (mut server, mut stream) = (WebSocketContext::new(Role::Server, None), ReadOnly(bytes));
        std::iter::from_fn(|| server.read(&mut stream).ok()).collect()
    }

    struct ReadOnly<'a>(&'a [u8]);

    impl io::Read for ReadOnly<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            io::Read::read(&mut self.0, buffer)
        }
    }

    impl io::Write for ReadOnly<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_message_counts_against_the_budget_until_it_is_passed_on() {
        let read = |sent: &[u8]| {
            let mut reader = filter(sent, Semaphore::new(3).into(), async |text| Ok(text));
            reader.read_to_end(&mut Vec::new()).now_or_never().unwrap()
        };
        assert_eq!(read(b"\x81\x03abc\x81\x03abc").unwrap(), 10);
        assert!(read(b"\x01\x02ab\x80\x02cd").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_text_is_edited_however_it_is_fragmented(
            frames in prop::collection::vec((select(&[0x81_u8, 0x01, 0x00, 0x80, 0x82, 0x02, 0x89][..]), "[a-z]{0,3}"), 0..6),
        ) {
            let encode = |(first, text): &(u8, String)| [*first, 0x80 | text.len() as u8, 1, 1, 1, 1].into_iter().chain(text.bytes().map(|byte| byte ^ 1)).collect::<Vec<_>>();
            super::invariants::check(&Vec::from_iter(frames.iter().flat_map(encode)));
        }
    }
}
