//! Sends one request to the guest and relays the response, while counting both as use of the sandbox.

use std::sync::Arc;

use http::uri::Scheme;
use http::{Method, Request, Response, StatusCode};
use porthole_config::lifecycle::ActivityKind;

use super::access::Grant;
use super::backend::Backend;
use super::dial::{self, IfAsleep};
use super::state::EdgeState;
use super::{idle_tabs, websocket};
use crate::proxy::failure::Failure;
use crate::proxy::{self, Body, Protocol, Remote, Upgrade, UpgradedStreams};

pub(super) struct GuestCall<'a> {
    pub(super) state: &'a EdgeState,
    pub(super) grant: &'a Grant,
    pub(super) if_asleep: IfAsleep,
    /// Whether an open page in a browser made the request, perhaps with nobody looking.
    pub(super) is_from_page: bool,
}

/// A page's WebSocket or event stream. If it ends while the sandbox is asleep, the page will try to reconnect.
struct PageStream(Arc<Backend>);

impl Drop for PageStream {
    fn drop(&mut self) {
        if self.0.activity().is_asleep() {
            self.0.reconnects.on_stream_lost();
        }
    }
}

impl GuestCall<'_> {
    pub(super) async fn send(
        &self,
        mut request: Request<Body>,
        upgrade: Option<Upgrade>,
    ) -> Result<Response<Body>, Failure> {
        let Self { state, grant, mut if_asleep, .. } = *self;
        // gRPC needs HTTP/2. Everything else is sent as HTTP/1.1, which every server supports.
        let protocol = if proxy::is_grpc(request.headers()) { Protocol::Http2 } else { Protocol::Http1 };
        protocol.adapt_request(&mut request, Scheme::HTTP)?;
        let (backend, is_background) =
            (grant.backend(), self.is_from_page && request.method() == Method::GET);
        let activity = Arc::clone(backend.activity());
        if is_background
            && if_asleep == IfAsleep::Wait
            && activity.is_asleep()
            && backend.reconnects.includes(grant.authorization().port, request.uri().path())
        {
            if_asleep = IfAsleep::DoNotStart;
        }
        let hold = || activity.hold(ActivityKind::Request);
        let mut in_use = matches!(if_asleep, IfAsleep::Wait | IfAsleep::WaitUpTo(_)).then(hold);
        if in_use.is_some() {
            let activity = Arc::clone(&activity);
            let on_progress = move || activity.mark_and_wake(ActivityKind::Request);
            request = request.map(|body| proxy::body_with_progress(body, on_progress));
        }
        let sent = match dial::send(state, grant, protocol, request, if_asleep).await {
            Ok(sent) => sent,
            Err(failure) => return Err(Box::pin(dial::not_found_if_deleted(state, grant, failure)).await),
        };
        if if_asleep == IfAsleep::DoNotStart {
            in_use = Some(hold());
        }

        // These may never end, so only their traffic keeps the sandbox awake, and a pause does not wait for them.
        let has_events =
            is_background && in_use.is_some() && idle_tabs::is_event_stream(sent.response.headers());
        let is_stream = has_events || sent.response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let in_flight = (!is_stream).then_some((sent.in_flight, in_use));
        let page_stream = (is_stream && is_background).then(|| PageStream(Arc::clone(backend)));
        let serve_upgraded = async |UpgradedStreams { client, server, is_websocket }| match is_websocket {
            true => websocket::relay(server, client, activity).await,
            false => proxy::splice(server, client, Remote::Visitor, activity).await,
        };
        let response = proxy::relay(
            sent.response,
            upgrade,
            (sent.registration, in_flight, page_stream),
            serve_upgraded,
        )?;
        Ok(if has_events {
            response.map(|body| idle_tabs::track_events(body, Arc::clone(backend.activity())))
        } else {
            response
        })
    }
}
