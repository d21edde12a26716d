//! Signs in to PostgreSQL as the configured user, and then splices the session.

mod authentication;
mod startup;

use std::io;
use std::sync::Arc;

use anyhow::{Context, ensure};
use porthole_config::log::Protocol;
use porthole_config::policy::{Cause, Injection, PostgresLogin};
use porthole_wire::plugins::StoredSecret;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use self::authentication::{Credentials, authenticate, message};
use self::startup::{Startup, StartupPacket};
use super::upstream::{self, LOGIN_TIMEOUT, Upstream};
use crate::gateway::connection::GuestConnection;
use crate::gateway::egress_attempt::EgressAttempt;
use crate::gateway::sandbox::{Flow, Rules};
use crate::gateway::upstream::{Offer, UpstreamStream};
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Registration, Remote, Socket};

const TLS_HANDSHAKE: u8 = 0x16;
/// SQLSTATE `sqlserver_rejected_establishment_of_sqlconnection`.
const REJECTED: &str = "08004";

type Guest = Either<Socket, Box<tokio_rustls::server::TlsStream<Socket>>>;
type Server = Either<UpstreamStream, Box<tokio_rustls::client::TlsStream<UpstreamStream>>>;

struct Session<'a> {
    connection: &'a GuestConnection,
    rules: &'a Rules,
    injection: &'a Injection,
    login: &'a PostgresLogin,
    egress: EgressAttempt,
}

pub(super) async fn serve(
    connection: &GuestConnection,
    guest: Socket,
    rules: &Rules,
    injection: &Injection,
    login: &PostgresLogin,
) -> io::Result<()> {
    let reset_handle = guest.reset_handle();
    let mut session = Session {
        connection,
        rules,
        injection,
        login,
        egress: upstream::begin(connection, Protocol::Postgres),
    };
    let accepted =
        timeout(LOGIN_TIMEOUT, accept(connection, guest)).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    let (mut guest, opening) = accepted.inspect_err(|error| {
        session
            .egress
            .refuse(Cause::Unsupported, format!("the client did not begin a PostgreSQL session: {error}"));
    })?;
    let opened = match opening {
        StartupPacket::Startup(startup) => session.sign_in(socket_of(&guest), startup).await,
        cancel => {
            session.cancel(socket_of(&guest), &cancel).await.map_err(|_| io::ErrorKind::Other)?;
            // Without TLS's `close_notify`, libpq reports that the cancellation has failed.
            return guest.shutdown().await;
        }
    };
    let activity = Arc::clone(&session.egress.sandbox.activity);
    drop(session);
    match opened {
        Ok((server, greeting, _registration)) => {
            send(&mut guest, &greeting).await?;
            proxy::splice(guest, server, Remote::Upstream, activity)
                .await
                .inspect_err(|_| reset_handle.reset())
        }
        Err(failure) => {
            send(&mut guest, &report(b'E', "FATAL", REJECTED, &failure.detail)).await?;
            guest.shutdown().await
        }
    }
}

impl Session<'_> {
    /// Also returns what the guest is sent first.
    async fn sign_in(
        &mut self,
        guest: &Socket,
        startup: Startup,
    ) -> Result<(Server, Vec<u8>, Registration<Flow>), Failure> {
        let PostgresLogin { user, database } = self.login;
        let asked_user = startup.get("user").unwrap_or_default();
        // Without a database, clients name the user's.
        let asked_database = startup.get("database").filter(|name| !name.is_empty()).unwrap_or(asked_user);
        if asked_database != database && asked_database != asked_user {
            return Err(self
                .egress
                .refuse(Cause::Unsupported, format!("only the database {database:?} may be used")));
        } else if startup
            .get("replication")
            .is_some_and(|value| !["0", "false", "no", "off"].contains(&value))
        {
            return Err(self.egress.refuse(Cause::Unsupported, "replication is not allowed"));
        }
        let notice = (asked_user != user || asked_database != database).then(|| {
            report(
                b'N',
                "NOTICE",
                "00000",
                &format!("Porthole signed in as {user:?}, to the database {database:?}"),
            )
        });

        let upstream =
            Upstream::connect(self.connection, guest, &mut self.egress, self.rules, self.injection).await?;
        upstream.charge(&mut self.egress, self.injection)?;
        let Upstream { stream, secret, certificate, registration } = upstream;
        let sign_in = async {
            let mut server = self.secure(stream, certificate.as_deref()).await?;
            send(&mut server, &StartupPacket::Startup(startup.confined_to(user, database)).encode()).await?;
            let (password, has_tls) =
                (secret.as_ref().map(|secret| &secret.value), matches!(server, Either::Right(_)));
            let greeting =
                authenticate(&mut server, &self.connection.sandbox, Credentials { user, password, has_tls })
                    .await?;
            Ok((server, [greeting, notice.unwrap_or_default()].concat(), registration))
        };
        let signed_in =
            timeout(LOGIN_TIMEOUT, sign_in).await.context("the server did not answer the login").flatten();
        signed_in.map_err(|error| self.egress.fail(Code::UpstreamFailed, format!("{error:#}")))
    }

    /// The request names a session by a key that only that session's client has.
    async fn cancel(&mut self, guest: &Socket, request: &StartupPacket) -> Result<(), Failure> {
        let upstream =
            Upstream::connect(self.connection, guest, &mut self.egress, self.rules, self.injection).await?;
        let cancel = async {
            let mut server = self.secure(upstream.stream, upstream.certificate.as_deref()).await?;
            send(&mut server, &request.encode()).await?;
            // The client takes the close to mean that the server has acted.
            let _ = server.read_u8().await;
            Ok(())
        };
        let cancelled = timeout(LOGIN_TIMEOUT, cancel).await.context("the server did not answer").flatten();
        cancelled.map_err(|error| self.egress.fail(Code::UpstreamFailed, format!("{error:#}")))
    }

    async fn secure(
        &self,
        mut stream: UpstreamStream,
        certificate: Option<&StoredSecret>,
    ) -> anyhow::Result<Server> {
        if self.injection.plaintext {
            return Ok(Either::Left(stream));
        }
        send(&mut stream, &StartupPacket::Ssl.encode()).await?;
        ensure!(
            stream.read_u8().await? == b'S',
            "the server offers no TLS, which only `plaintext = true` accepts"
        );
        let name = self.egress.attempt.host.name().context("it has no host name")?;
        Ok(Either::Right(
            self.connection
                .shared
                .dialer
                .tls
                .connect(stream, name, Offer::Nothing, certificate)
                .await?
                .into(),
        ))
    }
}

/// Terminates TLS if the guest wants it, and returns its startup message or its request to cancel.
async fn accept(connection: &GuestConnection, mut guest: Socket) -> io::Result<(Guest, StartupPacket)> {
    let mut first = [0];
    guest.peek(&mut first).await?;
    if first != [TLS_HANDSHAKE] {
        let mut opening = StartupPacket::read(&mut guest).await?;
        if opening == StartupPacket::GssEncryption {
            send(&mut guest, b"N").await?;
            opening = StartupPacket::read(&mut guest).await?;
        }
        match opening {
            StartupPacket::Ssl => send(&mut guest, b"S").await?,
            opening => return Ok((Either::Left(guest), after_negotiation(opening)?)),
        }
    }
    let issuer = connection.shared.issuer.load_full().ok_or(io::ErrorKind::NotConnected)?;
    let mut config =
        issuer.server_config(&connection.by_address.host.to_string()).map_err(io::Error::other)?;
    Arc::make_mut(&mut config).alpn_protocols = vec![b"postgresql".into()];
    let mut guest = TlsAcceptor::from(config).accept(guest).await?;
    let opening = after_negotiation(StartupPacket::read(&mut guest).await?)?;
    Ok((Either::Right(guest.into()), opening))
}

fn after_negotiation(opening: StartupPacket) -> io::Result<StartupPacket> {
    match opening {
        StartupPacket::Ssl | StartupPacket::GssEncryption => {
            Err(io::Error::other("it asks for encryption twice"))
        }
        StartupPacket::Cancel(_) | StartupPacket::Startup(_) => Ok(opening),
    }
}

fn socket_of(guest: &Guest) -> &Socket {
    match guest {
        Either::Left(socket) => socket,
        Either::Right(tls) => tls.get_ref().0,
    }
}

/// An ErrorResponse or a NoticeResponse.
fn report(tag: u8, severity: &str, code: &str, text: &str) -> Vec<u8> {
    message(tag, format!("S{severity}\0V{severity}\0C{code}\0M{}\0\0", text.replace('\0', "")).as_bytes())
}

async fn send(peer: &mut (impl AsyncRead + AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    peer.write_all(bytes).await?;
    peer.flush().await
}
