//! Serves one SSH session channel: a shell, a command or SFTP.

use std::sync::Arc;

use porthole_cluster::Activity;
use porthole_config::lifecycle::ActivityKind;
use porthole_config::sandbox::check_arguments;
use porthole_wire::helper::{Frame, Job, Task, Terminal, WindowSize};
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelWriteHalf};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};

use super::connection_state::ConnectionState;
use crate::preview::dial;
use crate::proxy::ssh_flow_control::Inbox;

pub(super) const SFTP: &str = "sftp";
const STDERR: u32 = 1;
/// The exit status that `ssh` uses for its own failures, as opposed to the command's.
const NOT_RUN: u8 = 255;

pub(super) async fn serve(channel: Channel<Msg>, shared: Arc<ConnectionState>) {
    let (input, output) = channel.split();
    let (inbox, fill) = shared.flow_control.inbox(input);
    let ended = tokio::select! {
        ended = run(inbox, &output, &shared) => ended,
        never = fill => match never {},
    };
    let Some(outcome) = ended else { return };
    let finish = async {
        if let Err(reason) = &outcome {
            output.extended_data_bytes(STDERR, format!("porthole: {reason}\r\n")).await?;
        }
        output.exit_status(outcome.unwrap_or(NOT_RUN).into()).await?;
        output.eof().await?;
        output.close().await
    };
    let _ = shared.flow_control.send(finish).await;
}

/// Runs the session's job, and returns its exit status or the reason why it has none. `None` if the client has closed
/// the channel.
async fn run(
    mut inbox: Inbox<'_>,
    output: &ChannelWriteHalf<Msg>,
    shared: &ConnectionState,
) -> Option<Result<u8, String>> {
    let job = match read_job(&mut inbox).await? {
        Ok(job) => job,
        Err(reason) => return Some(Err(reason)),
    };
    let activity = shared.grant.backend().activity();
    // An interactive shell or SFTP lets the sandbox sleep between inputs, since the next input wakes it. A command
    // keeps the sandbox awake.
    let waits_for_user = matches!((&job.task, &job.terminal), (Task::Sftp, _) | (Task::Shell(None), Some(_)));
    let _running = (!waits_for_user).then(|| activity.hold(ActivityKind::Exec));
    let (from_helper, to_helper) = match dial::run(&shared.state, &shared.grant, job).await {
        Ok(helper) => tokio::io::split(helper),
        Err(failure) => return Some(Err(format!("{}. {}", failure.code.describe().2, failure.detail))),
    };
    tokio::select! {
        () = forward_input(inbox, to_helper, activity) => None,
        ended = forward_output(BufReader::new(from_helper), output, shared, activity) => ended,
    }
}

async fn read_job(inbox: &mut Inbox<'_>) -> Option<Result<Job, String>> {
    let mut terminal = None;
    let task = loop {
        match inbox.recv().await?.0 {
            ChannelMsg::RequestPty { term, col_width, row_height, .. } => {
                terminal = Some(Terminal { kind: term, size: window(col_width, row_height) });
            }
            ChannelMsg::RequestShell { .. } => break Task::Shell(None),
            ChannelMsg::RequestSubsystem { name, .. } if name == SFTP => break Task::Sftp,
            ChannelMsg::Exec { command, .. } => {
                let Ok(line) = String::from_utf8(command) else {
                    return Some(Err("a command must be UTF-8".into()));
                };
                if let Err(invalid) = check_arguments([&line]) {
                    return Some(Err(invalid.0));
                }
                break Task::Shell(Some(line));
            }
            ChannelMsg::Close => return None,
            _ => {}
        }
    };
    Some(Ok(Job { terminal, ..Job::new(task) }))
}

/// Returns when the channel is closed. Write errors are ignored, because a helper that takes no more input may still
/// have output.
async fn forward_input(mut inbox: Inbox<'_>, mut helper: impl AsyncWrite + Unpin, activity: &Arc<Activity>) {
    while let Some((message, _load)) = inbox.recv().await {
        let frame = match message {
            ChannelMsg::Data { data } if !data.is_empty() => Frame::Stdin(data.into()),
            ChannelMsg::Eof => Frame::Stdin(Vec::new()),
            ChannelMsg::WindowChange { col_width, row_height, .. } => {
                Frame::Resize(window(col_width, row_height))
            }
            ChannelMsg::Close => return,
            _ => continue,
        };
        activity.mark_and_wake(ActivityKind::Stream);
        let _ = helper.write_all(&frame.encode()).await;
    }
}

async fn forward_output(
    mut helper: impl AsyncRead + Unpin,
    output: &ChannelWriteHalf<Msg>,
    shared: &ConnectionState,
    activity: &Arc<Activity>,
) -> Option<Result<u8, String>> {
    loop {
        let frame = Frame::from_guest(&mut helper).await;
        activity.mark(ActivityKind::Stream);
        match frame {
            Ok(Frame::Stdout(bytes)) => shared.flow_control.send(output.data_bytes(bytes)).await.ok()?,
            Ok(Frame::Stderr(bytes)) => {
                shared.flow_control.send(output.extended_data_bytes(STDERR, bytes)).await.ok()?
            }
            Ok(Frame::Exit(status)) => return Some(Ok(status)),
            _ => return Some(Err("the connection to the program was lost".into())),
        }
    }
}

fn window(columns: u32, rows: u32) -> WindowSize {
    let [columns, rows] = [columns, rows].map(|count| count.try_into().unwrap_or(u16::MAX));
    WindowSize { columns, rows }
}
