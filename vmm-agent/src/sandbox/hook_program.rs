//! Runs a hook program in its own process group, and kills the group if the call is cancelled.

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
/// Writes beyond this size fail. The limit matters because a hook may send a guest's console to its stdout.
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// The file that identifies the running hook's process, so that a restarted host can kill it.
const PID_FILE: &str = "running-hook";

/// The hook's standard streams are files rather than pipes, because a VMM that it leaves running inherits
/// them.
pub(super) async fn run(
    program: &Path,
    action: &str,
    message: &str,
    folder: &Path,
    bundle: &Path,
) -> Result<()> {
    let mut input = File::from(memfd_create("sandbox", MemfdFlags::CLOEXEC)?);
    writeln!(input, "{message}").and_then(|()| input.rewind())?;
    let output = File::from(memfd_create("hook", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    output.set_len(MAX_OUTPUT_BYTES)?;
    rustix::fs::fcntl_add_seals(&output, SealFlags::GROW | SealFlags::SEAL)?;

    let mut command = Command::new(program);
    command.arg(action).env("PORTHOLE_BUNDLE", bundle).current_dir("/").process_group(0);
    command.stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let mut child = command.spawn().with_context(|| format!("cannot run {program:?}"))?;
    let group = child.id().and_then(|pid| Pid::from_raw(pid as i32));
    let mut running = RunningHook { group, pid_file: folder.join(PID_FILE), output, has_succeeded: false };
    // Ignore a failed write, so that a full disk does not prevent a wake.
    group.and_then(identity).map(|identity| fs::write(&running.pid_file, identity));
    let status = child.wait().await?;
    (running.group, running.has_succeeded) = (None, status.success());
    let last_line = || printable(running.tail().lines().last().unwrap_or("it printed nothing"));
    ensure!(status.success(), "{status}: {}", last_line());
    Ok(())
}

/// Kills a hook that a crashed host left running. Nothing enforces its timeout, and it could undo a later
/// hook.
pub(super) fn kill_orphan(folder: &Path) {
    let recorded = fs::read_to_string(folder.join(PID_FILE)).unwrap_or_default();
    let group = recorded.split_once(' ').and_then(|(pid, _)| Pid::from_raw(pid.parse().ok()?));
    if let Some(group) = group.filter(|group| identity(*group).as_ref() == Some(&recorded)) {
        let _ = kill_process_group(group, Signal::KILL);
    }
}

/// The pid with the process's start time and the boot id, since a pid alone may have been reused.
fn identity(pid: Pid) -> Option<String> {
    const START_TIME: usize = 19;
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{pid} {} {boot}", status.rsplit_once(") ")?.1.split(' ').nth(START_TIME)?))
}

/// Kills the hook's process group if dropped before the hook has exited, and logs the output of a failed
/// hook.
struct RunningHook {
    group: Option<Pid>,
    pid_file: PathBuf,
    output: File,
    has_succeeded: bool,
}

impl RunningHook {
    fn tail(&self) -> String {
        let (mut tail, end) = ([0; TAIL_BYTES], (&self.output).stream_position().unwrap_or(0));
        let length = self.output.read_at(&mut tail, end.saturating_sub(TAIL_BYTES as u64)).unwrap_or(0);
        String::from_utf8_lossy(&tail[..length]).replace('\0', "").trim().into()
    }
}

impl Drop for RunningHook {
    fn drop(&mut self) {
        self.group.map(|group| kill_process_group(group, Signal::KILL));
        let _ = fs::remove_file(&self.pid_file);
        if !self.has_succeeded {
            tracing::warn!(output = ?self.tail(), "a hook failed or was cancelled");
        }
    }
}
