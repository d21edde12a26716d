//! The HTTP versions that run over TCP, and the limits that apply on both the client's and the upstream's hop.

use http::header::{CONTENT_LENGTH, HOST, HeaderValue, TRANSFER_ENCODING};
use http::uri::Scheme;
use http::{Request, Uri, Version};
use hyper::body::Body as _;

use super::Body;
use super::failure::{Code, Failure};

/// The limit on a request's head. Real apps reach 64 KB of cookies.
pub(crate) const MAX_HEAD_BYTES: usize = 128 * 1024;
/// Chromium's limit on a response's head.
pub(super) const MAX_RESPONSE_HEAD_BYTES: usize = 256 * 1024;
/// Browsers do not count headers, but hyper must.
pub(super) const MAX_RESPONSE_HEADERS: usize = 2000;
/// The HTTP/2 flow-control window of one stream: large enough for a distant visitor, and small enough that a guest's
/// many streams cannot hold much memory.
pub(super) const STREAM_WINDOW: u32 = 512 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Protocol {
    Http1,
    Http2,
}

impl Protocol {
    pub(crate) fn negotiated(alpn: Option<&[u8]>) -> Self {
        if alpn == Some(b"h2") { Self::Http2 } else { Self::Http1 }
    }

    /// Puts a request's target, `Host` and framing headers into this protocol's form. The request must be in
    /// HTTP/1.1's form, or have been adapted before, as on a retry.
    pub(crate) fn adapt_request(self, request: &mut Request<Body>, scheme: Scheme) -> Result<(), Failure> {
        if self == Self::Http1 && request.version() == Version::HTTP_11 && request.uri().authority().is_none()
        {
            return Ok(());
        }
        let mut target = std::mem::take(request.uri_mut()).into_parts();
        let (has_body, headers) = (!request.body().is_end_stream(), request.headers_mut());
        let authority = target.authority.take();
        target.scheme = None;
        if self == Self::Http2 {
            let host = headers.remove(HOST).and_then(|host| host.as_bytes().try_into().ok());
            (target.scheme, target.authority) = (Some(scheme), host.or(authority));
            headers.remove(TRANSFER_ENCODING);
        } else if let (Some(authority), false) = (authority, headers.contains_key(HOST)) {
            headers.extend(HeaderValue::from_str(authority.as_str()).ok().map(|host| (HOST, host)));
            if has_body && !headers.contains_key(CONTENT_LENGTH) {
                headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
        }
        *request.version_mut() = if self == Self::Http2 { Version::HTTP_2 } else { Version::HTTP_11 };
        *request.uri_mut() = Uri::from_parts(target)
            .map_err(|_| Code::BadRequest.because("The request's target is malformed."))?;
        Ok(())
    }
}
