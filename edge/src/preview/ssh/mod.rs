//! The edge's SSH server. The edge terminates SSH, and the helper in the guest runs the sessions' programs.

mod connection_state;
mod session;

use std::sync::Arc;
use std::time::Duration;

use porthole_config::Port;
use russh::keys::{HashAlg, PrivateKey, PublicKey};
use russh::server::{
    Auth, ChannelOpenHandle, Config, Handler, Msg, PublicKeyOffer, Session, VerifiedPublicKey,
};
use russh::{Channel, ChannelId, ChannelOpenFailure, Error, MethodKind, MethodSet, SshId};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::connection_state::ConnectionState;
use super::access::{self, Grant};
use super::dial;
use super::state::EdgeState;
use crate::proxy::ssh_flow_control::FlowControl;
use crate::proxy::{self, Remote, ResetHandle, Socket};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_CHANNELS: usize = 256;
/// A client tries each key of its agent in turn.
const MAX_ATTEMPTS: usize = 32;

pub(super) fn config(host_key: &str) -> Result<Config, russh::keys::ssh_key::Error> {
    let mut config = Config::default();
    config.server_id = SshId::Standard("SSH-2.0-Porthole".into());
    config.keys = vec![PrivateKey::from_openssh(host_key)?];
    config.methods = MethodSet::from(&[MethodKind::PublicKey][..]);
    // No delay after a failed attempt: tokens and keys are too long to guess.
    config.auth_rejection_time = Duration::ZERO;
    config.max_auth_attempts = MAX_ATTEMPTS;
    config.inactivity_timeout = None;
    config.channel_buffer_size = 4;
    Ok(config)
}

pub(super) async fn serve(stream: TcpStream, state: Arc<EdgeState>) {
    let Some(config) = state.directory.ssh.load_full() else { return };
    let (socket, logged_in) = (Socket::new(stream), CancellationToken::new());
    let connection = Connection {
        state,
        reset_handle: socket.reset_handle(),
        logged_in: logged_in.clone(),
        authenticated: None,
        channels: JoinSet::new(),
    };
    // russh does not poll the socket while a channel's input is blocked, so watch for a reset separately.
    let reset = socket.wait_for_reset();
    let login_timeout = async {
        if tokio::time::timeout(LOGIN_TIMEOUT, logged_in.cancelled()).await.is_ok() {
            std::future::pending().await
        }
    };
    tokio::select! {
        _ = async { russh::server::start_stream(config, socket, connection).await?.1.await } => {}
        () = login_timeout => {}
        () = reset => {}
    }
}

struct Connection {
    state: Arc<EdgeState>,
    reset_handle: ResetHandle,
    logged_in: CancellationToken,
    authenticated: Option<Arc<ConnectionState>>,
    channels: JoinSet<()>,
}

impl Connection {
    fn log_in(&mut self, grant: Option<Grant>) -> Auth {
        self.authenticated = grant.and_then(|grant| {
            let _registration = dial::register(&self.state, &grant, self.reset_handle.clone()).ok()?;
            let (state, flow_control) = (Arc::clone(&self.state), FlowControl::default());
            Some(Arc::new(ConnectionState { state, grant, flow_control, _registration }))
        });
        self.authenticated.as_ref().map_or_else(Auth::reject, |_| {
            self.logged_in.cancel();
            Auth::Accept
        })
    }

    async fn check_key(&mut self, user: &str, key: &PublicKey) -> Option<Grant> {
        access::check_ssh_key(&self.state, user, key.fingerprint(HashAlg::Sha256).to_string()).await
    }

    /// The shared state for a new channel. `None` before authentication, or at the limit of channels.
    fn state_for_channel(&mut self) -> Option<Arc<ConnectionState>> {
        while self.channels.try_join_next().is_some() {}
        self.authenticated.clone().filter(|_| self.channels.len() < MAX_CHANNELS)
    }
}

/// These callbacks only accept or reject a channel request. The channel's task receives the request itself, in order
/// with the channel's data.
impl Handler for Connection {
    type Error = Error;

    async fn auth_none(&mut self, user: &str) -> Result<Auth, Error> {
        let grant = access::check_ssh_token(&self.state, user).await;
        Ok(self.log_in(grant))
    }

    async fn auth_publickey_offered(&mut self, user: &str, offer: PublicKeyOffer<'_>) -> Result<Auth, Error> {
        Ok(self.check_key(user, offer.public_key).await.map_or_else(Auth::reject, |_| Auth::Accept))
    }

    async fn auth_publickey(&mut self, user: &str, key: VerifiedPublicKey<'_>) -> Result<Auth, Error> {
        let grant = self.check_key(user, key.public_key).await;
        Ok(self.log_in(grant))
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        match self.state_for_channel() {
            Some(shared) => {
                reply.accept().await;
                self.channels.spawn(session::serve(channel, shared));
            }
            None => reply.reject(ChannelOpenFailure::ResourceShortage).await,
        }
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        let is_local = ["localhost", "127.0.0.1", "::1"].contains(&host);
        let port = u16::try_from(port).ok().and_then(Port::new).filter(|_| is_local);
        match (self.state_for_channel(), port) {
            (Some(shared), Some(port)) => {
                drop(self.channels.spawn(forward_port(channel, reply, shared, port)))
            }
            (Some(_), None) => {
                reply.reject(failure(1, "only the sandbox's own ports are forwarded: name localhost")).await
            }
            (None, _) => reply.reject(ChannelOpenFailure::ResourceShortage).await,
        }
        Ok(())
    }

    async fn pty_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(russh::Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_success(channel)
    }

    async fn shell_request(&mut self, channel: ChannelId, session: &mut Session) -> Result<(), Error> {
        session.channel_success(channel)
    }

    async fn exec_request(
        &mut self,
        channel: ChannelId,
        _: &[u8],
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_success(channel)
    }

    async fn subsystem_request(
        &mut self,
        channel: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Result<(), Error> {
        match name {
            session::SFTP => session.channel_success(channel),
            _ => session.channel_failure(channel),
        }
    }

    async fn env_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: &str,
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_failure(channel)
    }

    async fn x11_request(
        &mut self,
        channel: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_failure(channel)
    }
}

/// Serves `ssh -L`. The token need not name the port, because anyone with a shell can reach every port anyway.
async fn forward_port(
    channel: Channel<Msg>,
    reply: ChannelOpenHandle,
    shared: Arc<ConnectionState>,
    port: Port,
) {
    let (guest, _registration) = match dial::connect(&shared.state, &shared.grant, port).await {
        Ok(connected) => connected,
        Err(refused) => return reply.reject(failure(2, &refused.detail)).await,
    };
    reply.accept().await;
    let (ours, theirs) = tokio::io::duplex(proxy::ssh_flow_control::BUFFER_BYTES);
    let activity = Arc::clone(shared.grant.backend().activity());
    tokio::join!(shared.flow_control.join(channel, theirs), async {
        drop(proxy::splice(guest, ours, Remote::Visitor, activity).await)
    });
}

/// `code` is a reason code of RFC 4254: 1 for administratively prohibited, 2 for connect failed.
fn failure(code: u32, reason: &str) -> ChannelOpenFailure {
    ChannelOpenFailure::Other { code, reason: reason.into() }
}
