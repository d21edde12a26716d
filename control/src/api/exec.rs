//! Runs a program in a sandbox: translates between the API's JSON lines and the helper's frames.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use http::header::CONTENT_TYPE;
use porthole_config::life::Use;
use porthole_config::sandbox::check_arguments;
use porthole_guest::{Frame, Job, Task};
use porthole_wire::Pulse;
use porthole_wire::host::Request;
use serde::de::IgnoredAny;
use tokio::io::AsyncWriteExt;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::extract::{Subject, bad_json};
use super::sandboxes::made;
use crate::error::{Error, Result};
use crate::json_stream::{JsonStream, line};
use crate::model::{Exec, ExecEvent, ExecInput};

/// Run a program, waking the sandbox for it. Hanging up kills the program.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/exec", tag = "sandboxes", params(("name" = String, Path)),
    request_body = Exec, responses((status = 200, body = ExecEvent, content_type = "application/x-ndjson"), Error))]
pub(super) async fn exec(
    State(service): Shared,
    Subject(name): Subject,
    body: Body,
) -> Result<impl IntoResponse> {
    let mut input = JsonStream::new(body);
    let command = input.next::<Exec>().await.map_err(|error| bad_json(&error))?.map(|exec| exec.command);
    let command = command
        .filter(|command| !command.is_empty())
        .ok_or(Error::Invalid("there is no command to run".into()))?;
    check_arguments(&command)?;

    let id = made(&service, name).await?.id;
    let pulse = service.host_link.pulse(&id);
    let (running, job) = (pulse.hold(Use::Exec), Job { task: Task::Program(command), terminal: None });
    let helper = service.host_link.dial(&id, Request::Run(job)).await?;

    let (output, stdin) = helper.into_split();
    let over = CancellationToken::new();
    tokio::spawn(feed(input, stdin, pulse, service.ending_of(id), over.clone()));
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
    stdin: OwnedWriteHalf,
    pulse: Arc<Pulse>,
    ending: impl Future<Output = ()>,
    over: CancellationToken,
) {
    tokio::select! {
        _ = pass_input(&mut input, stdin, &pulse) => {}
        () = ending => over.cancel(),
        () = over.cancelled() => {}
    }
    // A client that is still sending would be reset before it had read the exit status.
    while let Ok(Some(_)) = input.next::<IgnoredAny>().await {}
}

/// Ending hangs up on the helper, which kills the program: input that broke off must not pass for whole.
async fn pass_input(
    input: &mut JsonStream<Body>,
    mut stdin: OwnedWriteHalf,
    pulse: &Arc<Pulse>,
) -> Option<Infallible> {
    while let Some(chunk) = input.next::<ExecInput>().await.ok()? {
        let bytes = BASE64.decode(chunk.stdin).ok()?;
        if !bytes.is_empty() {
            pulse.rouse(Use::Exec);
            stdin.write_all(&Frame::Stdin(bytes).encode()).await.ok()?;
        }
    }
    pulse.rouse(Use::Exec);
    stdin.write_all(&Frame::Stdin(Vec::new()).encode()).await.ok()?;
    std::future::pending().await
}

async fn next_event(output: &mut OwnedReadHalf, over: &CancellationToken) -> ExecEvent {
    match over.run_until_cancelled(Frame::from_guest(output)).await {
        Some(Ok(Frame::Stdout(bytes))) => ExecEvent::Stdout(BASE64.encode(bytes)),
        Some(Ok(Frame::Stderr(bytes))) => ExecEvent::Stderr(BASE64.encode(bytes)),
        Some(Ok(Frame::Exit(status))) => ExecEvent::Exit(status),
        _ => {
            ExecEvent::Error("the program was cut off: its sandbox ended, or its input was malformed".into())
        }
    }
}
