//! The effects of a call of `on-request`, which the plugin has let the host repeat on similar requests without running
//! any wasm. As with HTTP's `Vary`, the plugin names the headers that its decision depends on.

use http::{HeaderMap, HeaderName, HeaderValue, Request};
use porthole_config::Secret;

use crate::imports::{CacheConditions, Call, MAX_CACHED_ITEMS};
use crate::request_state::{Effects, RequestState};
use crate::{Edit, Grant};

/// The limit on a plugin's lists, and on the headers that are kept for comparison.
const MAX_BYTES: usize = 32 * 1024;

pub(crate) struct CachedEdits {
    unless_path_has: Vec<String>,
    vary: HeaderMap<Vary>,
    /// How many values the headers in `vary` had together.
    value_count: usize,
    secrets: Vec<Option<Secret>>,
    placeholder: Option<String>,
    visitor: Option<String>,
    /// The headers that the plugin set, with their new values.
    replaced: Vec<(HeaderName, Vec<HeaderValue>)>,
    effects: Effects,
}

/// A header's values before the call.
type Vary = Vec<HeaderValue>;

impl CachedEdits {
    /// `None` unless `call` asked for caching, forwarded the request at once, and edited nothing but headers.
    pub(crate) fn of(call: &mut Call) -> Option<Self> {
        let CacheConditions { vary: names, unless_path_has } = call.cache_conditions.take()?;
        let (message, state, effects) = (&call.message, &call.state, call.state.effects.lock().clone());
        if !message.is_first_call
            || message.is_query_set
            || effects.edits.iter().any(|edit| !matches!(edit, Edit::Header(_)))
            || call.replaced.len().max(names.len()).max(unless_path_has.len()) > MAX_CACHED_ITEMS
            || names.iter().chain(&unless_path_has).map(String::len).sum::<usize>() > MAX_BYTES
            || !is_ordinary(message.uri.path(), &unless_path_has)
        {
            return None;
        }
        let current = |name: &HeaderName| Vec::from_iter(message.headers.get_all(name).iter().cloned());
        let mut vary = HeaderMap::default();
        for name in names {
            let name = HeaderName::try_from(name).ok()?;
            vary.insert(&name, current(&name));
        }
        for (name, before) in &call.replaced {
            vary.insert(name, before.clone());
        }
        if vary.values().flatten().map(HeaderValue::len).sum::<usize>() > MAX_BYTES {
            return None;
        }
        // Copied, since a value would otherwise keep its connection's read buffer alive.
        for value in vary.values_mut().flatten() {
            *value = HeaderValue::from_bytes(value.as_bytes()).ok()?;
        }
        Some(Self {
            unless_path_has,
            value_count: vary.values().map(Vec::len).sum(),
            vary,
            secrets: state.initial_secrets.clone(),
            placeholder: state.grant.placeholder.clone(),
            visitor: state.grant.visitor.clone(),
            replaced: Vec::from_iter(call.replaced.iter().map(|(name, _)| (name.clone(), current(name)))),
            effects,
        })
    }

    /// Returns whether the edits apply, and so have been made.
    pub(crate) fn apply<B>(&self, request: &mut Request<B>, state: &RequestState) -> bool {
        let Grant { placeholder, visitor, .. } = &state.grant;
        let applies = (placeholder, visitor) == (&self.placeholder, &self.visitor)
            && exposed(&state.initial_secrets).eq(exposed(&self.secrets))
            && is_ordinary(request.uri().path(), &self.unless_path_has)
            && self.has_same_values(request.headers());
        if applies {
            for (name, values) in &self.replaced {
                request.headers_mut().remove(name);
                values.iter().for_each(|value| _ = request.headers_mut().append(name, value.clone()));
            }
            state.effects.lock().clone_from(&self.effects);
        }
        applies
    }

    /// Goes through the request's headers, which are fewer than the names that a plugin usually lists.
    fn has_same_values(&self, headers: &HeaderMap) -> bool {
        let mut count = 0;
        let are_known = headers.keys().all(|name| {
            self.vary.get(name).is_none_or(|before| {
                count += before.len();
                headers.get_all(name).iter().eq(before)
            })
        });
        are_known && count == self.value_count
    }
}

fn exposed(secrets: &[Option<Secret>]) -> impl Iterator<Item = Option<&str>> {
    secrets.iter().map(|secret| secret.as_ref().map(Secret::expose))
}

/// Whether `path` has none of `words`, however a server decodes it.
fn is_ordinary(path: &str, words: &[String]) -> bool {
    let has = |word: &String| {
        word.is_empty()
            || path.as_bytes().windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
    };
    words.is_empty() || (path.is_ascii() && !path.contains('%') && !words.iter().any(has))
}
