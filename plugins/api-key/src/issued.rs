//! Seals the tokens that an API hands out, and unseals them when the guest sends them back.

use percent_encoding::percent_decode_str;
use porthole_plugin::{
    Request, Response, Result, SEALED_PREFIX, guest_may_send, note, seal, set_note, unseal,
};

use crate::fields;

/// The purpose of a token that belongs in a credential header.
pub const ACCESS: &str = "access";
/// Segments of the paths that issue tokens, as for OAuth, container registries and GitHub Apps.
const TOKEN_SEGMENTS: [&str; 7] =
    ["access-token", "access_token", "access_tokens", "accesstoken", "auth", "login", "token"];
/// Where `npm login` gets its token.
const NPM_LOGIN: &str = "org.couchdb.user:";
/// Each of the above contains one of these.
pub const TOKEN_WORDS: [&str; 4] = ["auth", "login", "token", NPM_LOGIN];
/// With one of these in its query, a GET asks for a token.
const TOKEN_PARAMETERS: [&str; 3] = ["grant_type=", "scope=", "service="];
const ACCESS_FIELDS: [&str; 6] =
    ["/access_token", "/accessToken", "/token", "/data/access_token", "/data/accessToken", "/data/token"];
const REFRESH_FIELDS: [&str; 4] =
    ["/refresh_token", "/refreshToken", "/data/refresh_token", "/data/refreshToken"];
/// What betrays a token in a format that cannot be edited, such as XML or JSONP.
const TOKEN_MARKS: [&str; 6] =
    ["access_token", "accessToken", "refresh_token", "refreshToken", "<token>", "\"token\":"];

/// A request whose response may hold tokens.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct TokenRequest {
    /// A GET without a query may be for a file, and gives a guest no way to pad or wrap a token.
    may_be_download: bool,
    /// Binds a refresh token to the folder of the path that issues it. Elsewhere an API might store it.
    refresh_purpose: String,
    takes_refresh_token: bool,
}

impl TokenRequest {
    /// A guest could spell a path in any way that the server accepts, so the match is loose. It is strict for a plain
    /// GET, which may be for a file that must arrive unchanged.
    pub fn recognize(request: &Request, listed: &[String]) -> Option<Self> {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().to_lowercase();
        let (path, query) = (decode(&request.path()), decode(&request.query().unwrap_or_default()));
        let (segments, method) = (segments_of(&path), request.method());
        let listed = Vec::from_iter(listed.iter().map(|own| own.to_lowercase()));
        let is_listed = listed.iter().any(|own| {
            let mut rest = segments.iter();
            segments_of(own).iter().all(|wanted| rest.any(|segment| stem(segment) == stem(wanted)))
        });
        let (last, folder) = segments.split_last().unwrap_or((&"", &[]));
        let is_known = match method == "GET" && !TOKEN_PARAMETERS.iter().any(|name| query.contains(name)) {
            true => TOKEN_SEGMENTS.contains(last),
            false => segments
                .iter()
                .any(|segment| TOKEN_SEGMENTS.contains(&stem(segment)) || segment.starts_with(NPM_LOGIN)),
        };
        let is_endpoint = TOKEN_SEGMENTS.contains(last) || *last == "refresh" || listed.contains(&path);
        ((is_known || is_listed) && !guest_may_send("authorization")).then(|| Self {
            may_be_download: method == "GET" && query.is_empty(),
            refresh_purpose: format!("refresh /{}", folder.join("/")),
            takes_refresh_token: method == "POST" && is_endpoint,
        })
    }

    /// The purpose of the refresh token that the request's body may hold.
    pub fn refresh_purpose(&self) -> Option<&str> {
        self.takes_refresh_token.then_some(&self.refresh_purpose)
    }

    /// Has `on_response` called, where [`Self::watched`] returns this request.
    pub fn watch(&self, request: &Request) -> Result<()> {
        request.watch_response_body();
        // A part of a token response could not be parsed.
        request.set_header("range", &[])?;
        set_note(&serde_json::to_vec(self).map_err(|error| error.to_string())?)
    }

    pub fn watched() -> Option<Self> {
        serde_json::from_slice(&note()).ok()
    }

    /// `more_fields` are JSON pointers. Fails if the response may hold a token that cannot be sealed.
    pub fn seal_in(&self, response: &Response, more_fields: &[String]) -> Result<()> {
        let cannot_seal =
            |reason: &str| match self.may_be_download || !(200..300).contains(&response.status()) {
                true => Ok(()),
                false => Err(format!("a token response {reason}; if it holds no token, set `seal = false`")),
            };
        if !response.is_body_whole() || response.header("content-encoding").is_some() {
            return cannot_seal("is compressed, is a stream, or has more than 1 MiB");
        }
        let bytes = response.body();
        let sealed = ACCESS_FIELDS
            .into_iter()
            .chain(REFRESH_FIELDS)
            .chain(more_fields.iter().map(String::as_str))
            .try_fold(String::from_utf8(bytes.clone()).ok(), |text, pointer| {
                text.map_or(Ok(None), |text| self.seal_field(&text, pointer))
            })?;
        // Without its NULs, UTF-16 is searched too.
        let has_token = |text: String| TOKEN_MARKS.iter().any(|mark| text.contains(mark));
        match sealed {
            Some(sealed) if sealed.as_bytes() != bytes => response.set_body(sealed.as_bytes()),
            None if has_token(String::from_utf8_lossy(&bytes).replace('\0', "")) => {
                cannot_seal("is neither JSON nor a form")
            }
            _ => Ok(()),
        }
    }

    /// `None` unless `text` is JSON or a form. Servers mislabel both, so the media type is ignored.
    fn seal_field(&self, text: &str, pointer: &str) -> Result<Option<String>> {
        let purpose = if REFRESH_FIELDS.contains(&pointer) { &self.refresh_purpose } else { ACCESS };
        let replace = &|value: &str| Ok(seal_once(value, purpose));
        match fields::in_json(text, pointer, replace)? {
            None if fields::is_form(text) && !text.contains(['<', '"']) => {
                fields::in_form(text, &pointer[1..], replace).map(Some)
            }
            json => Ok(json),
        }
    }
}

fn segments_of(path: &str) -> Vec<&str> {
    path.split(['/', '\\']).filter(|segment| !["", "."].contains(segment)).collect()
}

fn stem(segment: &str) -> &str {
    segment.split(['.', ';']).next().unwrap_or_default()
}

/// `text` with its sealed placeholders of that purpose replaced. `None` if it has none.
pub fn unsealed(text: &str, purpose: &str) -> Option<String> {
    let is_separator = |char: char| !char.is_ascii_alphanumeric() && !"-_".contains(char);
    let sealed = text.split(is_separator).filter(|word| word.starts_with(SEALED_PREFIX));
    let new = sealed.fold(text.to_owned(), |text, word| {
        unseal(word, purpose).map_or(text.clone(), |value| text.replace(word, &value))
    });
    (new != text).then_some(new)
}

/// Another injection for the host may have sealed the value already.
pub fn seal_once(value: &str, purpose: &str) -> Option<String> {
    (!value.is_empty() && !value.starts_with(SEALED_PREFIX)).then(|| seal(value, purpose)).flatten()
}
