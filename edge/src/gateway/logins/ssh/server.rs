//! The SSH server that the guest talks to. It lets anyone in, since the connection's socket identifies the sandbox.

use std::time::Duration;

use porthole_runtime::authority::DerivedKey;
use russh::keys::PrivateKey;
use russh::keys::ssh_key::certificate::{Builder, CertType};
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session, VerifiedPublicKey};
use russh::{Channel, ChannelId, ChannelOpenFailure, Error, SshId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::CertificateIssuer;

/// OpenSSH's default for `MaxSessions`.
const MAX_SESSIONS: usize = 10;

/// The guest's `known_hosts` trusts the authority that signs this host certificate.
pub(super) fn config(issuer: &CertificateIssuer, host: &str) -> anyhow::Result<Config> {
    let [authority, key] = [DerivedKey::SshAuthority, DerivedKey::SshHost]
        .map(|purpose| PrivateKey::from(Ed25519Keypair::from_seed(&issuer.derive_key(purpose))));
    let mut nonce = [0; 32];
    aws_lc_rs::rand::fill(&mut nonce)?;
    // It never expires, since a guest's clock may be wrong after a wake.
    let mut certificate = Builder::new(nonce, key.public_key().clone(), 0, i64::MAX as u64)?;
    certificate.cert_type(CertType::Host)?.key_id("porthole")?.valid_principal(host)?;
    let mut config = Config::default();
    config.server_id = SshId::Standard("SSH-2.0-Porthole".into());
    config.certificates = vec![certificate.sign(&authority)?];
    config.keys = vec![key];
    config.auth_rejection_time = Duration::ZERO;
    config.inactivity_timeout = None;
    config.channel_buffer_size = 4;
    Ok(config)
}

pub(super) struct OpenedSession {
    /// The user that the guest has named.
    pub(super) user: String,
    pub(super) channel: Channel<Msg>,
    pub(super) _permit: OwnedSemaphorePermit,
}

/// Accepts each request at once. The session's task receives the request itself, in order with the data.
pub(super) struct GuestHandler {
    user: String,
    permits: std::sync::Arc<Semaphore>,
    sessions: mpsc::UnboundedSender<OpenedSession>,
}

impl GuestHandler {
    pub(super) fn new() -> (Self, mpsc::UnboundedReceiver<OpenedSession>) {
        let (sessions, opened) = mpsc::unbounded_channel();
        (Self { user: String::new(), permits: Semaphore::new(MAX_SESSIONS).into(), sessions }, opened)
    }

    fn accept(&mut self, user: &str) -> Result<Auth, Error> {
        self.user = user.into();
        Ok(Auth::Accept)
    }
}

impl Handler for GuestHandler {
    type Error = Error;

    async fn auth_none(&mut self, user: &str) -> Result<Auth, Error> {
        self.accept(user)
    }

    async fn auth_password(&mut self, user: &str, _: &str) -> Result<Auth, Error> {
        self.accept(user)
    }

    async fn auth_publickey(&mut self, user: &str, _: VerifiedPublicKey<'_>) -> Result<Auth, Error> {
        self.accept(user)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        match self.permits.clone().try_acquire_owned() {
            Ok(_permit) => {
                reply.accept().await;
                let _ = self.sessions.send(OpenedSession { user: self.user.clone(), channel, _permit });
            }
            Err(_) => reply.reject(ChannelOpenFailure::ResourceShortage).await,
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

    async fn env_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: &str,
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
        _: &str,
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_success(channel)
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
