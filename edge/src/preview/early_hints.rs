//! Relays a guest's `103 Early Hints` to a visitor who loads a page over HTTP/3. Browsers use hints only for page
//! loads, and hyper's HTTP/1.1 and HTTP/2 servers cannot send them.

use std::sync::atomic::{AtomicUsize, Ordering};

use http::header::{CONTENT_SECURITY_POLICY, LINK, REFERRER_POLICY};
use http::{HeaderMap, HeaderName, Request, Response, StatusCode};
use tokio::sync::mpsc;

use super::headers::{FetchMetadata, SEC_FETCH_MODE};

const MAX_HINTS: usize = 4;
const MAX_HINT_BYTES: usize = 16 << 10;
/// The links, and the policies under which a browser fetches them. Every header that the edge has to sanitise in a
/// response, such as `Set-Cookie`, is left out.
static RELAYED: [HeaderName; 4] =
    [LINK, CONTENT_SECURITY_POLICY, REFERRER_POLICY, HeaderName::from_static("cross-origin-embedder-policy")];

/// A request extension, which says that the visitor's connection can carry hints.
#[derive(Clone)]
pub(super) struct HintSender(mpsc::Sender<Response<()>>);

impl HintSender {
    /// Adds the extension to a visitor's request if that is a page load, and returns the queue of its hints.
    pub(super) fn offer<B>(request: &mut Request<B>) -> Option<mpsc::Receiver<Response<()>>> {
        (FetchMetadata(request.headers()).header(&SEC_FETCH_MODE) == Some("navigate")).then(|| {
            let (sender, receiver) = mpsc::channel(MAX_HINTS);
            request.extensions_mut().insert(Self(sender));
            receiver
        })
    }

    /// Makes the guest's hints for this request go to the queue, if the request has one.
    pub(super) fn attach<B>(request: &mut Request<B>) {
        let Some(Self(sender)) = request.extensions_mut().remove() else { return };
        let count = AtomicUsize::new(0);
        hyper::ext::on_informational(request, move |response| {
            if response.status() == StatusCode::EARLY_HINTS
                && count.fetch_add(1, Ordering::Relaxed) < MAX_HINTS
                && let Some(hint) = hint_from(response.headers())
            {
                let _ = sender.try_send(hint);
            }
        });
    }
}

/// A hint that is too large is dropped whole, so that its links never arrive without their policy.
fn hint_from(headers: &HeaderMap) -> Option<Response<()>> {
    let relayed = || headers.iter().filter(|(name, _)| RELAYED.contains(name));
    let bytes: usize = relayed().map(|(name, value)| name.as_str().len() + value.len()).sum();
    (headers.contains_key(LINK) && bytes <= MAX_HINT_BYTES).then(|| {
        let mut hint = Response::new(());
        *hint.status_mut() = StatusCode::EARLY_HINTS;
        hint.headers_mut().extend(relayed().map(|(name, value)| (name.clone(), value.clone())));
        hint
    })
}
