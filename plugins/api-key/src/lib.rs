//! Puts an API key into a request: in a header, Basic credentials, the query, the path, a field of the body or of a
//! WebSocket's messages, or in place of the placeholder in a header that carries credentials.

mod body;
mod cookies;
mod fields;
mod issued;
mod path;

use std::cell::OnceCell;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use porthole_plugin::credentials::{basic, escape};
use porthole_plugin::{
    Outcome, Plugin, Request, Response, Result, echo_as, is_placeholder, placeholder, secret,
};

use crate::issued::TokenRequest;

/// The headers in which the placeholder is replaced by default. These are exact names and not a pattern, because the
/// guest chooses the header, and APIs store and echo headers such as `x-amz-meta-api-key`.
const CREDENTIAL_HEADERS: [&str; 21] = [
    "api-key",
    "api-token",
    "apikey",
    "authorization",
    "circle-token",
    "dd-api-key",
    "fastly-key",
    "ocp-apim-subscription-key",
    "private-token",
    "sec-websocket-protocol",
    "x-access-token",
    "x-api-key",
    "x-api-token",
    "x-apikey",
    "x-auth-key",
    "x-auth-token",
    "x-figma-token",
    "x-goog-api-key",
    "x-subscription-token",
    "x-vault-token",
    "xi-api-key",
];

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ApiKey {
    header: Option<String>,
    prefix: Option<String>,
    /// More headers in which to replace the placeholder.
    #[serde(default)]
    headers: Vec<String>,
    query: Option<String>,
    /// Sends Basic credentials with this user name, and the key as the password.
    username: Option<String>,
    /// Sends Basic credentials with this password, and the key as the user name.
    password: Option<String>,
    path: Option<String>,
    /// A field of a URL-encoded or multipart form.
    form: Option<String>,
    /// A JSON pointer into the body.
    json: Option<String>,
    /// A JSON pointer into a WebSocket's text messages.
    message: Option<String>,
    /// More paths whose responses hold tokens.
    #[serde(default)]
    token_paths: Vec<String>,
    /// More JSON pointers to tokens in those responses.
    #[serde(default)]
    token_fields: Vec<String>,
    /// By default true.
    seal: Option<bool>,
    #[serde(skip)]
    credential_headers: OnceCell<Vec<String>>,
}

porthole_plugin::export!(ApiKey);

impl Plugin for ApiKey {
    const SECRETS: &[&str] = &["key"];
    const KEEPS_INSTANCE: bool = true;

    fn check(&self) -> Result<()> {
        let is_name = |name: &str| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        if let Some(name) = self.query.iter().find(|name| !is_name(name)) {
            return Err(format!("{name:?} is not the name of a parameter"));
        }
        self.header.iter().chain(&self.headers).try_for_each(|name| porthole_plugin::require_header(name))?;
        self.path.iter().try_for_each(|pattern| path::check(pattern))?;
        if let Some(pointer) = self
            .json
            .iter()
            .chain(&self.message)
            .chain(&self.token_fields)
            .find(|pointer| !pointer.starts_with('/'))
        {
            return Err(format!("{pointer:?} is not a JSON pointer: start it with /"));
        }
        let overwritten =
            [&self.header, &self.query, &self.username, &self.password].into_iter().flatten().count();
        let swapped = [&self.path, &self.form, &self.json, &self.message].into_iter().flatten().count();
        match overwritten + swapped + usize::from(!self.headers.is_empty()) {
            _ if self.prefix.is_some() && self.header.is_none() => Err("`prefix` needs a `header` to go in".into()),
            2.. => Err("give only one of `header`, `headers`, `query`, `username`, `password`, `path`, `form`, `json` and `message`".into()),
            _ if overwritten == 0 && placeholder().is_none() => {
                Err("it needs `env`, to swap a placeholder, or `header`, `query` or `username` in its config".into())
            }
            _ => Ok(()),
        }
    }

    fn on_request(&self, request: &Request) -> Result<Outcome> {
        let seals = self.seal != Some(false);
        let token_request = seals.then(|| TokenRequest::recognize(request, &self.token_paths)).flatten();
        let refresh_purpose = token_request.as_ref().and_then(TokenRequest::refresh_purpose);
        let fields = body::Fields { form: self.form.as_deref(), json: self.json.as_deref(), refresh_purpose };
        if let Some(wanted) = fields.wanted_bytes(request) {
            return Ok(Outcome::NeedBody(wanted));
        }
        let key = secret("key")?;
        if let Err(reason) =
            self.edit_path(request, &key).and_then(|()| fields.edit(request, &|sent| key_for(sent, &key)))
        {
            return Ok(Outcome::refuse(reason));
        }
        self.edit_head(request, &key)?;
        if [&self.path, &self.query, &self.form, &self.json].iter().any(|place| place.is_some()) {
            placeholder().inspect(|placeholder| echo_as(&key, placeholder));
        }
        if seals {
            cookies::unseal_in(request)?;
        }
        token_request.iter().try_for_each(|token_request| token_request.watch(request))?;
        if token_request.is_none() && self.reads_only_headers() {
            let vary = self.credential_headers().iter().cloned().chain(cookies::HEADERS.map(String::from));
            let token_words = issued::TOKEN_WORDS.iter().filter(|_| seals).map(|word| word.to_string());
            request.cache_edits(&Vec::from_iter(vary), &Vec::from_iter(token_words));
        }
        Ok(Outcome::Forward)
    }

    fn on_response(&self, response: &Response) -> Result<()> {
        cookies::seal_in(response)?;
        TokenRequest::watched().map_or(Ok(()), |request| request.seal_in(response, &self.token_fields))
    }

    fn on_message(&self, text: String) -> Result<String> {
        let (pointer, key) = (self.message.as_deref().unwrap_or_default(), secret("key")?);
        Ok(fields::in_json(&text, pointer, &|value| key_for(value, &key))?.unwrap_or(text))
    }
}

impl ApiKey {
    /// Whether the headers alone decide the edits, unless the request is for a token.
    fn reads_only_headers(&self) -> bool {
        let elsewhere = [&self.path, &self.query, &self.form, &self.json, &self.message];
        elsewhere.iter().all(|place| place.is_none()) && self.token_paths.is_empty()
    }

    fn credential_headers(&self) -> &[String] {
        self.credential_headers.get_or_init(|| {
            let own = self.headers.iter().chain(&self.header).cloned();
            own.chain(CREDENTIAL_HEADERS.map(String::from)).collect()
        })
    }

    /// An error is the reason to refuse the request.
    fn edit_path(&self, request: &Request, key: &str) -> Result<()> {
        let found = self.path.as_ref().map(|pattern| path::find(pattern, &request.path())).transpose()?;
        let Some((segment, sent)) = found.flatten() else { return Ok(()) };
        key_for(&sent, key)?.map_or(Ok(()), |key| request.replace_in_path(segment, &sent, &key))
    }

    fn edit_head(&self, request: &Request, key: &str) -> Result<()> {
        let unsealed = self.edit_headers(request, |text| issued::unsealed(text, issued::ACCESS))?;
        let own_header = self.header.as_deref().unwrap_or("authorization");
        let has_token = unsealed.iter().any(|name| name.eq_ignore_ascii_case(own_header));
        match self {
            Self { query: Some(name), .. } => set_parameter(request, name, key),
            Self { message: Some(_), .. } => {
                request.filter_messages();
                Ok(())
            }
            Self {
                header: None, username: None, password: None, path: None, form: None, json: None, ..
            } => {
                let placeholder = placeholder().ok_or("no placeholder")?;
                let swap = |text: &str| text.contains(&placeholder).then(|| text.replace(&placeholder, key));
                self.edit_headers(request, swap).map(drop)
            }
            // A token that the API has issued takes the key's place.
            _ if has_token => Ok(()),
            Self { header: Some(header), prefix, .. } => {
                request.set(header, prefix.clone().unwrap_or_default() + key)
            }
            Self { username: Some(username), .. } => request.set("authorization", basic(username, key)),
            Self { password: Some(password), .. } => request.set("authorization", basic(key, password)),
            _ => Ok(()),
        }
    }

    /// Edits the headers that carry credentials. Returns the names of those that changed.
    fn edit_headers(&self, request: &Request, edit: impl Fn(&str) -> Option<String>) -> Result<Vec<String>> {
        let (mut headers, mut changed) = (BTreeMap::<String, Vec<Vec<u8>>>::new(), Vec::new());
        for (name, value) in request.headers_named(self.credential_headers()) {
            headers.entry(name).or_default().push(value);
        }
        for (name, values) in headers {
            let edited: Vec<_> =
                values.iter().map(|value| edit_value(value, &edit).unwrap_or(value.clone())).collect();
            if edited != values {
                request.set_header(&name, &edited)?;
                changed.push(name);
            }
        }
        Ok(changed)
    }
}

/// What belongs in the key's place, where the guest has sent `sent`. A key of the guest's own is an error, since with
/// it the guest could upload data to its own account.
fn key_for(sent: &str, key: &str) -> Result<Option<String>> {
    match sent {
        "" => Ok(None),
        _ if is_placeholder(sent) => Ok(Some(key.into())),
        _ => Err("the key's place holds something other than this sandbox's placeholder".into()),
    }
}

fn set_parameter(request: &Request, name: &str, key: &str) -> Result<()> {
    let (query, own) = (request.query(), format!("{name}={}", escape(key)));
    let others =
        query.iter().flat_map(|query| query.split('&')).filter(|pair| pair.split('=').next() != Some(name));
    request.set_query(Some(&others.chain([&*own]).collect::<Vec<_>>().join("&")))
}

/// Edits a header's value, or what its Basic credentials encode. `None` if nothing changes.
fn edit_value(value: &[u8], edit: impl Fn(&str) -> Option<String>) -> Option<Vec<u8>> {
    let value = str::from_utf8(value).ok()?;
    let in_basic = basic_credentials(value).and_then(|credentials| edit(&credentials));
    in_basic
        .map(|credentials| format!("Basic {}", BASE64.encode(credentials)))
        .or_else(|| edit(value))
        .map(String::into_bytes)
}

fn basic_credentials(value: &str) -> Option<String> {
    let (_, encoded) = value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(BASE64.decode(encoded.trim()).ok()?).ok()
}
