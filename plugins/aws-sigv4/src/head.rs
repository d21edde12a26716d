//! A copy of the request's head that follows the plugin's edits, since each call of the host is slow.

use percent_encoding::percent_decode_str;
use porthole_plugin::{Request, Result};

/// A name and a value, percent-decoded.
pub type Parameter = (Vec<u8>, Vec<u8>);

pub struct Head<'a> {
    pub request: &'a Request,
    pub method: String,
    pub query: Option<String>,
    pub parameters: Vec<Parameter>,
    headers: Vec<(String, Vec<u8>)>,
}

impl<'a> Head<'a> {
    pub fn of(request: &'a Request) -> Self {
        let query = request.query();
        let parameters = query.iter().flat_map(|query| decode_pairs(query)).collect();
        Self { request, method: request.method(), query, parameters, headers: request.headers() }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.headers.iter().map(|(name, _)| name.as_str())
    }

    pub fn values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.headers.iter().filter(move |(own, _)| own == name).map(|(_, value)| &value[..])
    }

    /// The first value of a header.
    pub fn header(&self, name: &str) -> Option<String> {
        self.values(name).next().map(text)
    }

    pub fn set(&mut self, name: &str, value: impl Into<Vec<u8>>) -> Result<()> {
        let (name, value) = (name.to_ascii_lowercase(), value.into());
        self.request.set_header(&name, std::slice::from_ref(&value))?;
        self.headers.retain(|(own, _)| *own != name);
        self.headers.push((name, value));
        Ok(())
    }

    pub fn remove(&mut self, name: &str) -> Result<()> {
        match self.headers.extract_if(.., |(own, _)| own == name).count() {
            0 => Ok(()),
            _ => self.request.set_header(name, &[]),
        }
    }

    /// Leaves the other parameters as they were sent.
    pub fn remove_parameters(&mut self, is_removed: impl Fn(&str) -> bool) -> Result<()> {
        let query = self.query.as_deref().unwrap_or_default();
        let is_kept = |pair: &&str| !decode_pairs(pair).any(|(name, _)| is_removed(&text(&name)));
        let rest = Vec::from_iter(query.split('&').filter(is_kept)).join("&");
        if rest != query {
            self.parameters = decode_pairs(&rest).collect();
            self.query = Some(rest).filter(|rest| !rest.is_empty());
            self.request.set_query(self.query.as_deref())?;
        }
        Ok(())
    }
}

/// The parameters of a query or a form.
pub fn decode_pairs(text: &str) -> impl Iterator<Item = Parameter> {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).collect();
    let pairs = text
        .split('&')
        .filter(|pair| !pair.is_empty())
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    pairs.map(move |(name, value)| (decode(name), decode(value)))
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
