//! Spawns the guest's programs, and reaps them and all orphans, as process 1 must.

use std::collections::HashMap;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use porthole_helper_protocol::{BUNDLE_PATH, JAVA_STORE_PATH, Program};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

use crate::freezer::FREEZER;
use crate::trust_store;
use crate::users::{self, Switch};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How long processes have to exit after SIGTERM.
const TERM_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to wait after SIGKILL, for processes to finish the system calls that they are in.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Children {
    home: String,
    /// The pipe to which each child's exit status is written. Nothing is reaped while this is locked.
    exit_pipes: Mutex<HashMap<Pid, PipeWriter>>,
    spawned: Condvar,
    /// Changed only while `exit_pipes` is locked, so that no program starts after the others have been signalled.
    is_stopping: AtomicBool,
}

impl Children {
    pub(crate) fn start_reaping(home: String) -> Arc<Self> {
        let (exit_pipes, spawned) = (Mutex::default(), Condvar::new());
        let children = Arc::new(Self { home, exit_pipes, spawned, is_stopping: false.into() });
        let reaper = Arc::clone(&children);
        thread::spawn(move || reaper.reap());
        children
    }

    pub(crate) fn home(&self) -> &Path {
        Path::new(&self.home)
    }

    /// Starts a program in a new session, with this stdin, stdout and stderr. The returned pipe yields its exit status,
    /// as one byte.
    #[allow(unsafe_code)]
    pub(crate) fn spawn(&self, program: &Program, stdio: [OwnedFd; 3]) -> io::Result<(Pid, PipeReader)> {
        let (name, arguments) = program.command.split_first().ok_or(ErrorKind::InvalidInput)?;
        let account = program.user.as_deref().map(|user| users::look_up(Some(user))).transpose()?;
        let switch = account.as_ref().map(Switch::to).transpose()?.flatten();
        let home = match account.filter(|_| switch.is_some()) {
            Some(account) => account.home.unwrap_or("/".into()),
            None => self.home.clone(),
        };
        let (mut command, [stdin, stdout, stderr]) = (Command::new(name), stdio);
        command.args(arguments).current_dir(working_folder(&home, program.cwd.as_deref())?).env_clear();
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        let start_session = move || {
            rustix::process::setsid()?;
            // This fails harmlessly if standard input is not a terminal.
            let _ = rustix::process::ioctl_tiocsctty(rustix::stdio::stdin());
            Ok(switch.iter().try_for_each(Switch::apply)?)
        };
        // SAFETY: between fork and exec, the closure only makes system calls.
        unsafe { command.pre_exec(start_session) };
        command.envs([("PATH", PATH), ("HOME", &home), ("LANG", "C.UTF-8")]);
        command.envs(trust_store::VARIABLES.map(|variable| (variable, BUNDLE_PATH))).envs(&program.env);
        for (variable, default) in [
            ("JAVA_TOOL_OPTIONS", &*format!("-Djavax.net.ssl.trustStore={JAVA_STORE_PATH}")),
            // Over HTTP/2, git with libcurl 7.88 corrupts some large pushes.
            ("GIT_CONFIG_PARAMETERS", "'http.version=HTTP/1.1'"),
        ] {
            // The sandbox's own options come last, so they override the default.
            let own = program.env.get(variable).map(|options| format!(" {options}")).unwrap_or_default();
            command.env(variable, format!("{default}{own}"));
        }

        let (exit, exit_writer) = io::pipe()?;
        let _thawed = FREEZER.while_thawed();
        let mut exit_pipes = self.lock();
        if self.is_stopping.load(Ordering::Relaxed) {
            return Err(io::Error::other(format!("cannot run {name:?}: the sandbox is stopping")));
        }
        let child = command
            .spawn()
            .map_err(|error| io::Error::new(error.kind(), format!("cannot run {name:?}: {error}")))?;
        exit_pipes.insert(Pid::from_child(&child), exit_writer);
        self.spawned.notify_one();
        Ok((Pid::from_child(&child), exit))
    }

    /// Terminates every other process, and refuses to spawn more. A surviving process could acknowledge a write that
    /// comes after the final flush of the disk, and is lost.
    pub(crate) fn terminate_all(&self) {
        let exit_pipes = self.lock();
        self.is_stopping.store(true, Ordering::Relaxed);
        drop(exit_pipes);
        for (signal, timeout) in [(Signal::TERM, TERM_TIMEOUT), (Signal::KILL, KILL_TIMEOUT)] {
            // This is `kill(-1)`, which signals every process but the caller.
            let _ = rustix::process::kill_process_group(Pid::INIT, signal);
            let deadline = Instant::now() + timeout;
            while has_children() && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(5));
            }
        }
    }

    fn reap(&self) {
        loop {
            // Waits without reaping, because `Command::spawn` must itself reap a child that failed to start, while the
            // lock is held.
            let _ = rustix::process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            let mut exit_pipes = self.lock();
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                let status = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                if let Some(mut exit_writer) = exit_pipes.remove(&pid) {
                    let _ = exit_writer.write_all(&[status.map_or(u8::MAX, |status| status as u8)]);
                }
            }
            drop(self.spawned.wait_while(exit_pipes, |_| !has_children()));
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Pid, PipeWriter>> {
        self.exit_pipes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Checks the folder first, because a failed `chdir` would be reported as a missing program.
fn working_folder(home: &str, wanted: Option<&str>) -> io::Result<PathBuf> {
    let home = Some(Path::new(home)).filter(|home| home.is_dir()).unwrap_or(Path::new("/"));
    match wanted.map_or_else(
        || home.into(),
        |wanted| home.join(Path::new(wanted).strip_prefix("~").unwrap_or(Path::new(wanted))),
    ) {
        folder if folder.is_dir() => Ok(folder),
        folder => {
            Err(io::Error::new(ErrorKind::InvalidInput, format!("there is no working folder {folder:?}")))
        }
    }
}

fn has_children() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    rustix::process::waitid(WaitId::All, options).is_ok()
}
