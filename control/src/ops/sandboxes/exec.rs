//! Runs a program in a sandbox, and translates between the API's JSON lines and the frames of the guest's helper.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use futures_util::Stream;
use porthole_api::json_stream::JsonStream;
use porthole_api::model::{ExecEvent, ExecInput};
use porthole_cluster::{Activity, Connection};
use porthole_config::ScopedName;
use porthole_config::lifecycle::ActivityKind;
use porthole_config::sandbox::check_arguments;
use porthole_wire::helper::{Frame, Job, Task};
use porthole_wire::host::Request;
use serde::de::IgnoredAny;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_util::sync::CancellationToken;

use crate::error::Result;
use crate::leader::Leader;

/// Dropping the returned stream kills the program.
pub(crate) async fn run(
    leader: &Leader,
    name: ScopedName,
    command: Vec<String>,
    input: JsonStream<Body>,
) -> Result<impl Stream<Item = ExecEvent> + use<>> {
    check_arguments(&command)?;

    let (row, job) =
        (leader.created_sandbox(name).await?, Job { task: Task::Program(command), terminal: None });
    let started = leader.hosts.with_client(&row, |client, id| {
        let (activity, job) = (client.activity(&id), job.clone());
        async move {
            Ok((activity.hold(ActivityKind::Exec), client.dial(&id, Request::Run(job)).await?, activity))
        }
    });
    let (running, helper, activity) = started.await?;

    let (output, stdin) = tokio::io::split(helper);
    let finished = CancellationToken::new();
    tokio::spawn(forward_stdin(input, stdin, activity, leader.hosts.guest_exit(row.id), finished.clone()));
    let events =
        futures_util::stream::unfold(Some((output, finished.drop_guard(), running)), async |state| {
            let (mut output, finished, running) = state?;
            let event = next_event(&mut output, finished.token()).await;
            let has_more = matches!(event, ExecEvent::Stdout(_) | ExecEvent::Stderr(_));
            Some((event, has_more.then_some((output, finished, running))))
        });
    Ok(events)
}

async fn forward_stdin(
    mut input: JsonStream<Body>,
    mut stdin: WriteHalf<Connection>,
    activity: Arc<Activity>,
    guest_exit: impl Future<Output = ()>,
    finished: CancellationToken,
) {
    tokio::select! {
        _ = copy_input(&mut input, &mut stdin, &activity) => {}
        () = guest_exit => finished.cancel(),
        () = finished.cancelled() => {}
    }
    // Closing the connection kills the program, so that the program cannot mistake truncated input for complete
    // input.
    let _ = stdin.shutdown().await;
    drop(stdin);
    // Drain the request. Otherwise a client that is still sending would be reset before it had read the exit status.
    while let Ok(Some(_)) = input.next::<IgnoredAny>().await {}
}

/// Returns only if the input fails or is malformed.
async fn copy_input(
    input: &mut JsonStream<Body>,
    stdin: &mut WriteHalf<Connection>,
    activity: &Arc<Activity>,
) -> Option<Infallible> {
    while let Some(chunk) = input.next::<ExecInput>().await.ok()? {
        let bytes = BASE64.decode(chunk.stdin).ok()?;
        if !bytes.is_empty() {
            activity.mark_and_wake(ActivityKind::Exec);
            stdin.write_all(&Frame::Stdin(bytes).encode()).await.ok()?;
        }
    }
    activity.mark_and_wake(ActivityKind::Exec);
    stdin.write_all(&Frame::Stdin(Vec::new()).encode()).await.ok()?;
    std::future::pending().await
}

async fn next_event(output: &mut ReadHalf<Connection>, finished: &CancellationToken) -> ExecEvent {
    match finished.run_until_cancelled(Frame::from_guest(output)).await {
        Some(Ok(Frame::Stdout(bytes))) => ExecEvent::Stdout(BASE64.encode(bytes)),
        Some(Ok(Frame::Stderr(bytes))) => ExecEvent::Stderr(BASE64.encode(bytes)),
        Some(Ok(Frame::Exit(status))) => ExecEvent::Exit(status),
        _ => ExecEvent::Error(
            "the program was cut off: its sandbox ended or moved, or its input was malformed".into(),
        ),
    }
}
