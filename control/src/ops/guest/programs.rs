//! Runs programs in a sandbox, and translates between the API's JSON lines and the frames of the guest's helper.

use axum::body::Body;
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use futures_util::{Stream, stream};
use porthole_api::json_stream::JsonStream;
use porthole_api::model::{self, Exec, ExecEvent, ExecInput, Process, Signal};
use porthole_config::sandbox::check_arguments;
use porthole_config::{Period, ScopedName};
use porthole_wire::helper::{
    Frame, Job, Options, ProcessInfo, ProcessOperation, ProcessSelector, Reply, Task, Terminal, WindowSize,
};
use serde::de::IgnoredAny;
use tokio::sync::oneshot;

use super::job::{self, FromGuest, ToGuest};
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::random;

pub(crate) const DEFAULT_TERM: &str = "xterm-256color";

/// A program's input: a request's body, of which the first value may already have been read.
pub(crate) struct Input {
    pub(crate) first: Option<ExecInput>,
    pub(crate) rest: JsonStream<Body>,
}

/// Dropping the returned stream kills the program.
pub(crate) async fn run(
    leader: &Leader,
    name: ScopedName,
    exec: Exec,
    input: Input,
) -> Result<impl Stream<Item = ExecEvent> + use<>> {
    let (from_guest, to_guest) = job::start(leader, name, job_of(exec, Task::Program)?).await?;
    Ok(relay(from_guest, to_guest, input))
}

pub(crate) async fn start(leader: &Leader, name: ScopedName, exec: Exec) -> Result<Process> {
    let id = random::text::<12>();
    let job = job_of(exec, |command| Task::Processes(ProcessOperation::Start { id, command }))?;
    job::start(leader, name, job).await?.0.answer().await.map(to_api)
}

pub(crate) async fn list(leader: &Leader, name: ScopedName) -> Result<Vec<Process>> {
    let all: Vec<_> = operate(leader, name, ProcessOperation::List).await?.0.answer().await?;
    Ok(all.into_iter().map(to_api).collect())
}

pub(crate) async fn show(leader: &Leader, name: ScopedName, id: String) -> Result<Process> {
    operate(leader, name, ProcessOperation::Show { id }).await?.0.answer().await.map(to_api)
}

pub(crate) async fn kill(leader: &Leader, name: ScopedName, id: String, signal: Signal) -> Result<Process> {
    let operation = ProcessOperation::Signal { process: ProcessSelector::Id(id), signal: signal as i32 };
    operate(leader, name, operation).await?.0.answer().await.map(to_api)
}

/// Dropping the returned stream leaves the process running.
pub(crate) async fn attach(
    leader: &Leader,
    name: ScopedName,
    id: String,
    follow: bool,
    input: Input,
) -> Result<impl Stream<Item = ExecEvent> + use<>> {
    let (mut from_guest, to_guest) = operate(leader, name, ProcessOperation::Output { id, follow }).await?;
    from_guest.next_output().await?;
    Ok(relay(from_guest, to_guest, input))
}

async fn operate(
    leader: &Leader,
    name: ScopedName,
    operation: ProcessOperation,
) -> Result<(FromGuest, ToGuest)> {
    job::start(leader, name, Job::new(Task::Processes(operation))).await
}

fn job_of(exec: Exec, task: impl FnOnce(Vec<String>) -> Task) -> Result<Job> {
    let Exec { command, cwd, env, user, timeout, terminal } = exec;
    if command.is_empty() {
        return Err(Error::Invalid("there is no command to run".into()));
    }
    let names = Vec::from_iter(env.keys().map(ToString::to_string));
    check_arguments(command.iter().chain(&cwd).chain(&user).chain(&names).chain(env.values()))?;
    let kind = env.get("TERM").map_or(DEFAULT_TERM, String::as_str).to_owned();
    let timeout_seconds = timeout.and_then(Period::duration).map(|timeout| timeout.as_secs());
    let options = Options {
        user,

        cwd,
        env: names.into_iter().zip(env.into_values()).collect(),
        timeout_seconds,
        ..Options::default()
    };
    Ok(Job {
        task: task(command),
        terminal: terminal.map(|size| Terminal { kind, size: window(size) }),
        options,
    })
}

fn window(model::Terminal { columns, rows }: model::Terminal) -> WindowSize {
    WindowSize { columns, rows }
}

fn to_api(info: ProcessInfo) -> Process {
    let ProcessInfo { id, pid, command, has_terminal, started_millis, exit_status, dropped_bytes, .. } = info;
    let started_at = job::timestamp(started_millis);
    Process { id, pid, command, terminal: has_terminal, started_at, exit: exit_status, dropped_bytes }
}

fn relay(from_guest: FromGuest, to_guest: ToGuest, input: Input) -> impl Stream<Item = ExecEvent> {
    let (report_bad_input, bad_input) = oneshot::channel();
    tokio::spawn(forward_input(input, to_guest, report_bad_input));
    stream::unfold(Some((from_guest, bad_input)), async |state| {
        let (mut from_guest, mut bad_input) = state?;
        let frame = tokio::select! {
            biased;
            error = &mut bad_input => Err(error.ok()?),
            frame = from_guest.next_frame() => frame,
        };
        let event = match frame {
            Ok(Frame::Stdout(bytes)) => ExecEvent::Stdout(BASE64.encode(bytes)),
            Ok(Frame::Stderr(bytes)) => ExecEvent::Stderr(BASE64.encode(bytes)),
            Ok(Frame::Exit(status)) => ExecEvent::Exit(status),
            Ok(Frame::Reply(Reply::Done)) => return None,
            Ok(_) => ExecEvent::Error(job::malformed().to_string()),
            Err(error) => ExecEvent::Error(error.to_string()),
        };
        let has_more = matches!(event, ExecEvent::Stdout(_) | ExecEvent::Stderr(_));
        Some((event, has_more.then_some((from_guest, bad_input))))
    })
}

/// Runs until the input turns out to be bad, or the response has ended, which closes `bad_input`.
async fn forward_input(mut input: Input, mut to_guest: ToGuest, mut bad_input: oneshot::Sender<Error>) {
    let copy = async {
        match copy_input(&mut input, &mut to_guest).await {
            Err(error @ Error::Invalid(_)) => error,
            // If the guest takes no more input, its output still says how the program ended.
            _ => std::future::pending().await,
        }
    };
    tokio::select! {
        error = copy => drop(bad_input.send(error)),
        () = bad_input.closed() => {}
    }
    to_guest.hang_up().await;
    // Drain the request. Otherwise a client that is still sending would be reset before it had read the exit status.
    while let Ok(Some(_)) = input.rest.next::<IgnoredAny>().await {}
}

async fn copy_input(Input { first, rest }: &mut Input, to_guest: &mut ToGuest) -> Result<()> {
    let invalid = |reason: &dyn std::fmt::Display| {
        Error::Invalid(format!("the program's input is not valid: {reason}"))
    };
    loop {
        let value = match first.take() {
            Some(first) => Some(first),
            None => rest.next().await.map_err(|error| invalid(&error))?,
        };
        match value {
            Some(ExecInput::Stdin(text)) => {
                to_guest
                    .send_input(&BASE64.decode(text).map_err(|_| invalid(&"`stdin` is not base64"))?)
                    .await?
            }
            Some(ExecInput::Resize(size)) => to_guest.send(Frame::Resize(window(size))).await?,
            None => return to_guest.end_input().await,
        }
    }
}
