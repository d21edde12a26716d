//! Terminates the guest's SSH connection, and runs its sessions on a connection that the gateway signs in to with a key.

mod client;
mod server;
mod session;

use std::io;
use std::sync::Arc;

use anyhow::Context;
use futures_util::{StreamExt, stream};
use porthole_config::log::Protocol;
use porthole_config::policy::{Injection, SshLogin};
use tokio::time::timeout;

use self::server::{GuestHandler, OpenedSession};
use self::session::Relay;
use super::upstream::{self, LOGIN_TIMEOUT, Upstream};
use crate::gateway::connection::GuestConnection;
use crate::gateway::sandbox::Rules;
use crate::proxy::Socket;
use crate::proxy::failure::Code;
use crate::proxy::ssh_flow_control::FlowControl;

pub(super) async fn serve(
    connection: &GuestConnection,
    guest: Socket,
    rules: &Rules,
    injection: &Injection,
    login: &SshLogin,
) -> io::Result<()> {
    let issuer = connection.shared.issuer.load_full().ok_or(io::ErrorKind::NotConnected)?;
    let config =
        server::config(&issuer, &connection.by_address.host.to_string()).map_err(io::Error::other)?;
    let mut egress = upstream::begin(connection, Protocol::Ssh);
    // After a failure the guest is still served, since its client shows only a session's output.
    let connected = Upstream::connect(connection, &guest, &mut egress, rules, injection).await;
    let (server_handle, reset) = (
        connected.as_ref().ok().map(|upstream| upstream.stream.socket.reset_handle()),
        guest.wait_for_reset(),
    );
    let (handler, mut opened) = GuestHandler::new();

    let relay = async {
        let first = timeout(LOGIN_TIMEOUT, opened.recv()).await.ok()??;
        let (user, mut _registration) = (login.user.as_ref().unwrap_or(&first.user), None);
        let sign_in = async {
            let upstream = connected?;
            upstream.charge(&mut egress, injection)?;
            _registration = Some(upstream.registration);
            let signed_in = async {
                let key = upstream.secret.context("the injection has no key")?;
                let signing_in = client::sign_in(upstream.stream, &login.host_keys, user, &key);
                timeout(LOGIN_TIMEOUT, signing_in).await.context("the server did not answer the login")?
            };
            signed_in.await.map_err(|error| egress.fail(Code::UpstreamFailed, format!("{error:#}")))
        };
        let client = sign_in.await.map_err(|failure| failure.detail.into_owned());
        egress.log_now();
        // A shell could move branches past a guard.
        let is_only_for_git = login.is_only_for_git() || rules.login_injections(&egress.attempt).len() > 1;
        let relay = &Relay {
            shared: &connection.shared,
            egress: &egress,
            login,
            is_only_for_git,
            client,
            flow_control: FlowControl::with_budget(Arc::clone(&egress.sandbox.buffered_bytes)),
        };
        let sessions = stream::iter([first]).chain(stream::poll_fn(|context| opened.poll_recv(context)));
        let serve = async |OpenedSession { channel, _permit, .. }| relay.serve(channel).await;
        sessions.for_each_concurrent(None, serve).await;
        Some(())
    };
    tokio::select! {
        _ = async { russh::server::start_stream(config.into(), guest, handler).await?.1.await } => {}
        _ = relay => {}
        // russh does not poll the socket while a channel's input is blocked.
        () = reset => {}
    }
    // The client runs in a task of its own, which would otherwise wait for the server.
    server_handle.inspect(|handle| handle.reset());
    Ok(())
}
