//! HTTP/3. Its requests become the same values as any other, and go to the same handler.

mod frames;
mod lane;
mod stranger;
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
use tokio::task::JoinSet;
use tokio::time::timeout;

pub use self::lane::Lane;
pub(super) use self::stranger::Stranger;
use self::transport::Cancellation;
use super::listeners::OPENING_TIMEOUT;
use super::visit::Client;
use super::{Shared, handler};
use crate::proxy::{
    self, Body, BoxError, HEAD_TIMEOUT, MAX_HEAD_BYTES, MAX_STREAMS, PARTING_GRACE, PendingStream, Resets,
};

/// Shorter than the 30 s after which clients give up on a silent connection, as during a wake.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// With more connections than this, a newcomer must first show that its address is its own.
const MAX_UNPROVEN: usize = 2048;
const EXCESSIVE_LOAD: VarInt = VarInt::from_u32(0x107);

type Upload = RequestStream<transport::Receiver, Bytes>;
type Download = RequestStream<transport::Sender, Bytes>;

pub(super) fn endpoint(lane: Lane, mut tls: rustls::ServerConfig) -> Result<Endpoint> {
    tls.alpn_protocols = vec![b"h3".to_vec()];
    let mut transport = TransportConfig::default();
    Stranger::restrain(&mut transport);
    transport.keep_alive_interval(Some(KEEP_ALIVE)).datagram_receive_buffer_size(None);
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(Arc::new(transport));
    let (mut settings, number) = (EndpointConfig::default(), lane.number);
    settings.cid_generator(move || Box::new(lane::Ids(number)));
    lane.take_newcomers()?;
    Ok(Endpoint::new(settings, Some(config), lane.socket, Arc::new(TokioRuntime))?)
}

/// Returns when the process is retiring and has no connection left.
pub(super) async fn serve(endpoint: Endpoint, shared: Arc<Shared>) {
    let accept = async {
        while let Some(incoming) = endpoint.accept().await {
            // A handshake for a forged address takes memory until it times out.
            if endpoint.open_connections() > MAX_UNPROVEN && !incoming.remote_address_validated() {
                let _ = incoming.retry();
                continue;
            }
            let (worker, shared) = (shared.workers.next(), Arc::clone(&shared));
            worker.spawn(drain::as_work(async move {
                if let Err(error) = converse(incoming, shared).await {
                    tracing::debug!(%error, "an HTTP/3 connection ended");
                }
            }));
        }
    };
    let drain = async {
        drain::draining().await;
        // Newcomers come here until the successor has begun.
        tokio::time::sleep(PARTING_GRACE).await;
        endpoint.wait_idle().await;
    };
    tokio::select! {
        () = accept => {}
        () = drain => {}
    }
}

async fn converse(incoming: Incoming, shared: Arc<Shared>) -> Result<()> {
    let client = Client { address: incoming.remote_address().ip().to_canonical(), is_https: true };
    // Only a proven address is charged for its handshake, or a forger could use up another's places.
    let admit = || shared.admission.admit(client.address);
    let Ok(early) = incoming.remote_address_validated().then(admit).transpose() else {
        incoming.refuse();
        return Ok(());
    };
    let quic = timeout(OPENING_TIMEOUT, incoming).await??;
    let Ok(_place) = early.map_or_else(admit, Ok) else {
        quic.close(EXCESSIVE_LOAD, b"too many connections from this address");
        return Ok(());
    };
    let (mut server, resets, stranger) = (h3::server::builder(), Resets::new(), Stranger::new(quic.clone()));
    let (accepted, cancellations) = std::sync::mpsc::channel();
    let transport = transport::Connection::new(quic.clone(), accepted);
    let mut connection = server.max_field_section_size(MAX_HEAD_BYTES as u64).build(transport).await?;

    // Requests end with their connection.
    let (mut requests, mut time_limit, mut draining) =
        (JoinSet::new(), HEAD_TIMEOUT, std::pin::pin!(drain::draining()));
    let mut has_sent_go_away = false;
    loop {
        tokio::select! {
            accepted = connection.accept() => match accepted? {
                Some(request) => {
                    // Not before a request, since a client may fail the one that it is about to send.
                    if drain::is_draining() && !std::mem::replace(&mut has_sent_go_away, true) {
                        // Requests that are already on their way are still served.
                        connection.shutdown(MAX_STREAMS as usize).await?;
                    }
                    let (cancellation, shared) = (cancellations.try_recv()?, Arc::clone(&shared));
                    requests.spawn(answer(request, cancellation, resets.asked(), stranger.still(), shared, client));
                }
                None => return Ok(()),
            },
            Some(_) = requests.join_next() => {}
            () = resets.excess() => {
                quic.close(EXCESSIVE_LOAD, b"too many requests were cancelled");
                return Ok(());
            }
            () = &mut draining, if time_limit == HEAD_TIMEOUT => time_limit = PARTING_GRACE,
            () = tokio::time::sleep(time_limit), if requests.is_empty() => return Ok(()),
        }
    }
}

async fn answer(
    request: RequestResolver<transport::Connection, Bytes>,
    cancellation: Cancellation,
    asked: PendingStream,
    stranger: Option<Stranger>,
    shared: Arc<Shared>,
    client: Client,
) {
    let Ok(Ok((mut request, stream))) = timeout(HEAD_TIMEOUT, request.resolve_request()).await else {
        return;
    };
    if let Some(stranger) = stranger {
        request.extensions_mut().insert(stranger);
    }
    let (mut download, upload) = stream.split();
    let is_whole = {
        let exchange = std::pin::pin!(async {
            let body = receive(&request, upload).await?;
            let is_head = request.method() == Method::HEAD;
            let response = handler::answer(shared, client, request.map(|()| body)).await;
            asked.answered();
            send(response.map(|body| if is_head { proxy::empty() } else { body }), &mut download).await
        });
        tokio::select! {
            biased;
            outcome = proxy::interruptible(exchange) => matches!(outcome, Some(Ok(()))),
            () = cancellation => false,
        }
    };
    if !is_whole {
        // A stream that is only dropped ends cleanly, and half an answer would pass for a whole one.
        download.stop_stream(Code::H3_INTERNAL_ERROR);
    }
}

async fn receive(request: &Request<()>, mut upload: Upload) -> Result<Body, BoxError> {
    // The head does not say whether a body follows, and many servers refuse a GET that seems to have one.
    let mut first = None;
    if !request.headers().contains_key(CONTENT_LENGTH)
        && ![Method::POST, Method::CONNECT].contains(request.method())
    {
        first = timeout(HEAD_TIMEOUT, next_frame(&mut upload)).await??;
        if first.is_none() {
            return Ok(proxy::empty());
        }
    }
    let is_over = first.as_ref().is_some_and(Frame::is_trailers);
    let rest = stream::try_unfold((upload, is_over), async |(mut upload, is_over)| {
        let frame = if is_over { None } else { next_frame(&mut upload).await? };
        Ok::<_, BoxError>(frame.map(|frame| {
            let is_over = frame.is_trailers();
            (frame, (upload, is_over))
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
