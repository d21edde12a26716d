//! TLS to a dev server that speaks only HTTPS. Its certificate is not checked: the connection is to the sandbox's own
//! port, and that certificate is of the server's own making.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::Duration;

use http::header::{DATE, SERVER};
use http::{Response, StatusCode};
use porthole_runtime::{delegate_io, tls};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::proxy::{Protocol, SendError};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

static CONNECTOR: LazyLock<TlsConnector> = LazyLock::new(|| {
    let mut config: ClientConfig = tls::client_config(RootCertStore::empty());
    config.dangerous().set_certificate_verifier(Arc::new(AnyCertificate));
    // Every guest has the same name, so one guest's session would be offered to another.
    config.resumption = Resumption::disabled();
    Arc::new(config).into()
});

#[derive(Clone, Copy)]
pub(super) enum Transport {
    Plain,
    Tls,
}

/// Whether the outcome of a plain request on a new connection is how a TLS server reacts. Most close the connection.
/// Go and Tomcat send a bare 400, and nginx and Apache their usual one.
pub(super) fn suggests_tls<B>(outcome: &Result<Response<B>, SendError>) -> bool {
    match outcome {
        Ok(response) if response.status() == StatusCode::BAD_REQUEST => {
            let server = response.headers().get(SERVER).map_or(&[][..], |server| server.as_bytes());
            !response.headers().contains_key(DATE)
                || server.starts_with(b"nginx")
                || server.starts_with(b"Apache")
        }
        outcome => matches!(outcome, Err(SendError::Failed(_))),
    }
}

pub(super) async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    protocol: Protocol,
) -> io::Result<GuestTls<S>> {
    let name = ServerName::try_from("localhost").expect("it is a host name");
    let alpn = if protocol == Protocol::Http2 { "h2" } else { "http/1.1" };
    timeout(HANDSHAKE_TIMEOUT, CONNECTOR.with_alpn(vec![alpn.into()]).connect(name, stream))
        .await?
        .map(GuestTls)
}

/// Takes a close without `close_notify` for the end of the stream, as browsers do.
pub(super) struct GuestTls<S>(TlsStream<S>);

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for GuestTls<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.0).poll_read(context, buffer) {
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            polled => polled,
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for GuestTls<S> {
    delegate_io!(0: poll_write, poll_flush, poll_shutdown);
}

#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        tls::PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
