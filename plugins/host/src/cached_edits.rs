//! The effects of a call of `on-request`, which the plugin has let the host repeat on similar requests without running
//! any wasm. As with HTTP's `Vary`, the plugin names the headers that its decision depends on.

use std::time::{Duration, Instant};

use http::{HeaderMap, HeaderName, HeaderValue, Request};
use porthole_config::Secret;

use crate::imports::{CacheConditions, Call, MAX_CACHED_ITEMS};
use crate::request_state::{Effects, RequestState};
use crate::{Edit, Grant};

const LIFETIME: Duration = Duration::from_secs(5);
/// The limit on a plugin's lists, and on the headers that are kept for comparison.
const MAX_BYTES: usize = 32 * 1024;

pub(crate) struct CachedEdits {
    created: Instant,
    unless_path_has: Vec<String>,
    /// The values before the call, of the headers that the plugin listed or set.
    expected: HeaderMap<Vec<HeaderValue>>,
    /// How many values `expected` has in all.
    value_count: usize,
    secrets: Vec<Option<Secret>>,
    placeholder: Option<String>,
    visitor: Option<String>,
    /// The headers that the plugin set, with their new values.
    replaced: Vec<(HeaderName, Vec<HeaderValue>)>,
    effects: Effects,
}

impl CachedEdits {
    /// `None` unless `call` asked for caching, forwarded the request at once, and edited nothing but headers.
    pub(crate) fn of(call: &mut Call) -> Option<Self> {
        let CacheConditions { vary: names, unless_path_has } = call.cache_conditions.take()?;
        let (message, state, effects) = (&call.message, &call.state, call.state.effects.lock().clone());
        if !message.is_first_call
            || message.is_query_set
            || !has_initial_secrets(state)
            || effects.edits.iter().any(|edit| !matches!(edit, Edit::Header(_)))
            || call.replaced.len().max(names.len()).max(unless_path_has.len()) > MAX_CACHED_ITEMS
            || names.iter().chain(&unless_path_has).map(String::len).sum::<usize>() > MAX_BYTES
            || !lacks_words(message.uri.path(), &unless_path_has)
        {
            return None;
        }
        let current = |name: &HeaderName| Vec::from_iter(message.headers.get_all(name).iter().cloned());
        let mut expected = HeaderMap::default();
        for name in names {
            let name = HeaderName::try_from(name).ok()?;
            expected.insert(&name, current(&name));
        }
        for (name, before) in &call.replaced {
            expected.insert(name, before.clone());
        }
        if expected.values().flatten().map(HeaderValue::len).sum::<usize>() > MAX_BYTES {
            return None;
        }
        // Copied, since a value would otherwise keep its connection's read buffer alive.
        for value in expected.values_mut().flatten() {
            *value = HeaderValue::from_bytes(value.as_bytes()).ok()?;
        }
        Some(Self {
            created: Instant::now(),
            unless_path_has,
            value_count: expected.values().map(Vec::len).sum(),
            expected,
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
            && self.created.elapsed() < LIFETIME
            && exposed(&state.initial_secrets).eq(exposed(&self.secrets))
            && has_initial_secrets(state)
            && lacks_words(request.uri().path(), &self.unless_path_has)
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
            self.expected.get(name).is_none_or(|before| {
                count += before.len();
                headers.get_all(name).iter().eq(before)
            })
        });
        are_known && count == self.value_count
    }
}

/// A secret may have been changed or withdrawn while an earlier plugin waited for the request's body.
fn has_initial_secrets(RequestState { grant, initial_secrets, .. }: &RequestState) -> bool {
    let mut pairs = grant.secret_names.iter().zip(exposed(initial_secrets));
    pairs.all(|(name, initial)| grant.services.secret(name).as_ref().map(Secret::expose) == initial)
}

fn exposed(secrets: &[Option<Secret>]) -> impl Iterator<Item = Option<&str>> {
    secrets.iter().map(|secret| secret.as_ref().map(Secret::expose))
}

/// Whether `path` has none of `words`, however a server decodes it.
fn lacks_words(path: &str, words: &[String]) -> bool {
    let has = |word: &String| {
        word.is_empty()
            || path.as_bytes().windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
    };
    words.is_empty() || (path.is_ascii() && !path.contains('%') && !words.iter().any(has))
}
