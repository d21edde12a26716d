//! Terminates a guest's TLS with a certificate from the gateway's authority, and explains a failed handshake.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use porthole_config::HostName;
use porthole_runtime::delegate_io;
use porthole_wire::helper::BUNDLE_PATH;
use rustls::AlertDescription;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::sniff::Sniffed;
use crate::proxy::Socket;

/// Some clients verify the certificate only after the handshake. A close within this time counts as a
/// rejected certificate.
const VERIFICATION_TIMEOUT: Duration = Duration::from_secs(3);

/// Why an intercepted connection carries no request.
#[derive(Debug)]
pub(super) enum InterceptError {
    Certificate(AlertDescription),
    ClosedEarly,
    NotHttp,
    Handshake(io::Error),
}

/// `hello` is the ClientHello, which has already been read from `guest`.
pub(super) async fn accept(
    acceptor: TlsAcceptor,
    guest: Socket,
    hello: Vec<u8>,
) -> Result<TlsStream<impl AsyncRead + AsyncWrite + Unpin>, InterceptError> {
    let mut guest = acceptor.accept(Rewound { unread: hello.into(), socket: guest }).await?;
    let Ok(first) = timeout(VERIFICATION_TIMEOUT, guest.fill_buf()).await else { return Ok(guest) };
    match Sniffed::from_prefix(first?) {
        Sniffed::Http | Sniffed::MaybeHttp(_) => Ok(guest),
        Sniffed::Closed => Err(InterceptError::ClosedEarly),
        Sniffed::Tls | Sniffed::Other => Err(InterceptError::NotHttp),
    }
}

/// A socket whose first bytes are read a second time.
struct Rewound {
    unread: Bytes,
    socket: Socket,
}

impl AsyncRead for Rewound {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.socket).poll_read(context, buffer);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Rewound {
    delegate_io!(socket: poll_write, poll_write_vectored, is_write_vectored, poll_flush, poll_shutdown);
}

impl InterceptError {
    /// The reason for the log, with advice. `how_to_splice` is `None` if a rule or an injection requires
    /// inspection.
    pub(super) fn explain(&self, host: &HostName, how_to_splice: Option<String>) -> String {
        let what = match self {
            Self::Certificate(alert) => format!("the client refused the gateway's certificate ({alert:?})"),
            Self::ClosedEarly => {
                "the client hung up before any request, so it may have refused the gateway's certificate"
                    .into()
            }
            Self::NotHttp => "the client does not speak HTTP inside TLS".into(),
            Self::Handshake(error) => format!("the client's TLS handshake with the gateway failed: {error}"),
        };
        let trust = format!("have it trust {BUNDLE_PATH}");
        match (matches!(self, Self::Certificate(_) | Self::ClosedEarly), how_to_splice) {
            (true, Some(splice)) => format!("{what}; {trust}, or {splice}"),
            (false, Some(splice)) => format!("{what}; {splice}"),
            (true, None) => format!("{what}; {trust}, since the policy must read requests to {host}"),
            (false, None) => format!("{what}, and the policy must read requests to {host}"),
        }
    }
}

impl From<io::Error> for InterceptError {
    fn from(error: io::Error) -> Self {
        use AlertDescription::{BadCertificate, CertificateUnknown, UnknownCA, UnsupportedCertificate};

        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::AlertReceived(
                alert @ (BadCertificate | CertificateUnknown | UnknownCA | UnsupportedCertificate),
            )) => Self::Certificate(*alert),
            Some(rustls::Error::NoApplicationProtocol) => Self::NotHttp,
            // OpenSSL can send its alert unencrypted when the gateway already expects encrypted records.
            Some(rustls::Error::DecryptError) | None => Self::ClosedEarly,
            Some(_) => Self::Handshake(error),
        }
    }
}
