//! The host's side of the plugin world: all that a plugin can see and do.

mod cache;
mod crypto;
mod http;
mod injection;

use std::sync::Arc;

use ::http::{HeaderMap, Method, StatusCode, Uri};
use bytes::Bytes;

pub(crate) use self::porthole::plugin::http as wit;
use crate::Exchange;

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

/// The state of one call.
pub(crate) struct Call {
    exchange: Arc<Exchange>,
    pub(crate) subject: Subject,
    locks: Vec<Box<dyn Send + Sync>>,
    lines_logged: usize,
    header_bytes: usize,
    fetches: usize,
}

/// The request or the response that a call is about.
#[derive(Default)]
pub(crate) struct Subject {
    pub(crate) method: Method,
    pub(crate) uri: Uri,
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    pub(crate) is_body_whole: bool,
    pub(crate) filters_body: bool,
}

impl Call {
    pub(crate) fn new(exchange: Arc<Exchange>, subject: Subject) -> Self {
        Self { exchange, subject, locks: Vec::new(), lines_logged: 0, header_bytes: 0, fetches: 0 }
    }
}
