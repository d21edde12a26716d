//! Starts programs and reaps them, and every orphan too, as process 1 must.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use porthole_helper_protocol::{BUNDLE_PATH, JAVA_STORE_PATH, Program};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

use crate::freezer::FREEZER;
use crate::trust;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const GRACE: Duration = Duration::from_secs(2);
/// For killed processes to finish the system calls that they are in.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Children {
    home: String,
    /// Where each child's exit status goes. Nothing is reaped while this is locked.
    awaited: Mutex<HashMap<Pid, PipeWriter>>,
    spawned: Condvar,
    /// Changed only while `awaited` is locked, so that no program starts after the others have been signalled.
    is_stopping: AtomicBool,
}

impl Children {
    pub(crate) fn start_reaping(home: String) -> Arc<Self> {
        let children = Arc::new(Self {
            home,
            awaited: Mutex::default(),
            spawned: Condvar::new(),
            is_stopping: false.into(),
        });
        let reaper = Arc::clone(&children);
        thread::spawn(move || reaper.reap());
        children
    }

    pub(crate) fn home(&self) -> &Path {
        Path::new(&self.home)
    }

    /// Starts a program in a session of its own. The pipe yields its exit status, one byte.
    #[allow(unsafe_code)]
    pub(crate) fn spawn(
        &self,
        program: &Program,
        connect: impl FnOnce(&mut Command) -> &mut Command,
    ) -> io::Result<(Child, PipeReader)> {
        let (name, arguments) = program.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(name);
        command.args(arguments).current_dir(&self.home).env_clear();
        let lead = || {
            rustix::process::setsid()?;
            // It fails unless the input is a terminal.
            let _ = rustix::process::ioctl_tiocsctty(rustix::stdio::stdin());
            Ok(())
        };
        // SAFETY: between fork and exec, `lead` only makes system calls.
        unsafe { command.pre_exec(lead) };
        command.envs([("PATH", PATH), ("HOME", &self.home), ("LANG", "C.UTF-8")]);
        command.envs(trust::VARIABLES.map(|variable| (variable, BUNDLE_PATH))).envs(&program.env);
        for (variable, default) in [
            ("JAVA_TOOL_OPTIONS", &*format!("-Djavax.net.ssl.trustStore={JAVA_STORE_PATH}")),
            // Over HTTP/2, git with libcurl 7.88 corrupts some large pushes.
            ("GIT_CONFIG_PARAMETERS", "'http.version=HTTP/1.1'"),
        ] {
            // The sandbox's own options come last, and so win.
            let own = program.env.get(variable).map(|options| format!(" {options}")).unwrap_or_default();
            command.env(variable, format!("{default}{own}"));
        }

        let (exit, report) = io::pipe()?;
        let _thawed = FREEZER.while_thawed();
        let mut awaited = self.lock();
        if self.is_stopping.load(Ordering::Relaxed) {
            return Err(io::Error::other(format!("cannot run {name:?}: the sandbox is stopping")));
        }
        let child = connect(&mut command)
            .spawn()
            .map_err(|error| io::Error::new(error.kind(), format!("cannot run {name:?}: {error}")))?;
        awaited.insert(Pid::from_child(&child), report);
        self.spawned.notify_one();
        Ok((child, exit))
    }

    /// Ends every other process, and starts no more. One that ran on could report a write that comes too
    /// late for the last flush.
    pub(crate) fn end_all(&self) {
        let awaited = self.lock();
        self.is_stopping.store(true, Ordering::Relaxed);
        drop(awaited);
        for (signal, timeout) in [(Signal::TERM, GRACE), (Signal::KILL, KILL_TIMEOUT)] {
            // To the kernel, "group 1" means every process but this one.
            let _ = rustix::process::kill_process_group(Pid::INIT, signal);
            let deadline = Instant::now() + timeout;
            while has_children() && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(5));
            }
        }
    }

    fn reap(&self) {
        loop {
            // Only looks: `Command::spawn` reaps a child that failed to start, under the lock.
            let _ = rustix::process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            let mut awaited = self.lock();
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                let status = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                if let Some(mut report) = awaited.remove(&pid) {
                    let _ = report.write_all(&[status.map_or(u8::MAX, |status| status as u8)]);
                }
            }
            drop(self.spawned.wait_while(awaited, |_| !has_children()));
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Pid, PipeWriter>> {
        self.awaited.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn has_children() -> bool {
    rustix::process::waitid(
        WaitId::All,
        WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT,
    )
    .is_ok()
}
