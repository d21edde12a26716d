//! Tests of the pool against real hyper servers. Each connection's metadata is a number that identifies it.

use std::convert::Infallible;

use futures_util::stream;
use http::Method;
use http_body_util::{BodyExt, StreamBody};
use hyper::server::conn as server;
use hyper::service::service_fn;
use hyper_util::rt::TokioExecutor;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::advance;

use super::*;
use crate::proxy::{self, ConnectionRegistry, Socket};

type TestPool = Pool<&'static str, usize>;
type Connection = UpstreamConnection<usize>;

/// Responds to `/endless` with a body that never ends. The task ends when the connection closes.
fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, protocol: Protocol) -> JoinHandle<()> {
    let service = service_fn(async |request: Request<Incoming>| {
        Ok::<_, Infallible>(Response::new(match request.uri().path() {
            "/endless" => StreamBody::new(stream::pending()).boxed_unsync(),
            _ => proxy::empty(),
        }))
    });
    let stream = TokioIo::new(stream);
    tokio::spawn(async move {
        let _ = match protocol {
            Protocol::Http1 => server::http1::Builder::new().serve_connection(stream, service).await,
            Protocol::Http2 => {
                server::http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await
            }
        };
    })
}

async fn connect(protocol: Protocol, id: usize) -> (Connection, JoinHandle<()>) {
    let (client, server) = tokio::io::duplex(4096);
    let (server, reset_handle) = (serve(server, protocol), ResetHandle::Socket(Weak::new()));
    (UpstreamConnection::handshake(client, reset_handle, protocol, id).await.unwrap(), server)
}

/// Only a real socket can be reset.
async fn connect_over_loopback(protocol: Protocol) -> Connection {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let socket = Socket::new(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
    serve(listener.accept().await.unwrap().0, protocol);
    let reset_handle = socket.reset_handle();
    UpstreamConnection::handshake(socket, reset_handle, protocol, 0).await.unwrap()
}

fn request(method: Method, path: &str) -> Request<Body> {
    Request::builder().method(method).uri(format!("http://app{path}")).body(proxy::empty()).unwrap()
}

async fn get(pool: &TestPool, key: &'static str, connection: Connection, path: &str) -> Response<Incoming> {
    pool.send(key, connection, request(Method::GET, path), &Arc::new(())).await.ok().unwrap()
}

fn idle_count(pool: &TestPool) -> usize {
    pool.0.lock().connections.len()
}

/// Runs the other tasks until `condition` holds, without advancing a paused clock.
async fn until(condition: impl Fn() -> bool) {
    let started = std::time::Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(30), "the condition never held");
        yield_now().await;
    }
}

/// Completes one request on a new HTTP/1.1 connection, which leaves the connection in the pool.
async fn add_idle(pool: &TestPool, key: &'static str, id: usize) -> JoinHandle<()> {
    let ((connection, server), before) = (connect(Protocol::Http1, id).await, idle_count(pool));
    get(pool, key, connection, "/").await;
    until(|| idle_count(pool) > before).await;
    server
}

fn take_id(pool: &TestPool, key: &'static str) -> Option<usize> {
    pool.take(&key, true).map(|connection| connection.metadata)
}

#[tokio::test]
async fn the_most_recently_used_connection_for_the_key_is_taken_first() {
    let pool = TestPool::default();
    for (id, key) in ["a", "a", "b"].into_iter().enumerate() {
        add_idle(&pool, key, id).await;
    }
    let taken = ["a", "a", "a", "c", "b"].map(|key| take_id(&pool, key));
    assert_eq!(taken, [Some(1), Some(0), None, None, Some(2)]);
}

#[tokio::test]
async fn a_connection_of_this_worker_is_preferred_to_a_more_recent_one() {
    let pool = TestPool::default();
    add_idle(&pool, "a", 0).await;
    add_idle(&pool, "a", 1).await;
    pool.0.lock().connections[1].1.worker = thread::spawn(|| ()).thread().id();
    assert_eq!([take_id(&pool, "a"), take_id(&pool, "a")], [Some(0), Some(1)]);
}

#[tokio::test]
async fn a_connection_that_finds_the_pool_full_is_closed() {
    let pool = TestPool::default();
    for id in 0..MAX_IDLE {
        add_idle(&pool, "a", id).await;
    }
    let (connection, server) = connect(Protocol::Http1, MAX_IDLE).await;
    get(&pool, "a", connection, "/").await;
    until(|| server.is_finished()).await;
    assert_eq!(idle_count(&pool), MAX_IDLE);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_cannot_be_retried_takes_only_a_recently_used_connection() {
    let pool = TestPool::default();
    for (method, idle_for, is_taken) in [
        (Method::POST, IDLE_TIMEOUT_IF_NOT_RETRYABLE / 2, true),
        (Method::POST, IDLE_TIMEOUT_IF_NOT_RETRYABLE, false),
        (Method::GET, IDLE_TIMEOUT / 2, true),
        (Method::GET, IDLE_TIMEOUT, false),
    ] {
        add_idle(&pool, "a", 0).await;
        advance(idle_for).await;
        assert_eq!(
            pool.take(&"a", is_retryable(&request(method.clone(), "/"))).is_some(),
            is_taken,
            "{method} {idle_for:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_sweeper_closes_expired_connections_and_runs_only_while_some_are_idle() {
    let pool = TestPool::default();
    for _ in 0..2 {
        let (server, started) = (add_idle(&pool, "a", 0).await, Instant::now());
        tokio::time::timeout(3 * IDLE_TIMEOUT, server).await.unwrap().unwrap();
        assert!(started.elapsed() >= IDLE_TIMEOUT);
        assert!(!pool.0.lock().has_sweeper);
    }
}

#[tokio::test]
async fn a_connection_that_the_server_has_closed_is_not_handed_out() {
    let pool = TestPool::default();
    add_idle(&pool, "a", 0).await;
    add_idle(&pool, "a", 1).await.abort();
    until(|| matches!(&pool.0.lock().connections[1].1.sender, Sender::Http1(sender) if sender.is_closed()))
        .await;
    assert_eq!([take_id(&pool, "a"), take_id(&pool, "a")], [Some(0), None]);
}

#[tokio::test]
async fn a_close_that_races_a_request_leads_to_a_retry_only_on_a_reused_connection() {
    let pool = TestPool::default();
    let server = add_idle(&pool, "a", 0).await;
    let reused = (pool.take(&"a", true).unwrap(), server);
    for ((connection, server), is_retried) in [(reused, true), (connect(Protocol::Http1, 1).await, false)] {
        server.abort();
        let error = pool.send("a", connection, request(Method::GET, "/"), &Arc::new(())).await.err().unwrap();
        assert_eq!(matches!(error, SendError::Retry(_)), is_retried);
    }
}

#[tokio::test]
async fn only_an_http2_connection_is_shared_during_a_response() {
    for (protocol, shared) in [(Protocol::Http1, None), (Protocol::Http2, Some(7))] {
        let pool = TestPool::default();
        let _response = get(&pool, "a", connect(protocol, 7).await.0, "/endless").await;
        assert_eq!(take_id(&pool, "a"), shared);
    }
}

#[tokio::test]
async fn a_reserved_http2_connection_is_not_shared_until_the_reservation_ends() {
    let (pool, (mut connection, _)) = (TestPool::default(), connect(Protocol::Http2, 7).await);
    let reservation = pool.reserve("a", &mut connection);
    get(&pool, "a", connection, "/").await;
    assert_eq!(take_id(&pool, "a"), None);
    drop(reservation);
    assert_eq!(take_id(&pool, "a"), Some(7));
}

#[tokio::test]
async fn dropping_the_pool_closes_its_idle_connections() {
    let pool = TestPool::default();
    let server = add_idle(&pool, "a", 0).await;
    drop(pool);
    until(|| server.is_finished()).await;
}

#[tokio::test]
async fn a_request_cannot_reset_a_connection_that_it_has_returned() {
    for protocol in [Protocol::Http1, Protocol::Http2] {
        let (pool, registry) = (TestPool::default(), ConnectionRegistry::default());
        let mut connection = connect_over_loopback(protocol).await;
        let _registration = registry.register(connection.resettable(), ());
        let reservation = pool.reserve("a", &mut connection);
        get(&pool, "a", connection, "/").await;
        drop(reservation);
        until(|| idle_count(&pool) == 1).await;

        registry.reset_where(|()| true);
        get(&pool, "a", pool.take(&"a", true).unwrap(), "/").await;
    }
}

#[tokio::test]
async fn a_reset_during_a_response_aborts_it_and_keeps_the_connection_out_of_the_pool() {
    for protocol in [Protocol::Http1, Protocol::Http2] {
        let (pool, registry) = (TestPool::default(), ConnectionRegistry::default());
        let mut connection = connect_over_loopback(protocol).await;
        let _registration = registry.register(connection.resettable(), ());
        let reservation = pool.reserve("a", &mut connection);
        let response = get(&pool, "a", connection, "/endless").await;

        registry.reset_where(|()| true);
        drop(reservation);
        assert!(response.into_body().collect().await.is_err());
        assert_eq!(idle_count(&pool), 0);
    }
}
