//! Decides from a request's `Content-Type` how servers parse its body.

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use mime::Mime;

use super::gap::{Gap, Known, require};
use super::json::Json;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum MediaType {
    Json,
    /// A GraphQL document by itself.
    Graphql,
    /// A URL-encoded form. Some servers also take a body without a type for a form.
    Form,
    /// `fetch` sends JSON as `text/plain` by default, and many servers parse it anyway.
    Text,
    Multipart,
    Other,
}

impl MediaType {
    pub(super) fn of(headers: &HeaderMap) -> Known<Self> {
        let mut types = headers.get_all(CONTENT_TYPE).iter();
        let Some(text) = types.next() else { return Self::form(headers) };
        let parsed = text.to_str().ok().filter(|text| !text.contains(',') && types.next().is_none());
        let parsed: Option<Mime> = parsed.and_then(|text| text.parse().ok());
        let parsed = parsed.ok_or(Gap::Unreadable("its Content-Type is malformed or repeated"))?;
        let kind = match parsed.essence_str() {
            "application/graphql" => Self::Graphql,
            "application/x-www-form-urlencoded" => Self::form(headers)?,
            "text/plain" => Self::Text,
            "application/json" => Self::Json,
            _ if parsed.type_() == mime::APPLICATION && parsed.suffix() == Some(mime::JSON) => Self::Json,
            "multipart/form-data" => return Ok(Self::Multipart),
            _ => return Ok(Self::Other),
        };
        let mut charsets =
            parsed.params().filter(|(name, _)| name.as_str().to_lowercase().starts_with("charset"));
        let is_utf8 =
            charsets.all(|(_, charset)| ["utf-8", "utf8"].contains(&&*charset.as_str().to_lowercase()));
        require(is_utf8, "its body has another charset than UTF-8").map(|()| kind)
    }

    /// A server that ignores `Content-Encoding` would find fields in a gzip file's header.
    fn form(headers: &HeaderMap) -> Known<Self> {
        let reason = "its body is compressed, and is a form or has no Content-Type";
        require(!headers.contains_key(CONTENT_ENCODING), reason).map(|()| Self::Form)
    }

    pub(super) fn parse_json(self, body: &[u8]) -> Known<Json<'_>> {
        match self {
            Self::Json | Self::Text => Json::parse(body),
            // `curl -d` labels JSON as a form. Without a separator, a form's parser finds no field in JSON.
            Self::Form if !body.contains(&b'&') && !body.contains(&b';') => Json::parse(body),
            Self::Form | Self::Graphql | Self::Multipart | Self::Other => {
                Err(Gap::Unreadable("its body is not labelled `Content-Type: application/json`"))
            }
        }
    }
}
