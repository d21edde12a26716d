//! Indexes rules by the methods and paths that they match.

use std::collections::HashMap;

use smart_default::SmartDefault;

use super::path::{PathPattern, PathTree};
use super::rule::{Effect, Method};

/// Maps methods and path patterns to values. A lookup returns the greatest value that matches.
#[derive(Debug)]
pub(super) struct RequestIndex<T> {
    effect: Effect,
    tree: PathTree<Methods<T>>,
}

#[derive(Debug, SmartDefault)]
struct Methods<T> {
    any: Option<T>,
    named: HashMap<Method, Option<T>>,
}

impl<T: Copy + Ord> RequestIndex<T> {
    pub(super) fn new(effect: Effect) -> Self {
        Self { effect, tree: PathTree::default() }
    }

    pub(super) fn add(&mut self, methods: &[Method], paths: &[PathPattern], value: T) {
        let any = paths.is_empty().then(PathPattern::any);
        for mut encoding in paths.iter().chain(&any).flat_map(PathPattern::encodings) {
            match self.effect {
                Effect::Allow => {}
                Effect::Ask | Effect::Deny => encoding.make_ascii_lowercase(),
            }
            let found = self.tree.entry(&encoding);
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
        // `OPTIONS *` addresses the whole server.
        if path == b"*" {
            return find(b"/");
        }
        match self.effect {
            Effect::Allow => find(path),
            // Many servers ignore case and a trailing slash, so a deny or ask rule ignores both too.
            Effect::Ask | Effect::Deny => {
                let slashed =
                    [&path.strip_suffix(b"/").unwrap_or(path).to_ascii_lowercase()[..], b"/"].concat();
                find(&slashed).max(find(&slashed[..slashed.len() - 1]))
            }
        }
    }
}
