//! Does for a guest whose helper speaks version 1 what later helpers do themselves, as far as that can be done.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use porthole_netd::Slot;
use porthole_wire::helper::{Frame, Job, Request, Task};
use porthole_wire::watch::Definition;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{HELLO_TIMEOUT, NO_ANSWER, ask, exchange, knock, renew};

/// The same steps as those of the helper's own `replace_boot_id`.
const REPLACE_BOOT_ID: &str = "cd /run/porthole
    if [ -e boot_id ]; then cat /proc/sys/kernel/random/uuid >boot_id; exit; fi
    cat /proc/sys/kernel/random/uuid >boot_id
    mkdir -p proc
    mount -t proc proc proc
    mount -o bind boot_id /proc/sys/kernel/random/boot_id";

pub(super) async fn sync(helper: TcpStream) -> Result<()> {
    run(helper, &["sync"]).await
}

pub(super) async fn replace_boot_id(slot: &Slot) -> Result<()> {
    let replace = async { run(knock(slot).await, &["sh", "-ec", REPLACE_BOOT_ID]).await };
    timeout(HELLO_TIMEOUT, replace).await.context(NO_ANSWER)?
}

/// Programs have run on past the first flush. A renewal resets their connections, so that they can report
/// nothing more, and the second flush then holds all that they have reported.
pub(super) async fn finish_shutdown(slot: &Slot, definition: &Definition) -> Result<()> {
    let renewed = renew(slot, definition).await;
    ask(slot, || Request::Shutdown).await.and(renewed)
}

/// Runs one of the image's own programs. The caller sets the deadline.
async fn run(mut helper: TcpStream, command: &[&str]) -> Result<()> {
    let task = Task::Program(command.iter().map(|word| word.to_string()).collect());
    exchange(&mut helper, Request::Exec { job: Job { task, terminal: None }, env: BTreeMap::new() }).await?;
    loop {
        match Frame::from_guest(&mut helper).await.context(NO_ANSWER)? {
            Frame::Exit(0) => return Ok(()),
            Frame::Exit(status) => bail!("`{}` ended with status {status} in the guest", command[0]),
            _ => {}
        }
    }
}
