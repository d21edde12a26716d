//! The host's implementation of the interfaces in `plugins/wit`, which are all that a plugin can see and do.

mod cache;
mod crypto;
mod http;
mod injection;

use std::sync::Arc;

use ::http::{HeaderMap, Method, StatusCode, Uri};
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

/// The state of one call of a plugin's export.
pub(crate) struct Call {
    pub(crate) state: Arc<RequestState>,
    pub(crate) message: HttpMessage,
    pub(crate) may_keep_instance: bool,
    locks: Vec<Box<dyn Send + Sync>>,
    lines_logged: usize,
    header_bytes: usize,
    fetches: usize,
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
    pub(crate) filters_body: bool,
    pub(crate) new_body: Option<Bytes>,
}

impl Call {
    pub(crate) fn new(state: Arc<RequestState>, message: HttpMessage) -> Self {
        Self {
            state,
            message,
            may_keep_instance: false,
            locks: Vec::new(),
            lines_logged: 0,
            header_bytes: 0,
            fetches: 0,
        }
    }
}
