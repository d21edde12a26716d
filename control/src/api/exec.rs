//! Runs a program in a sandbox: translates between the API's JSON lines and the helper's frames.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use http::header::CONTENT_TYPE;
use porthole_config::sandbox::check_arguments;
use porthole_guest::{Frame, Program, Reply, Request};
use porthole_wire::host::{self, Refusal};
use serde::de::IgnoredAny;
use tokio::io::AsyncWriteExt;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::extract::{Subject, bad_json};
use crate::error::{Error, Result};
use crate::json_stream::{JsonStream, line};
use crate::model::{Exec, ExecEvent, ExecInput};
use crate::views;

const HELPER_TIMEOUT: Duration = Duration::from_secs(30);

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

    let found = service.transact(move |tx| {
        let row = tx.sandbox(&name)?;
        Ok((views::environment(tx, &row)?, row.id))
    });
    let (env, id) = found.await?;
    let program =
        Program { command, env: env.into_iter().map(|(name, value)| (name.to_string(), value)).collect() };
    let mut helper = service.host_link.dial(&id, host::Request::DialHelper).await?;
    if !matches!(timeout(HELPER_TIMEOUT, Request::Exec(program).ask(&mut helper)).await, Ok(Ok(Reply::Done)))
    {
        return Err(Refusal::Failed("the guest's helper did not answer".into()).into());
    }

    let (output, stdin) = helper.into_split();
    let over = CancellationToken::new();
    tokio::spawn(feed(input, stdin, service.ending_of(id), over.clone()));
    let events = futures_util::stream::unfold(Some((output, over.drop_guard())), async |running| {
        let (mut output, over) = running?;
        let event = next_event(&mut output, over.token()).await;
        let goes_on = matches!(event, ExecEvent::Stdout(_) | ExecEvent::Stderr(_));
        Some((Ok::<_, Infallible>(line(&event)), goes_on.then_some((output, over))))
    });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(events)))
}

async fn feed(
    mut input: JsonStream<Body>,
    stdin: OwnedWriteHalf,
    ending: impl Future<Output = ()>,
    over: CancellationToken,
) {
    tokio::select! {
        _ = pass_input(&mut input, stdin) => {}
        () = ending => over.cancel(),
        () = over.cancelled() => {}
    }
    // A client that is still sending would be reset before it had read the exit status.
    while let Ok(Some(_)) = input.next::<IgnoredAny>().await {}
}

/// Ending hangs up on the helper, which kills the program: input that broke off must not pass for whole.
async fn pass_input(input: &mut JsonStream<Body>, mut stdin: OwnedWriteHalf) -> Option<Infallible> {
    while let Some(chunk) = input.next::<ExecInput>().await.ok()? {
        let bytes = BASE64.decode(chunk.stdin).ok()?;
        if !bytes.is_empty() {
            stdin.write_all(&Frame::Stdin(bytes).encode()).await.ok()?;
        }
    }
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
