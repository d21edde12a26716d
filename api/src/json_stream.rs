//! Reads and writes a body that is a sequence of JSON values.

use std::mem::take;

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Body;
use serde::Serialize;
use serde::de::{DeserializeOwned, Error as _};

pub const MAX_VALUE_BYTES: usize = 8 << 20;

pub fn line(value: &impl Serialize) -> Bytes {
    let mut line = serde_json::to_vec(value).expect("the API's bodies are plain data");
    line.push(b'\n');
    line.into()
}

pub struct JsonStream<B> {
    body: B,
    unread: BytesMut,
    scanner: Scanner,
}

impl<B: Body<Data = Bytes, Error: std::fmt::Display> + Unpin> JsonStream<B> {
    pub fn new(body: B) -> Self {
        Self { body, unread: BytesMut::new(), scanner: Scanner::default() }
    }

    /// Whether reading has failed because a value is too large.
    pub fn is_over_limit(&self) -> bool {
        self.scanner.length == MAX_VALUE_BYTES
    }

    /// `None` at the body's end.
    pub async fn next<T: DeserializeOwned>(&mut self) -> serde_json::Result<Option<T>> {
        loop {
            if let Some(length) = self.scanner.scan(&self.unread[..self.unread.len().min(MAX_VALUE_BYTES)]) {
                return serde_json::from_slice(&self.unread.split_to(length)).map(Some);
            }
            if self.is_over_limit() {
                let message = format!(
                    "one JSON value has more than {MAX_VALUE_BYTES} bytes; send long input as several values"
                );
                return Err(serde_json::Error::custom(message));
            }
            match self.body.frame().await {
                Some(frame) => self.unread.extend(frame.map_err(serde_json::Error::custom)?.into_data().ok()),
                None if self.unread.trim_ascii().is_empty() => return Ok(None),
                None => return serde_json::from_slice(&self.unread).map(Some),
            }
        }
    }
}

/// Finds where a JSON object, array or string ends. Running the parser after each chunk would take quadratic time.
#[derive(Default)]
struct Scanner {
    length: usize,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Scanner {
    /// Returns the first value's length once the value is complete. Until then, `bytes` may only grow between calls.
    fn scan(&mut self, bytes: &[u8]) -> Option<usize> {
        for byte in &bytes[self.length..] {
            self.length += 1;
            match byte {
                _ if take(&mut self.is_escaped) => {}
                b'"' => self.is_in_string = !self.is_in_string,
                _ if self.is_in_string => self.is_escaped = *byte == b'\\',
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ if byte.is_ascii_whitespace() => continue,
                _ => {}
            }
            if self.depth == 0 && !self.is_in_string {
                return Some(take(self).length);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use http_body_util::StreamBody;
    use hyper::body::Frame;
    use serde_json::{Value, json};

    use super::*;

    async fn read(text: &str, size: usize) -> serde_json::Result<Vec<Value>> {
        let frames = text.as_bytes().chunks(size).map(Bytes::copy_from_slice).map(Frame::data);
        let body = StreamBody::new(futures_util::stream::iter(frames.map(Ok::<_, Infallible>)));
        let (mut stream, mut values) = (JsonStream::new(body), Vec::new());
        while let Some(value) = stream.next().await? {
            values.push(value);
        }
        Ok(values)
    }

    #[tokio::test]
    async fn values_are_the_same_however_they_arrive() {
        let values = [json!({ "a": ["}\"]", { "\\": 1 }] }), json!("{"), json!([]), json!({})];
        let text = format!(" {:#}\n{}{}{}\r\n", values[0], values[1], values[2], values[3]);
        for size in 1..=text.len() {
            assert_eq!(read(&text, size).await.unwrap(), values);
        }
        for wrong in ["{", "}", "{]", "{} x", "\"a", "{\"a\" 1}"] {
            assert!(read(wrong, 1).await.is_err(), "{wrong}");
        }
    }

    #[tokio::test]
    async fn an_endless_value_is_refused_though_it_comes_in_small_parts() {
        let error = read(&format!("\"{}", "}".repeat(2 * MAX_VALUE_BYTES)), 32).await.unwrap_err();
        assert!(error.to_string().contains("more than"), "{error}");
    }
}
