//! Fallbacks for a guest whose helper speaks protocol version 1: approximates what later helpers do natively.

use std::collections::BTreeMap;

use porthole_netd::Slot;
use porthole_wire::helper::{COMMAND_LOG, FileOperation, Frame, Job, Request, Task};
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::connection::{HELLO_TIMEOUT, NO_RESPONSE, call, connect, exchange, send_renewal};
use crate::error::{Context, Result, bail};

/// A shell version of `replace_boot_id` in the current helper.
const REPLACE_BOOT_ID: &str = "cd /run/porthole
    if [ -e boot_id ]; then cat /proc/sys/kernel/random/uuid >boot_id; exit; fi
    cat /proc/sys/kernel/random/uuid >boot_id
    mkdir -p proc
    mount -t proc proc proc
    mount -o bind boot_id /proc/sys/kernel/random/boot_id";

pub(super) async fn replace_boot_id(slot: &Slot) -> Result<()> {
    let replace = async { run(connect(slot).await, &["sh", "-ec", REPLACE_BOOT_ID]).await };
    timeout(HELLO_TIMEOUT, replace).await.context(NO_RESPONSE)?
}

/// A version 1 helper leaves programs running after it flushes the disk. Reset their connections so that they
/// can acknowledge no more writes, then flush again to cover every write that they did acknowledge.
pub(super) async fn finish_shutdown(slot: &Slot, definition: &Definition) -> Result<()> {
    let renewed = send_renewal(slot, definition, false).await;
    call(slot, || Request::Shutdown).await.and(renewed)
}

/// The job that a version 1 helper can run in place of `job`.
pub(super) fn translate(job: Job) -> Result<Job, Refusal> {
    match &job.task {
        Task::Files(FileOperation::Read { path }) if path == COMMAND_LOG => {
            Ok(Job::new(Task::Program(vec!["cat".into(), path.clone()])))
        }
        _ => Err(Refusal::Conflict(
            "the guest's helper is from an older release, and cannot do this; stop and start the sandbox"
                .into(),
        )),
    }
}

/// Runs a program from the guest's image. The caller sets the timeout.
pub(super) async fn run(mut helper: TcpStream, command: &[&str]) -> Result<()> {
    let task = Task::Program(command.iter().map(|word| word.to_string()).collect());
    exchange(&mut helper, Request::Exec { job: Job::new(task).into(), env: BTreeMap::new() }).await?;
    loop {
        match Frame::from_guest(&mut helper).await.context(NO_RESPONSE)? {
            Frame::Exit(0) => return Ok(()),
            Frame::Exit(status) => bail!("`{}` ended with status {status} in the guest", command[0]),
            _ => {}
        }
    }
}
