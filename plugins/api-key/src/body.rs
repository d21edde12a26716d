//! Puts the key, and a sealed refresh token, into their fields of a request's body.

use porthole_plugin::{Request, Result, unseal};

use crate::fields::{self, Replace, has_type};

const MAX_BYTES: u32 = 16 << 20;

/// The fields to edit in one request.
pub struct Fields<'a> {
    pub form: Option<&'a str>,
    pub json: Option<&'a str>,
    /// The purpose with which to unseal `refresh_token`. No other field is unsealed, since an API may store it.
    pub refresh_purpose: Option<&'a str>,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Form,
    Multipart,
    Json,
    /// Some clients send JSON under another type, and many servers accept that.
    MaybeJson,
}

impl Fields<'_> {
    /// How many bytes of the body must be buffered before [`Self::edit`], if more are needed.
    pub fn wanted_bytes(&self, request: &Request) -> Option<u32> {
        let format = self.format(request).filter(|_| !request.is_body_whole())?;
        let start = request.body();
        match (format, start.first()) {
            (Format::MaybeJson, None) => Some(1),
            (Format::MaybeJson, Some(first)) if !b"{[ \t\r\n".contains(first) => None,
            _ => (start.len() < MAX_BYTES as usize).then_some(MAX_BYTES),
        }
    }

    /// An error is the reason to refuse the request.
    pub fn edit(&self, request: &Request, key_for: Replace<'_>) -> Result<()> {
        let Some(format) = self.format(request) else { return Ok(()) };
        let is_strict = match format {
            Format::Form | Format::Multipart => self.form.is_some(),
            Format::Json => self.json.is_some(),
            Format::MaybeJson => false,
        };
        let body = request.body();
        let is_readable = request.is_body_whole()
            && request.header("content-encoding").is_none()
            && content_types(request).len() <= 1;
        let edited = match format {
            _ if body.is_empty() => return Ok(()),
            _ if !is_readable => None,
            Format::Multipart => {
                let boundary = fields::boundary(&content_types(request).join(";"));
                boundary
                    .zip(self.form)
                    .map(|(boundary, name)| fields::in_multipart(&body, &boundary, name, key_for))
                    .transpose()?
            }
            _ => str::from_utf8(&body)
                .map_or(Ok(None), |text| self.edit_text(text, format, key_for))?
                .map(String::into_bytes),
        };
        match edited {
            Some(edited) if edited != body => request.set_body(&edited),
            None if is_strict => Err("a body that may hold the key must be well-formed, of one type, uncompressed, and under 16 MiB".into()),
            _ => Ok(()),
        }
    }

    fn edit_text(&self, text: &str, format: Format, key_for: Replace<'_>) -> Result<Option<String>> {
        let (key, tokens, edit): (_, _, fn(&str, &str, Replace<'_>) -> _) = match format {
            Format::Form => (self.form, ["refresh_token", "refreshToken"], |text, name, replace| {
                fields::is_form(text).then(|| fields::in_form(text, name, replace)).transpose()
            }),
            _ => (self.json, ["/refresh_token", "/refreshToken"], fields::in_json),
        };
        let text = key.map_or(Ok(Some(text.into())), |key| edit(text, key, key_for))?;
        let Some(purpose) = self.refresh_purpose else { return Ok(text) };
        tokens.into_iter().try_fold(text, |text, token| {
            text.map_or(Ok(None), |text| edit(&text, token, &|value| Ok(unseal(value, purpose))))
        })
    }

    /// `None` if the body has nothing to edit.
    fn format(&self, request: &Request) -> Option<Format> {
        let refreshes = self.refresh_purpose.is_some();
        let has_fields = self.form.is_some() || self.json.is_some() || refreshes;
        let is = |part| has_fields && has_type(request.header("content-type"), part);
        if is("json") {
            (self.json.is_some() || refreshes).then_some(Format::Json)
        } else if is("urlencoded") && (self.json.is_none() || refreshes && !request.body().starts_with(b"{"))
        {
            Some(Format::Form)
        } else if is("multipart/form-data") {
            self.form.map(|_| Format::Multipart)
        } else {
            self.json.map(|_| Format::MaybeJson)
        }
    }
}

fn content_types(request: &Request) -> Vec<String> {
    let headers = request.headers_named(&["content-type".into()]).into_iter();
    headers.map(|(_, value)| String::from_utf8_lossy(&value).into_owned()).collect()
}
