//! Runs a program in a sandbox: translates between the API's JSON lines and the helper's frames.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use http::header::CONTENT_TYPE;
use porthole_api::json_stream::{JsonStream, line};
use porthole_api::model::{Exec, ExecEvent, ExecInput};
use porthole_cluster::{Activity, Connection};
use porthole_config::lifecycle::Use;
use porthole_config::sandbox::check_arguments;
use porthole_wire::helper::{Frame, Job, Task};
use porthole_wire::host::Request;
use serde::de::IgnoredAny;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::extract::{Subject, bad_json};
use super::gate::BODY_TIMEOUT;
use super::sandboxes::made;
use crate::error::{Error, Result};
use crate::placement;

/// Run a program, waking the sandbox for it. Hanging up kills the program.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/exec", tag = "sandboxes", params(("name" = String, Path)),
    request_body = Exec, responses((status = 200, body = ExecEvent, content_type = "application/x-ndjson"), Error))]
pub(super) async fn exec(
    State(service): Shared,
    Subject(name): Subject,
    body: Body,
) -> Result<impl IntoResponse> {
    let mut input = JsonStream::new(body);
    let exec = timeout(BODY_TIMEOUT, input.next::<Exec>()).await.unwrap_or(Ok(None));
    let command = exec
        .map_err(|error| bad_json(&error))?
        .map(|exec| exec.command)
        .filter(|command| !command.is_empty())
        .ok_or(Error::Invalid("there is no command to run".into()))?;
    check_arguments(&command)?;

    let (row, job) = (made(&service, name).await?, Job { task: Task::Program(command), terminal: None });
    let started = placement::at_its_host(&service, &row, |link, id| {
        let (activity, job) = (link.activity(&id), job.clone());
        async move { Ok((activity.hold(Use::Exec), link.dial(&id, Request::Run(job)).await?, activity)) }
    });
    let (running, helper, activity) = started.await?;

    let (output, stdin) = tokio::io::split(helper);
    let over = CancellationToken::new();
    tokio::spawn(feed(input, stdin, activity, service.ending_of(row.id), over.clone()));
    let events = futures_util::stream::unfold(Some((output, over.drop_guard(), running)), async |state| {
        let (mut output, over, running) = state?;
        let event = next_event(&mut output, over.token()).await;
        let goes_on = matches!(event, ExecEvent::Stdout(_) | ExecEvent::Stderr(_));
        Some((Ok::<_, Infallible>(line(&event)), goes_on.then_some((output, over, running))))
    });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(events)))
}

async fn feed(
    mut input: JsonStream<Body>,
    mut stdin: WriteHalf<Connection>,
    activity: Arc<Activity>,
    ending: impl Future<Output = ()>,
    over: CancellationToken,
) {
    tokio::select! {
        _ = pass_input(&mut input, &mut stdin, &activity) => {}
        () = ending => over.cancel(),
        () = over.cancelled() => {}
    }
    // Hanging up kills the program: input that broke off must not pass for whole.
    let _ = stdin.shutdown().await;
    drop(stdin);
    // A client that is still sending would be reset before it had read the exit status.
    while let Ok(Some(_)) = input.next::<IgnoredAny>().await {}
}

/// Ends only if the input breaks off.
async fn pass_input(
    input: &mut JsonStream<Body>,
    stdin: &mut WriteHalf<Connection>,
    activity: &Arc<Activity>,
) -> Option<Infallible> {
    while let Some(chunk) = input.next::<ExecInput>().await.ok()? {
        let bytes = BASE64.decode(chunk.stdin).ok()?;
        if !bytes.is_empty() {
            activity.mark_and_wake(Use::Exec);
            stdin.write_all(&Frame::Stdin(bytes).encode()).await.ok()?;
        }
    }
    activity.mark_and_wake(Use::Exec);
    stdin.write_all(&Frame::Stdin(Vec::new()).encode()).await.ok()?;
    std::future::pending().await
}

async fn next_event(output: &mut ReadHalf<Connection>, over: &CancellationToken) -> ExecEvent {
    match over.run_until_cancelled(Frame::from_guest(output)).await {
        Some(Ok(Frame::Stdout(bytes))) => ExecEvent::Stdout(BASE64.encode(bytes)),
        Some(Ok(Frame::Stderr(bytes))) => ExecEvent::Stderr(BASE64.encode(bytes)),
        Some(Ok(Frame::Exit(status))) => ExecEvent::Exit(status),
        _ => ExecEvent::Error(
            "the program was cut off: its sandbox ended or moved, or its input was malformed".into(),
        ),
    }
}
