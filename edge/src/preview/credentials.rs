//! Takes the tokens out of a request, so that the guest sees none of them.

use http::header::REFERER;
use http::request::Parts;
use http::{HeaderName, Uri};
use porthole_runtime::token::PARAMETER;

use super::headers::{FetchMetadata, header_value, split_url, take_parameter};

pub(super) struct Credential {
    pub(super) token: String,
    pub(super) source: TokenSource,
}

/// Where a request carried its token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenSource {
    Header,
    /// The URL's query.
    Link,
    Cookie,
    /// The query in the `Referer` of the preview's own page. A service worker can show a page without the edge having
    /// seen its link.
    Referer,
}

/// A request's tokens, in the order of [`TokenSource`].
pub(super) struct Credentials(pub(super) [Option<Credential>; 4]);

impl Credentials {
    /// `origin` is the preview's. A token in a header is the only one that counts, so that a program gets its error.
    pub(super) fn take(
        head: &mut Parts,
        token_headers: &[HeaderName],
        origin: &str,
        cookie: Option<String>,
    ) -> Self {
        let mut in_header = None;
        for name in token_headers {
            in_header = in_header.or(head.headers.remove(name));
        }
        let in_header = in_header.map(|token| str::from_utf8(token.as_bytes()).unwrap_or("\0").to_owned());
        let target = head.uri.path_and_query().and_then(|target| take_parameter(target.as_str(), PARAMETER));
        let in_link = target.map(|(token, rest)| {
            head.uri = Uri::try_from(rest).unwrap_or_default();
            token
        });
        let referer =
            FetchMetadata(&head.headers).header(&REFERER).and_then(|url| take_parameter(url, PARAMETER));
        let in_referer = referer.and_then(|(token, rest)| {
            let is_own = split_url(&rest).0 == origin;
            head.headers.insert(REFERER, header_value(rest));
            is_own.then_some(token)
        });

        let credential = |token: Option<String>, source| {
            token.filter(|token| !token.is_empty()).map(|token| Credential { token, source })
        };
        Self(match credential(in_header, TokenSource::Header) {
            in_header @ Some(_) => [in_header, None, None, None],
            None => [
                None,
                credential(in_link, TokenSource::Link),
                credential(cookie, TokenSource::Cookie),
                credential(in_referer, TokenSource::Referer),
            ],
        })
    }

    pub(super) fn first(&self) -> Option<&Credential> {
        self.0.iter().flatten().next()
    }

    pub(super) fn get(&self, source: TokenSource) -> Option<&Credential> {
        self.0[source as usize].as_ref()
    }
}
