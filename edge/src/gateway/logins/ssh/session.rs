//! Relays one SSH session. Where only git may run, checks its command, and has `git-guard` check a push.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use porthole_config::lifecycle::ActivityKind;
use porthole_config::log::Event;
use porthole_config::policy::{Cause, GitCommand, SshLogin};
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, client, server};

use super::client::Client;
use crate::gateway::egress_attempt::EgressAttempt;
use crate::gateway::injection;
use crate::gateway::shared::SharedState;
use crate::proxy::plugins::{Chain, Stop};
use crate::proxy::ssh_flow_control::{FlowControl, Inbox};

const STDERR: u32 = 1;
/// The status with which OpenSSH reports errors of its own.
const FAILED: u32 = 255;
/// As much as `git-guard` reads.
const MAX_REF_UPDATE_BYTES: usize = 1 << 20;

/// What the sessions of one connection share.
pub(super) struct Relay<'a> {
    pub(super) shared: &'a Arc<SharedState>,
    pub(super) egress: &'a EgressAttempt,
    pub(super) login: &'a SshLogin,
    pub(super) is_only_for_git: bool,
    /// The error is why the gateway could not sign in.
    pub(super) client: Result<Client, String>,
    pub(super) flow_control: FlowControl,
}

type ToGuest = ChannelWriteHalf<server::Msg>;
type ToServer = ChannelWriteHalf<client::Msg>;

impl Relay<'_> {
    pub(super) async fn serve(&self, channel: Channel<server::Msg>) {
        let (input, guest) = channel.split();
        let (mut inbox, fill) = self.flow_control.inbox(input);
        let serve = async {
            if let Err(error) = self.relay(&mut inbox, &guest).await {
                let _ = self
                    .flow_control
                    .send(guest.extended_data_bytes(STDERR, format!("porthole: {error:#}\n")))
                    .await;
                let _ = self.flow_control.send(guest.exit_status(FAILED)).await;
            }
            let _ = self.flow_control.send(guest.close()).await;
        };
        tokio::select! {
            () = serve => {}
            never = fill => match never {},
        }
    }

    async fn relay(&self, inbox: &mut Inbox<'_>, guest: &ToGuest) -> Result<()> {
        let client = self.client.as_ref().map_err(|reason| anyhow::Error::msg(reason.clone()))?;
        let (from_server, server) =
            client.channel_open_session().await.context("the server refuses a session")?.split();
        let relayed = tokio::select! {
            relayed = self.guest_to_server(inbox, &server, guest) => relayed,
            relayed = self.server_to_guest(from_server, guest) => relayed,
        };
        let _ = server.close().await;
        relayed
    }

    async fn guest_to_server(&self, inbox: &mut Inbox<'_>, server: &ToServer, guest: &ToGuest) -> Result<()> {
        let mut has_started = false;
        while let Some((message, load)) = inbox.recv().await {
            self.egress.sandbox.activity.mark(ActivityKind::Outbound);
            let starts = matches!(
                message,
                ChannelMsg::Exec { .. }
                    | ChannelMsg::RequestShell { .. }
                    | ChannelMsg::RequestSubsystem { .. }
            );
            // A failure here means that the server has closed the session, which the other direction reports.
            let _ = match message {
                _ if starts && std::mem::replace(&mut has_started, true) => {
                    bail!("a session runs one command")
                }
                ChannelMsg::Exec { command, .. } if self.is_only_for_git => {
                    drop(load);
                    let guards = self.check_git(&command)?;
                    server.exec(true, command).await?;
                    match guards.0.is_empty() || self.guard_push(&guards, inbox, server, guest).await? {
                        true => Ok(()),
                        false => break,
                    }
                }
                _ if starts && self.is_only_for_git => return Err(self.refuse("only git may use this key")),
                // A server would hand input that comes early to the command, past the check of a push.
                ChannelMsg::Data { .. } if self.is_only_for_git && !has_started => {
                    return Err(self.refuse("it sends data before its command"));
                }
                ChannelMsg::Data { data } => server.data_bytes(data).await,
                ChannelMsg::Eof => server.eof().await,
                ChannelMsg::Close => break,
                ChannelMsg::SetEnv { variable_name: name, variable_value: value, .. }
                    if !self.is_only_for_git || name == "GIT_PROTOCOL" =>
                {
                    server.set_env(false, name, value).await
                }
                _ if self.is_only_for_git => Ok(()),
                ChannelMsg::Exec { command, .. } => server.exec(true, command).await,
                ChannelMsg::RequestShell { .. } => server.request_shell(true).await,
                ChannelMsg::RequestSubsystem { name, .. } => server.request_subsystem(true, name).await,
                ChannelMsg::RequestPty {
                    term,
                    col_width,
                    row_height,
                    pix_width,
                    pix_height,
                    terminal_modes,
                    ..
                } => {
                    server
                        .request_pty(
                            false,
                            &term,
                            col_width,
                            row_height,
                            pix_width,
                            pix_height,
                            &terminal_modes,
                        )
                        .await
                }
                ChannelMsg::WindowChange { col_width, row_height, pix_width, pix_height } => {
                    server.window_change(col_width, row_height, pix_width, pix_height).await
                }
                _ => Ok(()),
            };
        }
        Ok(())
    }

    async fn server_to_guest(&self, mut server: ChannelReadHalf, guest: &ToGuest) -> Result<()> {
        let flow = &self.flow_control;
        while let Some(message) = server.wait().await {
            self.egress.sandbox.activity.mark_and_wake(ActivityKind::Outbound);
            match message {
                ChannelMsg::Data { data } => flow.send(guest.data_bytes(data)).await?,
                ChannelMsg::ExtendedData { data, ext } => {
                    flow.send(guest.extended_data_bytes(ext, data)).await?
                }
                ChannelMsg::Eof => flow.send(guest.eof()).await?,
                ChannelMsg::ExitStatus { exit_status } => flow.send(guest.exit_status(exit_status)).await?,
                ChannelMsg::ExitSignal { .. } => flow.send(guest.exit_status(FAILED)).await?,
                ChannelMsg::Failure => bail!("the server refuses to run it"),
                ChannelMsg::Close => break,
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns the guards that the command must still pass, which only a push has.
    fn check_git(&self, command: &[u8]) -> Result<Chain> {
        match GitCommand::parse(command) {
            None => Err(self.refuse("only git may use this key")),
            Some(git) if !self.login.allows(&git) => Err(self
                .refuse(&format!("{:.128?} is not one of the injection's `repositories`", git.repository))),
            Some(GitCommand { is_push: false, .. }) => Ok(Chain::default()),
            Some(GitCommand { repository, is_push: true }) => injection::git_guards(
                self.shared,
                self.egress,
                self.login.fixes_names().then_some(repository),
            )
            .map_err(|missing| self.refuse(&missing)),
        }
    }

    /// Shows the guards the start of a push as an HTTP request. Returns whether they let it pass.
    async fn guard_push(
        &self,
        guards: &Chain,
        inbox: &mut Inbox<'_>,
        server: &ToServer,
        guest: &ToGuest,
    ) -> Result<bool> {
        let (mut start, mut position) = (Vec::new(), 0);
        while !skip_to_flush(&start, &mut position)
            .ok_or_else(|| self.refuse("this push is malformed, or too long"))?
        {
            match inbox.recv().await {
                Some((ChannelMsg::Data { data }, _)) => start.extend(data),
                Some((ChannelMsg::Eof | ChannelMsg::Close, _)) | None => return Ok(false),
                Some(_) => {}
            }
        }
        let start = Bytes::from(start);
        let request = Request::post("/git-receive-pack").body(crate::proxy::full(start.slice(..position)))?;
        let (reason, report) = match guards.on_request(request).await {
            Ok(_) => return Ok(server.data_bytes(start).await.is_ok()),
            Err(Stop::Refused { reason, response }) => (reason, response),
            Err(Stop::Responded(_) | Stop::Failed(_)) => ("its guard failed".into(), None),
        };
        let refusal = self.refuse(&reason);
        let report = report.ok_or(refusal)?.into_body().collect().await.map_err(anyhow::Error::from_boxed)?;
        self.flow_control.send(guest.data_bytes(report.to_bytes())).await?;
        // git sends its whole pack before it reads the report.
        while !matches!(inbox.recv().await, Some((ChannelMsg::Eof | ChannelMsg::Close, _)) | None) {}
        self.flow_control.send(guest.exit_status(0)).await?;
        Ok(false)
    }

    fn refuse(&self, reason: &str) -> anyhow::Error {
        let mut event = Event { secrets: Vec::new(), ..self.egress.event.clone() };
        event.set_denied(Cause::Plugin, reason.into());
        self.egress.sandbox.record(event, 1);
        anyhow::Error::msg(reason.to_owned())
    }
}

/// Moves `position` over git's pkt-lines. Returns whether it has passed a flush packet, or `None` if it never will.
fn skip_to_flush(bytes: &[u8], position: &mut usize) -> Option<bool> {
    while let Some(digits) = bytes.get(*position..*position + 4) {
        let length = usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?;
        *position = Some(*position + length.max(4)).filter(|end| *end <= MAX_REF_UPDATE_BYTES)?;
        if length == 0 {
            return Some(true);
        }
    }
    Some(false)
}
