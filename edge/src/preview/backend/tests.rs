//! Tests of the drain that precedes a pause.

use std::pin::pin;
use std::sync::Weak;

use futures_util::FutureExt;
use http::Request;
use porthole_config::{Name, SandboxId, ScopedName};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

use super::*;
use crate::preview::guest_tls::Transport;
use crate::proxy::{self, Protocol, ResetHandle, UpstreamConnection};

fn backend() -> Backend {
    Backend::new(Route {
        is_public: false,
        id: "a".repeat(SandboxId::LENGTH).parse().unwrap(),
        name: ScopedName { tenant: Name::default_tenant(), name: "app".parse().unwrap() },
        label: "app-a".into(),
        ports: Default::default(),
        revocations: Default::default(),
        ssh_keys: Default::default(),
        host: None,
        is_quarantined: false,
    })
}

#[tokio::test(start_paused = true)]
async fn a_drain_closes_the_pooled_connections() {
    let (backend, key) = (backend(), PoolKey::Http1(Port::HTTP));
    let (client, mut guest) = tokio::io::duplex(4096);
    let connection = UpstreamConnection::handshake(
        client,
        ResetHandle::Socket(Weak::new()),
        Protocol::Http1,
        Transport::Plain,
    );
    let send = async {
        let (connection, request) = (connection.await.unwrap(), Request::new(proxy::empty()));
        backend.epoch().pool.send(key.clone(), connection, request, &Arc::new(())).await.ok().unwrap()
    };
    tokio::join!(send, async {
        assert!(guest.read(&mut [0; 4096]).await.unwrap() > 0);
        guest.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    });
    assert!(timeout(DRAIN_TIMEOUT, guest.read(&mut [0])).await.is_err(), "the connection is pooled");

    drop(backend.drain(false));
    assert!(backend.epoch().pool.take(&key, true).is_none());
    assert_eq!(timeout(DRAIN_TIMEOUT, guest.read(&mut [0])).await.unwrap().unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_the_requests_in_flight_but_not_for_later_requests() {
    let backend = backend();
    let epoch = backend.epoch();
    let in_flight = epoch.requests.token();
    let mut drained = pin!(backend.drain(false));
    assert!(epoch.requests.is_closed(), "a request that races the drain can tell");

    let _later = backend.epoch().requests.token();
    assert!(drained.as_mut().now_or_never().is_none());
    drop(in_flight);
    assert!(drained.now_or_never().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_request_delays_a_pause_or_a_migration_only_until_the_timeout() {
    for (is_migrating, limit) in [(false, DRAIN_TIMEOUT), (true, host::MIGRATION_DRAIN_TIMEOUT)] {
        let backend = backend();
        let (_in_flight, started) = (backend.epoch().requests.token(), Instant::now());
        backend.drain(is_migrating).await;
        assert_eq!(started.elapsed(), limit);
    }
}
