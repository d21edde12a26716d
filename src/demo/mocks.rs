//! The demo's mock servers: a DNS server, a web site, an API that requires a key, and the sandbox's own web server.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use hickory_proto::rr::RData;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use porthole_edge::CertificateIssuer;
use porthole_runtime::authority::Authority;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use super::dns_server::Resolver;

pub(super) const PAGE: &str = include_str!("page.html");
pub(super) const PAGE_PORT: u16 = 3000;

pub(super) const SITE: &str = "docs.demo.test";
pub(super) const DENIED_SITE: &str = "elsewhere.demo.test";
pub(super) const API: &str = "api.demo.test";

type Handler = Arc<dyn Fn(&HeaderMap) -> (StatusCode, &'static str) + Send + Sync>;

pub(super) struct Mocks {
    pub(super) resolver: Resolver,
    pub(super) site_port: u16,
    pub(super) api_port: u16,
    /// The key that the mock API accepts, generated for each run.
    pub(super) key: String,
    /// The root certificate that signed the mock API's certificate, in PEM.
    pub(super) root: String,
}

impl Mocks {
    pub(super) async fn start() -> Result<Self> {
        let loopback = (Ipv4Addr::LOCALHOST, 0);
        let zone = |name: &str| {
            let is_known = [SITE, DENIED_SITE, API].contains(&name);
            if is_known { vec![RData::A(Ipv4Addr::LOCALHOST.into())] } else { Vec::new() }
        };
        let (site, api) = (TcpListener::bind(loopback).await?, TcpListener::bind(loopback).await?);
        let authority = Authority::generate("Porthole demo")?;
        let mut random = [0; 16];
        aws_lc_rs::rand::fill(&mut random)?;
        let mocks = Self {
            resolver: Resolver::start(UdpSocket::bind(loopback)?, zone)?,
            site_port: site.local_addr()?.port(),
            api_port: api.local_addr()?.port(),
            key: format!("sk-demo-{:032x}", u128::from_be_bytes(random)),
            root: authority.certificate.clone(),
        };

        let expected = format!("Bearer {}", mocks.key);
        let check_key: Handler = Arc::new(move |headers| match headers.get(AUTHORIZATION) {
            Some(sent) if *sent == expected => (StatusCode::OK, "the API accepts this key\n"),
            _ => (StatusCode::UNAUTHORIZED, "the API rejects this key\n"),
        });
        let tls = CertificateIssuer::new(authority).server_config(API)?;
        tokio::spawn(serve(api, Some(tls.into()), check_key));
        tokio::spawn(serve(site, None, Arc::new(|_| (StatusCode::OK, "hello from outside\n"))));
        Ok(mocks)
    }
}

/// Serves the demo's page. Runs inside a process sandbox, which may have no other web server.
pub(crate) async fn serve_page() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PAGE_PORT)).await?;
    serve(listener, None, Arc::new(|_| (StatusCode::OK, PAGE))).await
}

async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, handler: Handler) -> Result<()> {
    loop {
        let ((stream, _), tls, handler) = (listener.accept().await?, tls.clone(), Arc::clone(&handler));
        tokio::spawn(async move {
            // One type for both kinds of stream, so that hyper's server is compiled once.
            let stream = match tls {
                Some(tls) => Either::Left(tls.accept(stream).await.ok()?),
                None => Either::Right(stream),
            };
            let service = service_fn(move |request: Request<_>| {
                let (status, text) = handler(request.headers());
                let response =
                    Response::builder().status(status).header(CONTENT_TYPE, "text/html; charset=utf-8");
                std::future::ready(response.body(Full::<Bytes>::from(text)))
            });
            let server = auto::Builder::new(TokioExecutor::new());
            server.serve_connection(TokioIo::new(stream), service).await.ok()
        });
    }
}
