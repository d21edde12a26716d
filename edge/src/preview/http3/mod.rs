//! Serves HTTP/3, with the same request handler as HTTP/1.1 and HTTP/2.

mod frames;
mod reuseport;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::{Buf, Bytes};
use futures_util::{StreamExt, stream};
use h3::error::{Code, StreamError};
use h3::server::{RequestResolver, RequestStream};
use http::header::CONTENT_LENGTH;
use http::{Method, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use porthole_runtime::drain;
use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Endpoint, EndpointConfig, Incoming, TokioRuntime, TransportConfig, VarInt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

pub use self::reuseport::QuicSocket;
use self::transport::Cancellation;
use super::admission::HANDSHAKE_TIMEOUT;
use super::connection::VisitorConnection;
use super::early_hints::HintSender;
use super::handler;
use super::quic_limits::RestrictedConnection;
use super::state::EdgeState;
use super::visitor_address::VisitorAddress;
use crate::proxy::{
    self, Body, BoxError, DRAIN_GRACE, HEAD_TIMEOUT, MAX_HEAD_BYTES, MAX_STREAMS, PendingStream, ResetLimiter,
};

/// Keeps a connection open during a slow wake. Clients give up on a silent connection after 30 s.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// Above this many open connections, a new client must first validate its address with a QUIC Retry.
const MAX_UNVALIDATED: usize = 2048;
const EXCESSIVE_LOAD: VarInt = VarInt::from_u32(0x107);

type Upload = RequestStream<transport::Receiver, Bytes>;
type Download = RequestStream<transport::Sender, Bytes>;

pub(super) fn endpoint(socket: QuicSocket, mut tls: rustls::ServerConfig) -> Result<Endpoint> {
    tls.alpn_protocols = vec![b"h3".to_vec()];
    let mut transport = TransportConfig::default();
    RestrictedConnection::set_initial_limits(&mut transport);
    transport.keep_alive_interval(Some(KEEP_ALIVE)).datagram_receive_buffer_size(None);
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(Arc::new(transport));
    let (mut settings, number) = (EndpointConfig::default(), socket.number);
    settings.cid_generator(move || Box::new(reuseport::IdGenerator(number)));
    socket.steer_new_connections_here()?;
    Ok(Endpoint::new(settings, Some(config), socket.socket, Arc::new(TokioRuntime))?)
}

/// Returns when the process is draining and has no connection left.
pub(super) async fn serve(endpoint: Endpoint, state: Arc<EdgeState>) {
    let accept = async {
        while let Some(incoming) = endpoint.accept().await {
            // A handshake from a spoofed address would hold memory until it times out.
            if endpoint.open_connections() > MAX_UNVALIDATED && !incoming.remote_address_validated() {
                let _ = incoming.retry();
                continue;
            }
            let (worker, state) = (state.workers.next(), Arc::clone(&state));
            worker.spawn(drain::as_work(async move {
                if let Err(error) = serve_connection(incoming, state).await {
                    tracing::debug!(%error, "an HTTP/3 connection ended");
                }
            }));
        }
    };
    let drain = async {
        drain::draining().await;
        // The kernel keeps steering new connections to this process until its successor has started.
        tokio::time::sleep(DRAIN_GRACE).await;
        endpoint.wait_idle().await;
    };
    tokio::select! {
        () = accept => {}
        () = drain => {}
    }
}

async fn serve_connection(incoming: Incoming, state: Arc<EdgeState>) -> Result<()> {
    let client = VisitorAddress { address: incoming.remote_address().ip().to_canonical(), is_https: true };
    // Count a connection against its address only once the address is validated, by a Retry or by the handshake.
    // Otherwise spoofed packets could use up another client's limit.
    let admit = || state.admission.admit(client.address);
    let Ok(early_permit) = incoming.remote_address_validated().then(admit).transpose() else {
        incoming.refuse();
        return Ok(());
    };
    let quic = timeout(HANDSHAKE_TIMEOUT, incoming).await??;
    let Ok(_permit) = early_permit.map_or_else(admit, Ok) else {
        quic.close(EXCESSIVE_LOAD, b"too many connections from this address");
        return Ok(());
    };
    let (mut server, resets, restricted) =
        (h3::server::builder(), ResetLimiter::new(), RestrictedConnection::new(quic.clone()));
    let (accepted, cancellations) = std::sync::mpsc::channel();
    let transport = transport::Connection::new(quic.clone(), accepted);
    let mut connection = server.max_field_section_size(MAX_HEAD_BYTES as u64).build(transport).await?;

    // Dropping the `JoinSet` aborts the requests when the connection ends.
    let (mut requests, mut idle_timeout, mut draining) =
        (JoinSet::new(), HEAD_TIMEOUT, std::pin::pin!(drain::draining()));
    let (visitor, mut has_sent_go_away) = (VisitorConnection::new(Arc::clone(&state), client), false);
    loop {
        tokio::select! {
            accepted = connection.accept() => match accepted? {
                Some(request) => {
                    // Send GOAWAY only after a request has arrived: an idle client may fail the request that it is
                    // about to send.
                    if drain::is_draining() && !std::mem::replace(&mut has_sent_go_away, true) {
                        // Leave room for the requests that are already in transit.
                        connection.shutdown(MAX_STREAMS as usize).await?;
                    }
                    let (cancellation, visitor) = (cancellations.try_recv()?, Arc::clone(&visitor));
                    requests.spawn(serve_request(request, cancellation, resets.track_stream(), restricted.if_restricted(), visitor));
                }
                None => return Ok(()),
            },
            Some(_) = requests.join_next() => {}
            () = resets.exceeded() => {
                quic.close(EXCESSIVE_LOAD, b"too many requests were cancelled");
                return Ok(());
            }
            () = &mut draining, if idle_timeout == HEAD_TIMEOUT => idle_timeout = DRAIN_GRACE,
            () = tokio::time::sleep(idle_timeout), if requests.is_empty() => return Ok(()),
        }
    }
}

async fn serve_request(
    request: RequestResolver<transport::Connection, Bytes>,
    cancellation: Cancellation,
    pending: PendingStream,
    restricted: Option<RestrictedConnection>,
    visitor: Arc<VisitorConnection>,
) {
    let Ok(Ok((mut request, stream))) = timeout(HEAD_TIMEOUT, request.resolve_request()).await else {
        return;
    };
    if let Some(restricted) = restricted {
        request.extensions_mut().insert(restricted);
    }
    let (mut download, upload) = stream.split();
    let is_complete = {
        let exchange = std::pin::pin!(async {
            let body = receive(&request, upload).await?;
            let is_head = request.method() == Method::HEAD;
            let hints = HintSender::offer(&mut request);
            let response = std::pin::pin!(handler::handle(visitor, request.map(|()| body)));
            let response = match hints {
                Some(hints) => Box::pin(send_hints_until(response, hints, &mut download)).await,
                None => response.await,
            };
            pending.mark_responded();
            send(response.map(|body| if is_head { proxy::empty() } else { body }), &mut download).await
        });
        tokio::select! {
            biased;
            outcome = proxy::interruptible(exchange) => matches!(outcome, Some(Ok(()))),
            () = cancellation => false,
        }
    };
    if !is_complete {
        // Dropping a stream finishes it cleanly, so a truncated response would look complete.
        download.stop_stream(Code::H3_INTERNAL_ERROR);
    }
}

async fn receive(request: &Request<()>, mut upload: Upload) -> Result<Body, BoxError> {
    // An HTTP/3 head does not say whether a body follows, and many servers refuse a GET that seems to have a body. So
    // wait for the first frame or the end of the stream.
    let mut first = None;
    if !request.headers().contains_key(CONTENT_LENGTH)
        && ![Method::POST, Method::CONNECT].contains(request.method())
    {
        first = timeout(HEAD_TIMEOUT, next_frame(&mut upload)).await??;
        if first.is_none() {
            return Ok(proxy::empty());
        }
    }
    let has_ended = first.as_ref().is_some_and(Frame::is_trailers);
    let rest = stream::try_unfold((upload, has_ended), async |(mut upload, has_ended)| {
        let frame = if has_ended { None } else { next_frame(&mut upload).await? };
        Ok::<_, BoxError>(frame.map(|frame| {
            let has_ended = frame.is_trailers();
            (frame, (upload, has_ended))
        }))
    });
    Ok(BodyExt::boxed_unsync(StreamBody::new(stream::iter(first.map(Ok)).chain(rest))))
}

async fn next_frame(upload: &mut Upload) -> Result<Option<Frame<Bytes>>, StreamError> {
    if let Some(mut data) = upload.recv_data().await? {
        return Ok(Some(Frame::data(data.copy_to_bytes(data.remaining()))));
    }
    Ok(upload.recv_trailers().await?.map(Frame::trailers))
}

async fn send_hints_until(
    mut response: impl Future<Output = Response<Body>> + Unpin,
    mut hints: mpsc::Receiver<Response<()>>,
    download: &mut Download,
) -> Response<Body> {
    loop {
        tokio::select! {
            biased;
            // A hint may be too large for the client. Any other error recurs when the response is sent.
            Some(hint) = hints.recv() => drop(download.send_response(hint).await),
            response = &mut response => return response,
        }
    }
}

async fn send(response: Response<Body>, download: &mut Download) -> Result<(), BoxError> {
    let (head, mut body) = response.into_parts();
    download.send_response(Response::from_parts(head, ())).await?;
    while let Some(frame) = body.frame().await {
        match frame?.into_data().map_err(Frame::into_trailers) {
            Ok(data) => download.send_data(data).await?,
            Err(Ok(trailers)) => download.send_trailers(trailers).await?,
            Err(Err(_)) => {}
        }
    }
    Ok(download.finish().await?)
}
