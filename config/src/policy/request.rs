//! What rules see of an HTTP request, and the rules that are narrowed to some requests.

use std::collections::HashMap;
use std::str::FromStr;

use super::file::Effect;
use super::path::{PathPattern, PathTree};
use crate::Invalid;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestLine {
    pub method: String,
    /// Without the query.
    pub path: String,
    /// Methods that its headers ask the server to take it for.
    pub overrides: Vec<String>,
}

impl RequestLine {
    pub fn new(method: &str, path: &str) -> Self {
        Self { method: method.into(), path: path.into(), overrides: Vec::new() }
    }

    /// The method as it came, and then all that a server may take it for.
    /// `None` if it asks for several.
    pub(super) fn methods(&self) -> Option<Vec<String>> {
        let mut methods = vec![self.method.clone()];
        methods.extend(
            [&self.method].into_iter().chain(&self.overrides).map(|method| method.to_ascii_uppercase()),
        );
        methods.dedup();
        self.overrides.windows(2).all(|pair| pair[0] == pair[1]).then_some(methods)
    }
}

checked_string! {
    /// In upper case.
    pub(super) Method, "an HTTP method such as \"GET\""
}

impl FromStr for Method {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-') {
            refuse!("{text:?} is not a method: write one such as \"GET\", or leave `methods` out for all");
        }
        Ok(Self(text.to_ascii_uppercase().into()))
    }
}

/// Finds the greatest `T` among the rules that match a request.
#[derive(Debug)]
pub(super) struct Requests<T> {
    effect: Effect,
    tree: PathTree<Methods<T>>,
}

#[derive(Debug)]
struct Methods<T> {
    any: Option<T>,
    named: HashMap<Method, Option<T>>,
}

impl<T> Default for Methods<T> {
    fn default() -> Self {
        Self { any: None, named: HashMap::new() }
    }
}

impl<T: Copy + Ord> Requests<T> {
    pub(super) fn new(effect: Effect) -> Self {
        Self { effect, tree: PathTree::default() }
    }

    pub(super) fn add(&mut self, methods: &[Method], paths: &[PathPattern], value: T) {
        let any = paths.is_empty().then(PathPattern::any);
        for mut spelling in paths.iter().chain(&any).flat_map(PathPattern::spellings) {
            if self.effect == Effect::Deny {
                spelling.make_ascii_lowercase();
            }
            let found = self.tree.entry(&spelling);
            if methods.is_empty() {
                found.any = found.any.max(Some(value));
            }
            for method in methods {
                let best = found.named.entry(method.clone()).or_default();
                *best = (*best).max(Some(value));
            }
        }
    }

    pub(super) fn find(&self, method: &str, path: &[u8]) -> Option<T> {
        let find = |path: &[u8]| {
            let best = |found: &Methods<T>| found.any.max(found.named.get(method).copied().flatten());
            self.tree.matching(path).filter_map(best).max()
        };
        match self.effect {
            // `OPTIONS *` is about the whole server.
            _ if path == b"*" => find(b"/"),
            Effect::Allow => find(path),
            // Many servers ignore case and a final slash, and neither may be a way round a denial.
            Effect::Deny => {
                let slashed =
                    [&path.strip_suffix(b"/").unwrap_or(path).to_ascii_lowercase()[..], b"/"].concat();
                find(&slashed).max(find(&slashed[..slashed.len() - 1]))
            }
        }
    }
}
