//! The demo's small internet: a resolver, a web site, and an API that wants a key.

use std::convert::Infallible;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use hickory_proto::rr::RData;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::Full;
use hyper_util::rt::{TokioExecutor, TokioIo};
use porthole_edge::CertificateIssuer;
use porthole_runtime::authority::Authority;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::resolver::Resolver;

pub(super) const PAGE: &str = include_str!("page.html");
pub(super) const PAGE_PORT: u16 = 3000;

pub(super) const SITE: &str = "docs.demo.test";
pub(super) const DENIED_SITE: &str = "elsewhere.demo.test";
pub(super) const API: &str = "api.demo.test";

type Answer = Arc<dyn Fn(&HeaderMap) -> (StatusCode, &'static str) + Send + Sync>;

pub(super) struct Outside {
    pub(super) resolver: Resolver,
    pub(super) site_port: u16,
    pub(super) api_port: u16,
    /// What the API accepts. It is new for each run.
    pub(super) key: String,
    /// The root of the API's certificate, in PEM.
    pub(super) root: String,
}

impl Outside {
    pub(super) async fn start() -> Result<Self> {
        let loopback = (Ipv4Addr::LOCALHOST, 0);
        let zone = |name: &str| {
            [SITE, DENIED_SITE, API]
                .into_iter()
                .filter(|known| *known == name)
                .map(|_| RData::A(Ipv4Addr::LOCALHOST.into()))
                .collect()
        };
        let (site, api) = (TcpListener::bind(loopback).await?, TcpListener::bind(loopback).await?);
        let authority = Authority::generate("Porthole demo")?;
        let mut random = [0; 16];
        aws_lc_rs::rand::fill(&mut random)?;
        let outside = Self {
            resolver: Resolver::start(UdpSocket::bind(loopback)?, zone)?,
            site_port: site.local_addr()?.port(),
            api_port: api.local_addr()?.port(),
            key: format!("sk-demo-{:032x}", u128::from_be_bytes(random)),
            root: authority.certificate.clone(),
        };

        let expected = format!("Bearer {}", outside.key);
        let check_key: Answer = Arc::new(move |headers| match headers.get(AUTHORIZATION) {
            Some(sent) if *sent == expected => (StatusCode::OK, "the API accepts this key\n"),
            _ => (StatusCode::UNAUTHORIZED, "the API does not know this key\n"),
        });
        tokio::spawn(serve(
            api,
            Some(CertificateIssuer::new(authority).server_config(API)?.into()),
            check_key,
        ));
        tokio::spawn(serve(site, None, Arc::new(|_| (StatusCode::OK, "hello from outside\n"))));
        Ok(outside)
    }
}

/// Runs inside a process sandbox.
pub(crate) async fn serve_page() -> Result<()> {
    serve(
        TcpListener::bind((Ipv4Addr::LOCALHOST, PAGE_PORT)).await?,
        None,
        Arc::new(|_| (StatusCode::OK, PAGE)),
    )
    .await
}

async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, answer: Answer) -> Result<()> {
    loop {
        let ((stream, _), tls, answer) = (listener.accept().await?, tls.clone(), Arc::clone(&answer));
        tokio::spawn(async move {
            match tls {
                Some(tls) => converse(tls.accept(stream).await.ok()?, answer).await,
                None => converse(stream, answer).await,
            }
        });
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin + 'static, answer: Answer) -> Option<()> {
    let service = hyper::service::service_fn(move |request: http::Request<_>| {
        let (status, text) = answer(request.headers());
        let mut response = Response::new(Full::<Bytes>::from(text));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/html; charset=utf-8"));
        std::future::ready(Ok::<_, Infallible>(response))
    });
    hyper_util::server::conn::auto::Builder::new(TokioExecutor::new())
        .serve_connection(TokioIo::new(stream), service)
        .await
        .ok()
}
