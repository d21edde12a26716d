//! Decides what becomes of a guest's connection: refused, spliced, or read as HTTP.

use std::io::{self, Cursor};
use std::sync::Arc;
use std::time::Duration;

use porthole_config::{HostName, Port, SandboxId};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::requests::{self, Channel};
use super::sandbox::{Destination, Purpose, Sandbox};
use super::{Shared, hello};
use crate::failure::Failure;
use crate::forward::{self, Protocol, Socket};

/// For a guest to say which host it wants.
const OPENING_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a guest may be silent before the server is asked whether it speaks first.
const HEAD_START: Duration = Duration::from_millis(100);

struct Connection {
    shared: Arc<Shared>,
    id: SandboxId,
    guest: TcpStream,
    port: Port,
    /// The name whose stand-in address the guest dialled.
    dialled: Option<HostName>,
}

pub(super) async fn serve(shared: Arc<Shared>, id: SandboxId, guest: TcpStream) -> io::Result<()> {
    let target = rustix::net::sockopt::ip_original_dst(&guest)?;
    let port = Port::new(target.port()).ok_or(io::ErrorKind::InvalidInput)?;
    let sandbox = shared.directory.sandbox(&id).ok();
    let dialled = sandbox.as_ref().and_then(|sandbox| sandbox.stand_ins.name_at(*target.ip()));
    let connection = Connection { shared, id, guest, port, dialled: dialled.clone() };

    match (sandbox, dialled) {
        _ if port.is_web() => connection.by_its_opening().await,
        (Some(sandbox), Some(host)) => connection.by_its_address(&sandbox, Destination { host, port }).await,
        _ => connection.reset(),
    }
}

impl Connection {
    /// On ports 80 and 443, the traffic says which host it is for.
    async fn by_its_opening(self) -> io::Result<()> {
        if self.peek().await? == Some(hello::FIRST_BYTE) {
            self.take_tls().await
        } else {
            self.take_http().await
        }
    }

    /// On other ports any protocol may follow, and it is looked into only for the sake of an injection.
    async fn by_its_address(self, sandbox: &Sandbox, destination: Destination) -> io::Result<()> {
        let rules = sandbox.rules();
        let injections = rules.injections(&destination);
        if !injections.is_empty() {
            let server_speaks = async {
                sleep(HEAD_START).await;
                let upstream = self.connect(sandbox, &destination, Purpose::SpliceSeen).await?;
                upstream.has_spoken().await;
                Ok::<_, Failure>(upstream)
            };
            let first = tokio::select! {
                first = self.peek() => first?,
                Ok(upstream) = server_speaks => return self.splice(upstream, &[]).await,
            };
            if first == Some(hello::FIRST_BYTE) {
                return self.take_tls().await;
            }
            if injections.iter().any(|injection| injection.plaintext) {
                return self.take_http().await;
            }
        }
        let purpose = if injections.is_empty() { Purpose::SpliceUnseen } else { Purpose::SpliceSeen };
        match self.connect(sandbox, &destination, purpose).await {
            Ok(upstream) => self.splice(upstream, &[]).await,
            Err(_) => self.reset(),
        }
    }

    async fn take_http(self) -> io::Result<()> {
        let protocol = forward::sniff_protocol(&self.guest).await;
        let channel = Channel { shared: self.shared, sandbox: self.id, port: self.port, server_name: None };
        requests::serve(self.guest, protocol, channel).await;
        Ok(())
    }

    async fn take_tls(mut self) -> io::Result<()> {
        let hello = timeout(OPENING_TIMEOUT, hello::read(&mut self.guest)).await??;
        let host = hello.server_name.map_or(self.dialled.clone(), |name| name.parse().ok());
        if let (Ok(sandbox), Some(host)) = (self.shared.directory.sandbox(&self.id), host) {
            let (rules, destination) = (sandbox.rules(), Destination { host, port: self.port });
            if rules.judge(&destination).is_ok() && !rules.injections(&destination).is_empty() {
                return self.intercept(destination.host, hello.bytes).await;
            }
            if let Ok(upstream) = self.connect(&sandbox, &destination, Purpose::SpliceUnseen).await {
                return self.splice(upstream, &hello.bytes).await;
            }
        }
        self.guest.write_all(&hello::REFUSAL).await
    }

    async fn intercept(self, host: HostName, hello: Vec<u8>) -> io::Result<()> {
        let mint = self.shared.directory.mint.load_full().ok_or(io::ErrorKind::NotConnected)?;
        let acceptor = TlsAcceptor::from(mint.server_config(host.as_str()).map_err(io::Error::other)?);
        let (reader, writer) = self.guest.into_split();
        let replayed = tokio::io::join(tokio::io::AsyncReadExt::chain(Cursor::new(hello), reader), writer);
        let guest = timeout(OPENING_TIMEOUT, acceptor.accept(replayed)).await??;

        let protocol = Protocol::negotiated(guest.get_ref().1.alpn_protocol());
        let channel =
            Channel { shared: self.shared, sandbox: self.id, port: self.port, server_name: Some(host) };
        requests::serve(guest, protocol, channel).await;
        Ok(())
    }

    async fn splice(mut self, mut upstream: Socket, already_read: &[u8]) -> io::Result<()> {
        upstream.write_all(already_read).await?;
        match tokio::io::copy_bidirectional(&mut self.guest, &mut upstream).await {
            Ok(_) => Ok(()),
            Err(_) => self.reset(),
        }
    }

    async fn connect(
        &self,
        sandbox: &Sandbox,
        destination: &Destination,
        purpose: Purpose,
    ) -> Result<Socket, Failure> {
        self.shared.internet.connect(sandbox, &sandbox.rules().judge(destination)?, purpose).await
    }

    async fn peek(&self) -> io::Result<Option<u8>> {
        let mut first = [0];
        let length = timeout(OPENING_TIMEOUT, self.guest.peek(&mut first)).await??;
        Ok((length > 0).then_some(first[0]))
    }

    /// A plain close would pass for the end of an empty or whole answer.
    fn reset(self) -> io::Result<()> {
        Ok(rustix::net::sockopt::set_socket_linger(&self.guest, Some(Duration::ZERO))?)
    }
}
