//! Reads the `Sec-Fetch-*`, `Origin` and `Referer` headers, with which a browser says what caused a request.

use http::header::{ACCEPT, ORIGIN, REFERER};
use http::{HeaderMap, HeaderName};
use porthole_config::preview::Origin;

use super::text::split_url;
use crate::proxy::headers;

pub(crate) static SEC_FETCH_MODE: HeaderName = HeaderName::from_static("sec-fetch-mode");
pub(crate) static SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
static SEC_FETCH_DEST: HeaderName = HeaderName::from_static("sec-fetch-dest");

/// A request's headers, read as fetch metadata. A web page cannot forge these headers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FetchMetadata<'a>(pub(crate) &'a HeaderMap);

impl<'a> FetchMetadata<'a> {
    /// Whether the browser will show the response as a page.
    pub(crate) fn is_navigation(self) -> bool {
        match self.header(&SEC_FETCH_MODE) {
            Some(mode) => mode == "navigate",
            None => self.header(&ACCEPT).is_some_and(|accept| accept.contains("text/html")),
        }
    }

    pub(crate) fn is_top_level(self) -> bool {
        self.is_navigation()
            && self.header(&SEC_FETCH_DEST).is_none_or(|destination| destination == "document")
    }

    pub(crate) fn is_frame_navigation(self) -> bool {
        self.is_navigation() && matches!(self.header(&SEC_FETCH_DEST), Some("iframe" | "frame"))
    }

    /// Whether the request is a prefetch or a prerender, which a page triggers without any action by the visitor.
    pub(crate) fn is_speculative(self) -> bool {
        self.0.contains_key("sec-purpose") || self.0.contains_key("purpose")
    }

    /// `Sec-Fetch-Site`: how the initiating page relates to the preview. One of `same-origin`, `same-site`,
    /// `cross-site` and `none`.
    pub(crate) fn site_relation(self) -> Option<&'a str> {
        self.header(&SEC_FETCH_SITE)
    }

    /// The origin of the page that made the request, if the browser reveals it.
    pub(crate) fn initiator(self) -> Option<&'a str> {
        self.header(&ORIGIN).or_else(|| Some(split_url(self.header(&REFERER)?).0))
    }

    /// Whether the initiator is one of the origins that may embed previews in a frame.
    pub(crate) fn is_from_embedder(self, embedders: &[Origin]) -> bool {
        embedders.iter().any(|origin| Some(origin.as_str()) == self.initiator())
    }

    /// Whether the initiator is an embedder on another site, in whose frames only partitioned cookies work.
    pub(crate) fn is_from_cross_site_embedder(self, embedders: &[Origin]) -> bool {
        self.site_relation() == Some("cross-site") && self.is_from_embedder(embedders)
    }

    /// A header's value. A value that is not text becomes `"\0"`, so that it counts as present but matches nothing.
    #[inline]
    pub(crate) fn header(self, name: &HeaderName) -> Option<&'a str> {
        headers::get(self.0, name).map(|value| value.to_str().unwrap_or("\0"))
    }
}
