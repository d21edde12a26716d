//! The scrubber's invariants for any secret and response, shared by the property test and the fuzz target.

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{HeaderMap, HeaderValue, Response, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use memchr::memmem;
use porthole_config::Secret;
use porthole_plugin_host::secret_encodings;

use super::message_boundaries::MessageBoundaries;
use super::pattern::is_in_line;
use super::{DecoderLimit, Framing, Scrubber, SecretFinder};

/// `bytes` is a secret, a zero byte, and a response body. In the body, each byte from 0xf0 up stands for one encoding
/// of the secret.
pub(crate) fn check(bytes: &[u8]) {
    let (secret, body_bytes) = bytes.split_at(memchr::memchr(0, bytes).unwrap_or(0));
    let body_bytes = body_bytes.get(1..).unwrap_or_default();
    // Small chunks are slow to test, so each input tries only one small size.
    let sizes = [usize::MAX, 257, 1 + bytes.len() % 16];
    for framing in [Framing::Grpc, Framing::WebSocket] {
        let ends = sizes.map(|size| {
            let mut messages = MessageBoundaries::new(framing);
            body_bytes.chunks(size).try_fold(true, |_, chunk| messages.advance(chunk)).ok()
        });
        assert_eq!(ends, [ends[0]; 3], "where messages end does not depend on the chunks");
    }

    // A secret that holds asterisks could match its own mask.
    let secret = Secret::new(String::from_utf8_lossy(secret).replace('*', "+"));
    let encodings = secret_encodings(&secret);
    let Some(finder) = SecretFinder::of(&[secret]) else { return };
    for encoding in &encodings {
        let pattern = &finder.patterns[0];
        assert!((pattern.min_length..=pattern.max_length).contains(&encoding.len()), "{encoding:?}");
        assert!(finder.find(encoding.as_bytes()).contains(&(0..encoding.len())), "{encoding:?}");
    }
    let expand = |byte: &u8| match byte.checked_sub(0xf0) {
        Some(which) => encodings[usize::from(which) % encodings.len()].clone().into_bytes(),
        None => vec![*byte],
    };
    let text: Vec<_> = body_bytes.iter().flat_map(expand).take(1024).collect();
    let assert_scrubbed = |sent: &[u8], passed: &[u8], size: usize| {
        let contains = |text: &[u8], encoding: &String| memmem::find(text, encoding.as_bytes()).is_some();
        assert_eq!(passed.len(), sent.len());
        assert!(sent.iter().zip(passed).all(|(sent, passed)| sent == passed || *passed == b'*'));
        assert!(sent == passed || encodings.iter().any(|encoding| contains(sent, encoding)));
        // The scrubber never holds back past a line break, so a multi-line encoding is caught only within one chunk.
        for encoding in
            encodings.iter().filter(|it| size >= sent.len() || it.as_bytes().iter().all(is_in_line))
        {
            assert!(!contains(passed, encoding), "{encoding:?} came out, in chunks of {size}");
        }
    };

    let length = (text.len() as u16).to_be_bytes();
    for size in sizes {
        let (fields, body) = scrub_as_response(&text, size, finder.clone());
        fields.iter().for_each(|field| assert_scrubbed(&text, field.as_bytes(), usize::MAX));
        assert_scrubbed(&text, &body, size);

        for (framing, start) in [(Framing::Grpc, &[0, 0, 0][..]), (Framing::WebSocket, &[0x82, 126])] {
            let message = [start, &length, &text].concat();
            let mut scrubber = Scrubber::new(finder.clone(), framing);
            let pass =
                |chunk| scrubber.scrub_chunk(Bytes::copy_from_slice(chunk), false).expect("it is plain");
            assert_scrubbed(&message, &message.chunks(size).flat_map(pass).collect::<Vec<_>>(), size);
        }
    }
}

/// Scrubs a response that has `text` as its body and, if `text` is a valid header value, as a header and a trailer.
fn scrub_as_response(text: &[u8], size: usize, finder: SecretFinder) -> (Vec<HeaderValue>, Bytes) {
    let fields = HeaderMap::from_iter(HeaderValue::from_bytes(text).map(|value| (header::ETAG, value)));
    let data = text.chunks(size).map(|chunk| Frame::data(Bytes::copy_from_slice(chunk)));
    let frames: Vec<_> = data.chain([Frame::trailers(fields.clone())]).map(Ok).collect();
    let mut response = Response::new(StreamBody::new(stream::iter(frames)).boxed_unsync());
    *response.headers_mut() = fields;

    let (head, body) = super::response(response, finder, &DecoderLimit::default())
        .now_or_never()
        .and_then(Result::ok)
        .expect("it is plain")
        .into_parts();
    let body = body.collect().now_or_never().and_then(Result::ok).expect("all of it has come");
    let fields = head.headers.values().chain(body.trailers().into_iter().flat_map(HeaderMap::values));
    (fields.cloned().collect(), body.to_bytes())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::string::bytes_regex;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 128,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn no_encoding_of_any_secret_leaks(
            bytes in bytes_regex(
                r#"(?-u)([ab/+=" \n]{6,12}|[a-z0-9]{40}|([&/=" \n\xff]{0,2}[a-zA-Z0-9]{14,34}){1,3}=?)\x00([ab \n\x00\x01\x81\xf0-\xff]|x{250}){0,10}"#
            ).unwrap(),
        ) {
            check(&bytes);
        }
    }
}
