//! Background processes: programs that outlive the connection that started them, and whose latest output is kept.

mod output;
mod process;

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use porthole_helper_protocol::{ProcessOperation, ProcessSelector};

pub(crate) use self::process::Launcher;
use self::process::{NewProcess, Process};
use crate::frames::{Input, finish, finish_operation, send_json};

const MAX_RUNNING: usize = 256;
/// Beyond this many, the processes that started first are forgotten.
const MAX_EXITED: usize = 64;

static PROCESSES: Mutex<Vec<Arc<Process>>> = Mutex::new(Vec::new());

pub(crate) fn serve(host: &TcpStream, operation: ProcessOperation, launcher: Launcher<'_>) -> io::Result<()> {
    let change = |selector, change: &dyn Fn(&Process) -> io::Result<()>| {
        let process = find(&selector)?;
        change(&process).and_then(|()| send_json(host, &process.info()))
    };
    let outcome = match operation {
        ProcessOperation::Start { id, command } => {
            let new = NewProcess { id, command, tag: None, has_input: true, is_followed: false };
            // A missing program is a fault in the request, and not a missing resource.
            let started = start(new, launcher).map_err(|error| match error.kind() {
                ErrorKind::ResourceBusy => error,
                _ => io::Error::new(ErrorKind::InvalidInput, error),
            });
            started.and_then(|process| send_json(host, &process.info()))
        }
        ProcessOperation::Run { id, command, tag, has_input } => {
            match start(NewProcess { id, command, tag, has_input, is_followed: true }, launcher) {
                Ok(process) => return process.follow_from_start(host),
                Err(error) => Err(error),
            }
        }
        ProcessOperation::Follow(selector) => match find(&selector) {
            Ok(process) => return process.follow_from_now(host),
            Err(error) => Err(error),
        },
        ProcessOperation::Output { id, follow } => match find(&ProcessSelector::Id(id)) {
            Ok(process) if follow => return process.attach(host),
            Ok(process) => return finish(host, &process.send_kept_output(host, None)?),
            Err(error) => Err(error),
        },
        ProcessOperation::List => {
            let all = Vec::from_iter(lock().iter().map(|process| process.info()));
            send_json(host, &all)
        }
        ProcessOperation::Show { id } => change(ProcessSelector::Id(id), &|_| Ok(())),
        ProcessOperation::Signal { process, signal } => change(process, &|process| process.signal(signal)),
        ProcessOperation::Write(selector) => change(selector, &|process| process.write(Input::new(host))),
        ProcessOperation::CloseInput(selector) => change(selector, &Process::close_input),
        ProcessOperation::Resize(selector, size) => change(selector, &|process| process.resize(size)),
    };
    finish_operation(host, outcome)
}

fn start(new: NewProcess, launcher: Launcher<'_>) -> io::Result<Arc<Process>> {
    let mut all = lock();
    let exited = all.iter().filter(|process| process.has_exited()).count();
    if all.len() - exited >= MAX_RUNNING {
        let message = format!("the sandbox runs {MAX_RUNNING} background processes, which is the limit");
        return Err(io::Error::new(ErrorKind::ResourceBusy, message));
    }
    all.extract_if(.., |process| process.has_exited()).take(exited.saturating_sub(MAX_EXITED)).for_each(drop);
    Process::start(new, launcher).inspect(|process| all.push(Arc::clone(process)))
}

fn find(selector: &ProcessSelector) -> io::Result<Arc<Process>> {
    lock().iter().find(|process| process.matches(selector)).cloned().ok_or_else(|| {
        let message = match selector {
            ProcessSelector::Id(id) => format!("the sandbox has no process {id:?}"),
            ProcessSelector::Pid(pid) => format!("no process with the pid {pid} is running"),
            ProcessSelector::Tag(tag) => format!("no process with the tag {tag:?} is running"),
        };
        io::Error::new(ErrorKind::NotFound, message)
    })
}

fn lock() -> MutexGuard<'static, Vec<Arc<Process>>> {
    PROCESSES.lock().unwrap_or_else(PoisonError::into_inner)
}
