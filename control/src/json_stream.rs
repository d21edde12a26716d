//! A body that is one JSON value after another, in either direction.

use bytes::{Buf, Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Body;
use serde::Serialize;
use serde::de::{DeserializeOwned, Error as _};

const MAX_VALUE_BYTES: usize = 1 << 20;

pub(crate) fn line(value: &impl Serialize) -> Bytes {
    let mut line = serde_json::to_vec(value).expect("the API's bodies are plain data");
    line.push(b'\n');
    line.into()
}

pub(crate) struct JsonStream<B> {
    body: B,
    unread: BytesMut,
}

impl<B: Body<Data = Bytes, Error: std::fmt::Display> + Unpin> JsonStream<B> {
    pub(crate) fn new(body: B) -> Self {
        Self { body, unread: BytesMut::new() }
    }

    /// `None` at the body's end.
    pub(crate) async fn next<T: DeserializeOwned>(&mut self) -> serde_json::Result<Option<T>> {
        loop {
            let (value, length) = {
                let mut values = serde_json::Deserializer::from_slice(&self.unread).into_iter();
                (values.next().transpose(), values.byte_offset())
            };
            let unfinished = match value {
                Ok(Some(value)) => {
                    self.unread.advance(length);
                    return Ok(Some(value));
                }
                Err(error) if !error.is_eof() => return Err(error),
                unfinished => unfinished.map(|_: Option<T>| ()),
            };
            if self.unread.len() > MAX_VALUE_BYTES {
                return Err(serde_json::Error::custom(format!(
                    "a value has more than {MAX_VALUE_BYTES} bytes"
                )));
            }
            match self.body.frame().await {
                Some(frame) => self.unread.extend(frame.map_err(serde_json::Error::custom)?.into_data().ok()),
                None => return unfinished.map(|()| None),
            }
        }
    }
}
