//! The host's implementation of the interfaces in `plugins/wit`, which are all that a plugin can see and do.

mod cache;
mod crypto;
mod http;
mod injection;

use std::sync::Arc;

use ::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri};
use bytes::Bytes;

pub(crate) use self::porthole::plugin::http as wit;
use crate::request_state::RequestState;

wasmtime::component::bindgen!({
    path: "../wit",
    world: "full-plugin",
    imports: {
        "porthole:plugin/injection.store-secret": async,
        "porthole:plugin/cache.lock": async,
        "porthole:plugin/cache.try-lock": async,
        "porthole:plugin/http.fetch": async,
    },
    exports: { default: async },
});

/// The most headers or words that cached edits may depend on.
pub(crate) const MAX_CACHED_ITEMS: usize = 64;

/// What an export returns.
pub(crate) trait ExportResult: Send + 'static {
    /// Whether this is the decision to forward a request, the only one whose edits can be cached.
    fn is_forward(&self) -> bool {
        false
    }
}

impl ExportResult for () {}
impl ExportResult for String {}
impl ExportResult for wit::Step {}

impl ExportResult for wit::Outcome {
    fn is_forward(&self) -> bool {
        matches!(self, Self::Forward)
    }
}

/// The state of one call of a plugin's export.
pub(crate) struct Call {
    pub(crate) state: Arc<RequestState>,
    pub(crate) message: HttpMessage,
    pub(crate) may_keep_instance: bool,
    pub(crate) cache_conditions: Option<CacheConditions>,
    /// The headers that the call has set, with the values that they had before.
    pub(crate) replaced: Vec<(HeaderName, Vec<HeaderValue>)>,
    locks: Vec<Box<dyn Send + Sync>>,
    lines_logged: usize,
    header_bytes: usize,
    fetches: usize,
}

/// The arguments of `cache-edits`.
pub(crate) struct CacheConditions {
    pub(crate) vary: Vec<String>,
    pub(crate) unless_path_has: Vec<String>,
}

/// The request or the response that a call works on.
#[derive(Default)]
pub(crate) struct HttpMessage {
    pub(crate) method: Method,
    pub(crate) uri: Uri,
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    pub(crate) is_body_whole: bool,
    /// Whether this is a request, and the plugin has not been called for it before.
    pub(crate) is_first_call: bool,
    pub(crate) is_query_set: bool,
    pub(crate) filters_body: bool,
    pub(crate) new_body: Option<Bytes>,
}

impl Call {
    pub(crate) fn new(state: Arc<RequestState>, message: HttpMessage) -> Self {
        Self {
            state,
            message,
            may_keep_instance: false,
            cache_conditions: None,
            replaced: Vec::new(),
            locks: Vec::new(),
            lines_logged: 0,
            header_bytes: 0,
            fetches: 0,
        }
    }
}
