//! The `http` interface of the plugin world: the request, the response, and a plugin's own outgoing requests.

use std::collections::HashSet;

use bytes::Bytes;
use http::header::{self, Entry, HeaderMap, HeaderName, HeaderValue};
use http::{StatusCode, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use porthole_config::Secret;
use wasmtime::component::Resource;

use super::porthole::plugin::injection::Host as InjectionHost;
use super::wit::{Field, Host, HostRequest, HostResponse, Message, Request, Response};
use super::{CacheConditions, Call, MAX_CACHED_ITEMS};
use crate::Edit;

/// The total size of the headers that one call may write.
const MAX_HEADER_BYTES: usize = 64 * 1024;
/// Added to the size of each header, so that empty headers count against the limit too.
const HEADER_OVERHEAD: usize = 32;
const MAX_BODY_BYTES: usize = 1 << 20;
const MAX_FETCHES: usize = 8;
/// What a value in a segment of a path must have escaped.
const IN_SEGMENT: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b':');

/// The headers that no plugin may set. They decide a message's routing and framing, whether its body can be scrubbed,
/// and whether it appears to come from Porthole.
const PROTECTED: [HeaderName; 8] = [
    header::HOST,
    header::CONTENT_LENGTH,
    header::CONTENT_ENCODING,
    header::TRANSFER_ENCODING,
    header::CONNECTION,
    header::UPGRADE,
    header::TE,
    HeaderName::from_static(porthole_wire::ERROR_HEADER),
];

impl Call {
    /// Replaces all values of a header. Returns the header's name if any of the values is new.
    fn replace_header(&mut self, name: &str, values: Vec<Vec<u8>>) -> Result<Option<HeaderName>, String> {
        let name = header_name(name)?;
        let values = values.into_iter().map(|value| header_value(&name, value, &mut self.header_bytes));
        let values: Vec<_> = values.collect::<Result<_, _>>()?;
        let before = match self.message.headers.entry(&name) {
            Entry::Occupied(entry) => entry.remove_entry_mult().1.collect(),
            Entry::Vacant(_) => Vec::new(),
        };
        let is_new = values.iter().any(|value| !before.contains(value));
        if self.replaced.len() <= MAX_CACHED_ITEMS && self.replaced.iter().all(|(known, _)| *known != name) {
            self.replaced.push((name.clone(), before));
        }
        for value in values {
            self.conceal_credentials(&name, &value);
            self.message.headers.append(&name, value);
        }
        Ok(is_new.then_some(name))
    }

    fn replace_body(&mut self, body: Vec<u8>) -> Result<(), String> {
        if !self.message.is_body_whole {
            return Err("only a body that has been buffered whole can be replaced".into());
        } else if body.len() > self.message.body.len() + MAX_BODY_BYTES {
            return Err(format!("a body can grow by {MAX_BODY_BYTES} bytes"));
        }
        self.message.headers.remove(header::TRANSFER_ENCODING);
        self.message.headers.insert(header::CONTENT_LENGTH, body.len().into());
        self.message.new_body = Some(body.into());
        Ok(())
    }

    fn record_edit(&self, edit: Option<Edit>) {
        let edits = &mut self.state.effects.lock().edits;
        let new = edit.filter(|edit| !edits.contains(edit));
        edits.extend(new);
    }

    fn conceal_credentials(&self, name: &HeaderName, value: &HeaderValue) {
        if name == header::AUTHORIZATION
            && let Ok(value) = str::from_utf8(value.as_bytes())
        {
            let credentials = value.split_once(' ').map_or(value, |(_, credentials)| credentials);
            self.state.conceal(Secret::new(credentials.into()));
        }
    }
}

impl Host for Call {
    fn may_fetch(&mut self, url: String) -> bool {
        url.parse().is_ok_and(|url| self.state.grant.may_fetch(&url))
    }

    async fn fetch(
        &mut self,
        method: String,
        url: String,
        headers: Vec<Field>,
        body: Vec<u8>,
    ) -> Result<Message, String> {
        let url = url.parse::<Uri>().ok().filter(|url| self.state.grant.may_fetch(url));
        let url = url.ok_or("the injection's `fetch` does not list that host, or the URL is not https")?;
        self.fetches += 1;
        if self.fetches > MAX_FETCHES || body.len() > MAX_BODY_BYTES {
            return Err(format!("one call can fetch {MAX_FETCHES} times, with {MAX_BODY_BYTES} bytes each"));
        }
        let request = http::Request::builder().method(&*method).uri(url).body(body.into());
        let mut request = request.map_err(|_| "that is not an HTTP method")?;
        *request.headers_mut() = header_map(headers)?;
        request.headers().iter().for_each(|(name, value)| self.conceal_credentials(name, value));
        let (head, body) = self.state.grant.services.fetch(request).await?.into_parts();
        Ok(Message { status: head.status.as_u16(), headers: fields(&head.headers), body: body.into() })
    }
}

impl HostRequest for Call {
    fn method(&mut self, _: Resource<Request>) -> String {
        self.message.method.as_str().into()
    }

    fn authority(&mut self, _: Resource<Request>) -> String {
        let host = self.message.headers.get(header::HOST);
        host.and_then(|host| host.to_str().ok()).unwrap_or_default().to_owned()
    }

    fn path(&mut self, _: Resource<Request>) -> String {
        self.message.uri.path().to_owned()
    }

    fn query(&mut self, _: Resource<Request>) -> Option<String> {
        self.message.uri.query().map(String::from)
    }

    fn headers(&mut self, _: Resource<Request>) -> Vec<Field> {
        fields(&self.message.headers)
    }

    fn headers_named(&mut self, _: Resource<Request>, mut names: Vec<String>) -> Vec<Field> {
        let headers = &self.message.headers;
        names.retain(|name| headers.contains_key(name));
        // A name that is repeated must not multiply the headers.
        let mut seen = HashSet::new();
        let names =
            names.into_iter().map(|name| name.to_ascii_lowercase()).filter(|name| seen.insert(name.clone()));
        let fields_of = |name: String| {
            headers.get_all(&name).iter().map(move |value| (name.clone(), value.as_bytes().into()))
        };
        names.flat_map(fields_of).collect()
    }

    fn set_header(&mut self, _: Resource<Request>, name: String, values: Vec<Vec<u8>>) -> Result<(), String> {
        self.replace_header(&name, values).map(|changed| self.record_edit(changed.map(Edit::Header)))
    }

    fn set_query(&mut self, _: Resource<Request>, query: Option<String>) -> Result<(), String> {
        let target =
            [self.message.uri.path()].into_iter().chain(query.as_deref()).collect::<Vec<_>>().join("?");
        let uri = target.parse::<Uri>().ok().filter(|uri| uri.query() == query.as_deref());
        let uri = uri.ok_or("that query is too long, or has characters that need escaping")?;
        self.record_edit((query.is_some() && uri != self.message.uri).then_some(Edit::Query));
        (self.message.uri, self.message.is_query_set) = (uri, true);
        Ok(())
    }

    fn body(&mut self, _: Resource<Request>) -> Vec<u8> {
        self.message.body.to_vec()
    }

    fn is_body_whole(&mut self, _: Resource<Request>) -> bool {
        self.message.is_body_whole
    }

    fn watch_response(&mut self, _: Resource<Request>) {
        self.state.effects.lock().watches.response = true;
    }

    fn watch_response_header(&mut self, _: Resource<Request>, name: String) {
        self.state.effects.lock().watches.response_header = name.parse().ok();
    }

    fn watch_response_body(&mut self, _: Resource<Request>) {
        self.state.effects.lock().watches.response_body = true;
    }

    fn filter_messages(&mut self, _: Resource<Request>) {
        self.state.effects.lock().watches.messages = true;
        self.record_edit(Some(Edit::Body));
    }

    fn replace_in_path(
        &mut self,
        _: Resource<Request>,
        segment: u32,
        placeholder: String,
        value: String,
    ) -> Result<(), String> {
        let mut segments = Vec::from_iter(self.message.uri.path().split('/').map(String::from));
        let is_own = InjectionHost::is_placeholder(self, placeholder.clone());
        // A client may escape a colon.
        let forms = [placeholder.replace(':', "%3A"), placeholder];
        let segment = segments.get_mut(segment as usize + 1).filter(|_| is_own);
        let found =
            segment.and_then(|segment| Some((forms.iter().find(|form| segment.contains(*form))?, segment)));
        let (form, segment) = found.ok_or("that segment of the path holds no placeholder")?;
        *segment = segment.replacen(form, &utf8_percent_encode(&value, IN_SEGMENT).to_string(), 1);
        let target =
            [&*segments.join("/")].into_iter().chain(self.message.uri.query()).collect::<Vec<_>>().join("?");
        self.message.uri = target.parse().map_err(|_| "that path is too long")?;
        self.record_edit(Some(Edit::Path));
        Ok(())
    }

    fn set_body(&mut self, _: Resource<Request>, body: Vec<u8>) -> Result<(), String> {
        self.replace_body(body).map(|()| self.record_edit(Some(Edit::Body)))
    }

    fn filter_body(&mut self, _: Resource<Request>) {
        self.message.filters_body = true;
        self.record_edit(Some(Edit::Body));
    }

    fn cache_edits(&mut self, _: Resource<Request>, vary: Vec<String>, unless_path_has: Vec<String>) {
        self.cache_conditions = Some(CacheConditions { vary, unless_path_has });
    }

    fn drop(&mut self, _: Resource<Request>) -> wasmtime::Result<()> {
        Ok(())
    }
}

impl HostResponse for Call {
    fn status(&mut self, _: Resource<Response>) -> u16 {
        self.message.status.as_u16()
    }

    fn headers(&mut self, _: Resource<Response>) -> Vec<Field> {
        fields(&self.message.headers)
    }

    fn set_header(
        &mut self,
        _: Resource<Response>,
        name: String,
        values: Vec<Vec<u8>>,
    ) -> Result<(), String> {
        self.replace_header(&name, values).map(drop)
    }

    fn body(&mut self, _: Resource<Response>) -> Vec<u8> {
        self.message.body.to_vec()
    }

    fn is_body_whole(&mut self, _: Resource<Response>) -> bool {
        self.message.is_body_whole
    }

    fn set_body(&mut self, _: Resource<Response>, body: Vec<u8>) -> Result<(), String> {
        self.replace_body(body)
    }

    fn drop(&mut self, _: Resource<Response>) -> wasmtime::Result<()> {
        Ok(())
    }
}

impl TryFrom<Message> for http::Response<Bytes> {
    type Error = String;

    fn try_from(Message { status, headers, body }: Message) -> Result<Self, String> {
        let status = StatusCode::from_u16(status).ok();
        let status = status.filter(|status| !status.is_informational() && body.len() <= MAX_BODY_BYTES);
        let mut response = Self::new(body.into());
        *response.status_mut() = status
            .ok_or(format!("a response needs a status of 200 or more, and at most {MAX_BODY_BYTES} bytes"))?;
        *response.headers_mut() = header_map(headers)?;
        Ok(response)
    }
}

fn fields(headers: &HeaderMap) -> Vec<Field> {
    headers.iter().map(|(name, value)| (name.as_str().into(), value.as_bytes().into())).collect()
}

fn header_map(fields: Vec<Field>) -> Result<HeaderMap, String> {
    let mut written = 0;
    let convert = |(name, value): Field| {
        header_name(&name).and_then(|name| Ok((name.clone(), header_value(&name, value, &mut written)?)))
    };
    fields.into_iter().map(convert).collect()
}

fn header_name(name: &str) -> Result<HeaderName, String> {
    match HeaderName::try_from(name) {
        Ok(name) if PROTECTED.contains(&name) => Err(format!("a plugin may not change `{name}`")),
        name => name.map_err(|_| "that is not a valid header name".into()),
    }
}

fn header_value(name: &HeaderName, value: Vec<u8>, written: &mut usize) -> Result<HeaderValue, String> {
    *written += name.as_str().len() + value.len() + HEADER_OVERHEAD;
    if *written > MAX_HEADER_BYTES {
        return Err(format!("a plugin may write at most {MAX_HEADER_BYTES} bytes of headers"));
    }
    let mut value = HeaderValue::try_from(value)
        .map_err(|_| format!("the value for `{name}` has a line break or control character"))?;
    // A sensitive value stays out of HPACK's dynamic table, where a compression side channel could reveal it.
    value.set_sensitive(true);
    Ok(value)
}
