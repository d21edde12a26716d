//! Removes an app's service worker once the visitor has lost access. The worker would go on showing pages from its
//! cache, so the edge would never see a new link, and could never send the visitor to sign in.

use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Response};

use crate::proxy::failure::Failure;
use crate::proxy::{self, Body};

/// Reloads only the pages that an earlier worker controlled, so a page that registers this worker does not loop.
const UNREGISTER: &str = "oninstall = () => skipWaiting();
onactivate = (event) => event.waitUntil(registration.unregister().then(async () => {
  for (const page of await clients.matchAll({ type: 'window' })) page.navigate(page.url.split('#')[0]);
}));
";

/// The response to a browser's check for a new version of its worker, which follows each page load.
pub(super) fn unregister(head: &Parts, failure: &Failure) -> Option<Response<Body>> {
    head.headers.contains_key("service-worker").then(|| {
        let mut response = Response::new(proxy::full(UNREGISTER));
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/javascript"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert("service-worker-allowed", HeaderValue::from_static("/"));
        response.extensions_mut().insert(failure.clone());
        response
    })
}
