//! The service `process.Process`, on the helper's background processes.

use std::collections::BTreeMap;

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use futures_util::{StreamExt, stream};
use porthole_config::sandbox::check_arguments;
use porthole_wire::helper::{
    Followed, Frame, Job, Options, ProcessInfo, ProcessOperation, ProcessSelector, Task, Terminal, WindowSize,
};
use rustix::process::Signal;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::auth::GuestCall;
use crate::e2b::connect_rpc::{self, Messages, StreamRequest, Timing};
use crate::error::{Error, Result};
use crate::http::extract::Body;
use crate::ops::guest::job::{self, FromGuest, ToGuest};
use crate::ops::guest::programs::DEFAULT_TERM;
use crate::random;

/// The SDKs run every command with the first of these. An image such as Alpine has only the second.
const SHELLS: [&str; 2] = ["/bin/bash", "/bin/sh"];

#[derive(Deserialize)]
pub(in crate::e2b) struct StartRequest {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

impl From<Pty> for WindowSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { columns: size.cols, rows: size.rows }
    }
}

/// The request of every call on a process that runs.
#[derive(Deserialize)]
pub(in crate::e2b) struct ProcessRequest {
    process: Selector,
    pty: Option<Pty>,
    input: Option<Input>,
    #[serde(default)]
    signal: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

impl From<Selector> for ProcessSelector {
    fn from(selector: Selector) -> Self {
        match selector {
            Selector::Pid(pid) => Self::Pid(pid),
            Selector::Tag(tag) => Self::Tag(tag),
        }
    }
}

/// In base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Option<Input> },
    Keepalive {},
}

/// The process outlives the stream, but is killed at the call's timeout.
pub(in crate::e2b) async fn start(
    call: GuestCall,
    StreamRequest(request, timing): StreamRequest<StartRequest>,
) -> Result<Response> {
    let StartRequest { process: Config { cmd, args, envs, cwd }, pty, tag, stdin } = request;
    let variables = envs.iter().flat_map(|(name, value)| [name, value]);
    check_arguments(
        [&cmd].into_iter().chain(&args).chain(&cwd).chain(&tag).chain(&call.user).chain(variables),
    )?;
    if let Some(name) = envs.keys().find(|name| name.is_empty() || name.contains('=')) {
        return Err(Error::Invalid(format!("{name:?} is not a variable's name")));
    }
    let kind = envs.get("TERM").map_or(DEFAULT_TERM, String::as_str).to_owned();
    let terminal = pty.map(|pty| Terminal { kind, size: pty.into() });
    let options = Options {
        cwd: cwd.filter(|cwd| !cwd.is_empty()),
        env: envs,
        timeout_seconds: timing.timeout.map(|timeout| timeout.as_secs_f64().ceil() as u64),
        ..call.options()
    };
    let run = |program: &str| {
        let command = [&[program.to_owned()][..], &args].concat();
        let run = ProcessOperation::Run {
            id: random::text::<12>(),
            command,
            tag: tag.clone(),
            has_input: stdin.unwrap_or(true),
        };
        follow(
            &call,
            Job { task: Task::Processes(run), terminal: terminal.clone(), options: options.clone() },
        )
    };
    let followed = match run(&cmd).await {
        Err(Error::NotFound(_)) if cmd == SHELLS[0] => run(SHELLS[1]).await,
        outcome => outcome,
    };
    // A missing program is a fault in the request, and not a missing resource.
    let followed = followed
        .map_err(|error| if let Error::NotFound(reason) = error { Error::Invalid(reason) } else { error })?;
    Ok(respond(followed, timing))
}

pub(in crate::e2b) async fn connect(
    call: GuestCall,
    StreamRequest(request, timing): StreamRequest<ProcessRequest>,
) -> Result<Response> {
    let job = Job::new(Task::Processes(ProcessOperation::Follow(request.process.into())));
    Ok(respond(follow(&call, job).await?, timing))
}

pub(in crate::e2b) async fn list(call: GuestCall) -> Result<impl IntoResponse> {
    #[derive(Serialize)]
    struct Listed {
        pid: u32,
        tag: Option<String>,
        config: Config,
    }

    let all: Vec<ProcessInfo> = operate(&call, ProcessOperation::List).await?.0.answer().await?;
    let running = all.into_iter().filter(|process| process.exit_status.is_none());
    let processes = running.map(|ProcessInfo { pid, command, env, cwd, tag, .. }| {
        let mut words = command.into_iter();
        Listed {
            pid,
            tag,
            config: Config { cmd: words.next().unwrap_or_default(), args: words.collect(), envs: env, cwd },
        }
    });
    Ok(Json(BTreeMap::from([("processes", Vec::from_iter(processes))])))
}

pub(in crate::e2b) async fn resize(
    call: GuestCall,
    Body(request): Body<ProcessRequest>,
) -> Result<Json<Value>> {
    let size = request.pty.ok_or_else(|| Error::Invalid("missing field `pty`".into()))?.into();
    finish(operate(&call, ProcessOperation::Resize(request.process.into(), size)).await?.0).await
}

pub(in crate::e2b) async fn send_input(
    call: GuestCall,
    Body(request): Body<ProcessRequest>,
) -> Result<Json<Value>> {
    let bytes = decode(request.input)?;
    write(&call, request.process, async |to_guest| to_guest.send_input(&bytes).await).await
}

pub(in crate::e2b) async fn stream_input(call: GuestCall, body: axum::body::Body) -> Result<Response> {
    let (mut events, misplaced) =
        (Messages::new(body), || Error::Invalid("`start` must come first, and once".into()));
    let Some(InputEvent::Start { process }) = events.next().await? else { return Err(misplaced()) };
    let copy = async |to_guest: &mut ToGuest| {
        while let Some(event) = events.next().await? {
            match event {
                InputEvent::Data { input } => to_guest.send_input(&decode(input)?).await?,
                InputEvent::Keepalive {} => {}
                InputEvent::Start { .. } => return Err(misplaced()),
            }
        }
        Ok(())
    };
    write(&call, process, copy).await.map(|_| connect_rpc::empty_reply())
}

async fn write(
    call: &GuestCall,
    process: Selector,
    copy: impl AsyncFnOnce(&mut ToGuest) -> Result<()>,
) -> Result<Json<Value>> {
    let (from_guest, mut to_guest) = operate(call, ProcessOperation::Write(process.into())).await?;
    let send = async {
        copy(&mut to_guest).await?;
        to_guest.end_input().await
    };
    // The guest may refuse before the input has ended.
    tokio::select! {
        biased;
        answer = finish(from_guest) => answer,
        Err(error) = send => Err(error),
    }
}

fn decode(input: Option<Input>) -> Result<Vec<u8>> {
    let text = input.map(|(Input::Stdin(text) | Input::Pty(text))| text).unwrap_or_default();
    BASE64.decode(text).map_err(|_| Error::Invalid("the input is not base64".into()))
}

pub(in crate::e2b) async fn send_signal(
    call: GuestCall,
    Body(request): Body<ProcessRequest>,
) -> Result<Json<Value>> {
    let signals = [("SIGNAL_SIGTERM", Signal::TERM.as_raw()), ("SIGNAL_SIGKILL", Signal::KILL.as_raw())];
    let named =
        signals.into_iter().find(|(name, number)| request.signal == *name || request.signal == *number);
    let (_, signal) = named.ok_or_else(|| Error::Invalid("the signal must be SIGTERM or SIGKILL".into()))?;
    finish(operate(&call, ProcessOperation::Signal { process: request.process.into(), signal }).await?.0)
        .await
}

pub(in crate::e2b) async fn close_stdin(
    call: GuestCall,
    Body(request): Body<ProcessRequest>,
) -> Result<Json<Value>> {
    finish(operate(&call, ProcessOperation::CloseInput(request.process.into())).await?.0).await
}

async fn operate(call: &GuestCall, operation: ProcessOperation) -> Result<(FromGuest, ToGuest)> {
    job::start(&call.e2b.leader, call.sandbox.clone(), Job::new(Task::Processes(operation))).await
}

async fn finish(from_guest: FromGuest) -> Result<Json<Value>> {
    from_guest.answer::<IgnoredAny>().await.map(|_| Json(json!({})))
}

async fn follow(call: &GuestCall, job: Job) -> Result<(Followed, FromGuest)> {
    let mut from_guest = job::start(&call.e2b.leader, call.sandbox.clone(), job).await?.0;
    Ok((job::parse(&from_guest.next_output().await?.unwrap_or_default())?, from_guest))
}

fn respond((Followed { pid, has_terminal }, from_guest): (Followed, FromGuest), timing: Timing) -> Response {
    let data = |stream: &str, bytes| json!({ "data": { stream: BASE64.encode(bytes) } });
    let rest = stream::try_unfold(Some(from_guest), move |from_guest| async move {
        let Some(mut from_guest) = from_guest else { return Ok(None) };
        Ok(Some(match from_guest.next_frame().await? {
            Frame::Stdout(bytes) => {
                (data(if has_terminal { "pty" } else { "stdout" }, bytes), Some(from_guest))
            }
            Frame::Stderr(bytes) => (data("stderr", bytes), Some(from_guest)),
            Frame::Exit(code) => {
                let status = format!("exit status {code}");
                let error = (code != 0).then_some(&status);
                (
                    json!({ "end": { "exitCode": code, "exited": true, "status": status, "error": error } }),
                    None,
                )
            }
            _ => return Err(job::malformed()),
        }))
    });
    let events = stream::iter([Ok(json!({ "start": { "pid": pid } }))]).chain(rest);
    connect_rpc::respond(
        events.map(|event| Ok(json!({ "event": event? }))),
        json!({ "event": { "keepalive": {} } }),
        timing,
    )
}
