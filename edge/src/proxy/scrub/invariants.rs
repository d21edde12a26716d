//! What holds for any secret and any answer.

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{HeaderMap, HeaderValue, Response, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use memchr::memmem;
use porthole_config::Secret;
use porthole_plugin_host::spellings;

use super::finder::is_in_line;
use super::framing::Messages;
use super::{DecoderLimit, Framing, Scrubber, SecretFinder};

/// A secret, a zero, and an answer in which each byte from 0xf0 up stands for a spelling of the secret.
pub(crate) fn check(bytes: &[u8]) {
    let (secret, answer) = bytes.split_at(memchr::memchr(0, bytes).unwrap_or(0));
    let answer = answer.get(1..).unwrap_or_default();
    // Small chunks are slow, so each input tries one such size.
    let sizes = [usize::MAX, 257, 1 + bytes.len() % 16];
    for framing in [Framing::Grpc, Framing::WebSocket] {
        let ends = sizes.map(|size| {
            let mut messages = Messages::new(framing);
            answer.chunks(size).try_fold(true, |_, chunk| messages.end_with(chunk)).ok()
        });
        assert_eq!(ends, [ends[0]; 3], "where messages end does not depend on the chunks");
    }

    // With asterisks of its own, a secret could be spelled by its mask.
    let secret = Secret::new(String::from_utf8_lossy(secret).replace('*', "+"));
    let spellings = spellings(&secret);
    let Some(forms) = SecretFinder::of(&[secret]) else { return };
    let spell = |byte: &u8| match byte.checked_sub(0xf0) {
        Some(which) => spellings[usize::from(which) % spellings.len()].clone().into_bytes(),
        None => vec![*byte],
    };
    let text: Vec<_> = answer.iter().flat_map(spell).take(1024).collect();
    let assert_scrubbed = |sent: &[u8], passed: &[u8], size: usize| {
        let holds = |text: &[u8], spelling: &String| memmem::find(text, spelling.as_bytes()).is_some();
        assert_eq!(passed.len(), sent.len());
        assert!(sent.iter().zip(passed).all(|(sent, passed)| sent == passed || *passed == b'*'));
        assert!(sent == passed || spellings.iter().any(|spelling| holds(sent, spelling)));
        // Only a line is ever held back.
        for spelling in
            spellings.iter().filter(|it| size >= sent.len() || it.as_bytes().iter().all(is_in_line))
        {
            assert!(!holds(passed, spelling), "{spelling:?} came out, in chunks of {size}");
        }
    };

    let length = (text.len() as u16).to_be_bytes();
    for size in sizes {
        let (fields, body) = through_a_response(&text, size, forms.clone());
        fields.iter().for_each(|field| assert_scrubbed(&text, field.as_bytes(), usize::MAX));
        assert_scrubbed(&text, &body, size);

        for (framing, start) in [(Framing::Grpc, &[0, 0, 0][..]), (Framing::WebSocket, &[0x82, 126])] {
            let message = [start, &length, &text].concat();
            let mut scrubber = Scrubber::new(forms.clone(), framing);
            let pass = |chunk| scrubber.pass(Bytes::copy_from_slice(chunk), false).expect("it is plain");
            assert_scrubbed(&message, &message.chunks(size).flat_map(pass).collect::<Vec<_>>(), size);
        }
    }
}

/// Sends `text` as the body and, where it can be one, as a header and a trailer.
fn through_a_response(text: &[u8], size: usize, forms: SecretFinder) -> (Vec<HeaderValue>, Bytes) {
    let fields = HeaderMap::from_iter(HeaderValue::from_bytes(text).map(|value| (header::ETAG, value)));
    let data = text.chunks(size).map(|chunk| Frame::data(Bytes::copy_from_slice(chunk)));
    let frames: Vec<_> = data.chain([Frame::trailers(fields.clone())]).map(Ok).collect();
    let mut response = Response::new(StreamBody::new(stream::iter(frames)).boxed_unsync());
    *response.headers_mut() = fields;

    let (head, body) = super::response(response, forms, &DecoderLimit::default())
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
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn no_spelling_of_any_secret_comes_out(
            bytes in bytes_regex(
                r#"(?-u)([ab/+=" \n]{6,12}|[a-z0-9]{40})\x00([ab \n\x00\x01\x81\xf0-\xff]|x{250}){0,10}"#
            ).unwrap(),
        ) {
            check(&bytes);
        }
    }
}
