//! Runs a hook that is a program.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use porthole_wire::helper::printable;
use rustix::fs::{MemfdFlags, SealFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

const TAIL_BYTES: usize = 4096;
/// Further writes fail: a guest's console may end up there.
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// Names the hook that is running, for a host that takes over.
const RUNNING: &str = "running-hook";

/// Its streams are files and not pipes, since a VMM that it leaves running will have them too.
pub(super) async fn run(program: &Path, action: &str, message: &str, folder: &Path) -> Result<()> {
    let mut input = File::from(memfd_create("sandbox", MemfdFlags::CLOEXEC)?);
    writeln!(input, "{message}").and_then(|()| input.rewind())?;
    let output = File::from(memfd_create("hook", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    output.set_len(MAX_OUTPUT_BYTES)?;
    rustix::fs::fcntl_add_seals(&output, SealFlags::GROW | SealFlags::SEAL)?;

    let mut command = Command::new(program);
    command.arg(action).current_dir("/").process_group(0);
    command.stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let mut child = command.spawn().with_context(|| format!("cannot run {program:?}"))?;
    let group = child.id().and_then(|pid| Pid::from_raw(pid as i32));
    let mut running = Running { group, note: folder.join(RUNNING), output, has_succeeded: false };
    // A full disk must not keep a guest from waking.
    group.and_then(identity).map(|identity| fs::write(&running.note, identity));
    let status = child.wait().await?;
    (running.group, running.has_succeeded) = (None, status.success());
    ensure!(
        status.success(),
        "{status}: {}",
        printable(running.tail().lines().last().unwrap_or("it printed nothing"))
    );
    Ok(())
}

/// Kills the hook of a host that has died, which has lost its deadline and could undo the next one's work.
pub(super) fn kill_orphan(folder: &Path) {
    let noted = fs::read_to_string(folder.join(RUNNING)).unwrap_or_default();
    let group = noted.split_once(' ').and_then(|(pid, _)| Pid::from_raw(pid.parse().ok()?));
    if let Some(group) = group.filter(|group| identity(*group).as_ref() == Some(&noted)) {
        let _ = kill_process_group(group, Signal::KILL);
    }
}

/// An id alone may have passed to another process.
fn identity(pid: Pid) -> Option<String> {
    const START_TIME: usize = 19;
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{pid} {} {boot}", status.rsplit_once(") ")?.1.split(' ').nth(START_TIME)?))
}

/// Kills a hook that is given up on, with all that it has started.
struct Running {
    group: Option<Pid>,
    note: PathBuf,
    output: File,
    has_succeeded: bool,
}

impl Running {
    fn tail(&self) -> String {
        let (mut tail, end) = ([0; TAIL_BYTES], (&self.output).stream_position().unwrap_or(0));
        let length = self.output.read_at(&mut tail, end.saturating_sub(TAIL_BYTES as u64)).unwrap_or(0);
        String::from_utf8_lossy(&tail[..length]).replace('\0', "").trim().into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.group.map(|group| kill_process_group(group, Signal::KILL));
        let _ = fs::remove_file(&self.note);
        if !self.has_succeeded {
            tracing::warn!(output = ?self.tail(), "a hook has failed or been given up on");
        }
    }
}
