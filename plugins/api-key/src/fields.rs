//! Replaces the value of one named field in a form or in JSON, and leaves every other byte as it is.

use std::fmt;

use memchr::memmem;
use percent_encoding::percent_decode_str;
use porthole_plugin::Result;
use porthole_plugin::credentials::escape;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Gets a field's value, and returns the new value if there is one.
pub type Replace<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

/// Whether a media type, without its parameters, contains `part`.
pub fn has_type(content_type: Option<String>, part: &str) -> bool {
    content_type.is_some_and(|kind| {
        kind.to_ascii_lowercase().split(';').next().is_some_and(|kind| kind.contains(part))
    })
}

/// Whether `text` starts with a field's name. JSON or XML that quotes `&name=` does not, whatever its declared type.
pub fn is_form(text: &str) -> bool {
    let name = text.split(['=', '&']).next().unwrap_or_default();
    !name.starts_with('[')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.%+$[]".contains(&byte))
        && text.contains('=')
}

/// Servers differ in which of several fields of one name they read, so `replace` sees them all.
pub fn in_form(form: &str, name: &str, replace: Replace<'_>) -> Result<String> {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned();
    let edit = |pair: &str| match pair.split_once('=').filter(|(own, _)| decode(own) == name) {
        Some((own, value)) => {
            Ok(replace(&decode(value))?.map_or(pair.into(), |new| format!("{own}={}", escape(new))))
        }
        None => Ok(pair.to_owned()),
    };
    Ok(form.split('&').map(edit).collect::<Result<Vec<_>>>()?.join("&"))
}

/// The boundary in a multipart `Content-Type`, unless a server could find another one there.
pub fn boundary(content_type: &str) -> Option<String> {
    let (_, parameters) = content_type.split_once(';')?;
    let mut parameters = parameters
        .split(';')
        .map(str::trim)
        .filter(|parameter| !parameter.to_ascii_lowercase().starts_with("charset="));
    let boundary = parameters.next()?.strip_prefix("boundary=")?.trim_matches('"');
    let is_plain = !boundary.is_empty()
        && boundary.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+=".contains(&byte));
    (is_plain
        && parameters.next().is_none()
        && content_type.matches("boundary").count() == 1 + boundary.matches("boundary").count())
    .then(|| boundary.into())
}

/// Edits only parts whose headers are beyond doubt, since a server would store a part that it takes for a file.
pub fn in_multipart(body: &[u8], boundary: &str, name: &str, replace: Replace<'_>) -> Result<Vec<u8>> {
    let (delimiter, mut edited) = (format!("\r\n--{boundary}"), [b"\r\n", body].concat());
    let starts = Vec::from_iter(memmem::find_iter(&edited, &delimiter));
    for pair in starts.windows(2).rev() {
        let part = str::from_utf8(&edited[pair[0] + delimiter.len()..pair[1]]).unwrap_or_default();
        let Some((head, value)) = part.strip_prefix("\r\n").and_then(|part| part.split_once("\r\n\r\n"))
        else {
            continue;
        };
        let mut lines = head.split("\r\n").filter(|line| !is_harmless(line));
        let disposition = lines.next().and_then(|line| line.split_once(": form-data; name="));
        let is_field = disposition.is_some_and(|(header, own)| {
            header.eq_ignore_ascii_case("content-disposition")
                && [name, &format!("\"{name}\"")].contains(&own)
        });
        if is_field
            && lines.next().is_none()
            && let Some(new) = replace(value)?
        {
            edited.splice(pair[1] - value.len()..pair[1], new.bytes());
        }
    }
    Ok(edited.split_off(2))
}

fn is_harmless(header: &str) -> bool {
    let starts = ["content-type: text/plain", "content-length: "];
    !header.contains('\n') && starts.iter().any(|start| header.to_ascii_lowercase().starts_with(start))
}

/// Edits the strings at a JSON pointer. `None` if `json` is not JSON.
pub fn in_json(json: &str, pointer: &str, replace: Replace<'_>) -> Result<Option<String>> {
    let Ok(root) = serde_json::from_str::<&RawValue>(json) else { return Ok(None) };
    let mut found = vec![root];
    for key in pointer.split('/').skip(1).map(|key| key.replace("~1", "/").replace("~0", "~")) {
        found = found.into_iter().flat_map(|value| children(value, &key)).collect();
    }
    let mut edited = json.to_owned();
    for source in found.into_iter().rev().map(RawValue::get) {
        let Ok(old) = serde_json::from_str::<String>(source) else { continue };
        if let Some(new) = replace(&old)? {
            let start = source.as_ptr().addr() - json.as_ptr().addr();
            edited.replace_range(start..start + source.len(), &serde_json::Value::from(new).to_string());
        }
    }
    Ok(Some(edited))
}

fn children<'a>(value: &'a RawValue, key: &str) -> Vec<&'a RawValue> {
    let members = serde_json::Deserializer::from_str(value.get()).deserialize_map(Members(key));
    members.unwrap_or_else(|_| {
        let items: Vec<&RawValue> = serde_json::from_str(value.get()).unwrap_or_default();
        Vec::from_iter(key.parse().ok().and_then(|index: usize| items.get(index).copied()))
    })
}

/// Collects every value of a key, which a map would reduce to one.
struct Members<'a>(&'a str);

impl<'de> Visitor<'de> for Members<'_> {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> std::result::Result<Self::Value, A::Error> {
        let mut found = Vec::new();
        while let Some((key, value)) = members.next_entry::<String, _>()? {
            found.extend((key == self.0).then_some::<&RawValue>(value));
        }
        Ok(found)
    }
}

#[cfg(fuzzing)]
pub mod invariants {
    use serde_json::Value;

    use super::*;

    /// A body is unchanged unless a value is replaced, and then only the named field differs.
    pub fn check(body: &[u8]) {
        let (keep, replace) = (&|_: &str| Ok(None), &|_: &str| Ok(Some("\"new&".into())));
        assert_eq!(in_multipart(body, "b", "key", keep).as_deref(), Ok(body));
        let Ok(text) = str::from_utf8(body) else { return };
        assert_eq!(in_form(text, "key", keep).as_deref(), Ok(text));
        assert!(
            in_form(text, "key", replace)
                .is_ok_and(|form| form.split('&').count() == text.split('&').count())
        );

        let Ok(mut expected) = serde_json::from_str::<Value>(text) else { return };
        expected
            .pointer_mut("/a/0/key")
            .into_iter()
            .filter(|value| value.is_string())
            .for_each(|value| *value = "\"new&".into());
        let edited = in_json(text, "/a/0/key", replace).ok().flatten();
        assert_eq!(edited.and_then(|json| serde_json::from_str(&json).ok()), Some(expected));
    }
}
