//! Runs programs for a test.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, mpsc};

use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::{TIMEOUT, assert_contains, eventually};

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) status: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Outcome {
    /// Returns stdout. Asserts exit status 0.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.status, 0, "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub(crate) fn refused(self, reason: &str) {
        assert_eq!(self.status, 1, "{self:#?}");
        assert_contains(&self.stderr, reason);
    }
}

pub(crate) trait Run {
    fn feed(&mut self, input: &[u8]) -> Outcome;
    fn in_background(&mut self) -> Background;

    fn run(&mut self) -> Outcome {
        self.feed(b"")
    }
}

impl Run for Command {
    fn feed(&mut self, input: &[u8]) -> Outcome {
        let child = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot run {self:?}: {error}"));
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_vec());
        std::thread::spawn(move || stdin.write_all(&input));
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Outcome {
            status: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    fn in_background(&mut self) -> Background {
        let mut child = self.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Background { lines: read_lines(child.stdout.take().unwrap()).into(), child }
    }
}

fn read_lines(output: ChildStdout) -> mpsc::Receiver<String> {
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    lines
}

/// A background process, terminated on drop.
pub(crate) struct Background {
    child: Child,
    lines: Mutex<mpsc::Receiver<String>>,
}

impl Background {
    /// Returns the next line of stdout that contains `part`, skipping earlier lines.
    #[track_caller]
    pub(crate) fn line_with(&self, part: &str) -> String {
        let mut lines = std::iter::from_fn(|| self.lines.lock().unwrap().recv_timeout(TIMEOUT).ok());
        lines
            .find(|line| line.contains(part))
            .unwrap_or_else(|| panic!("timed out waiting for a line with {part:?}"))
    }

    pub(crate) fn type_line(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub(crate) fn wait(&mut self) -> Option<i32> {
        eventually("the program ends", || self.has_ended());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // SIGTERM rather than SIGKILL, so that the process can clean up.
        if !self.has_ended() {
            signal(self.pid(), Signal::TERM);
        }
        let _ = self.child.wait();
    }
}

pub(crate) fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).unwrap();
}

/// A field of /proc/PID/status. `None` once the process has ended.
pub(crate) fn process_status(pid: u32, field: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))
        .ok()
        .filter(|status| !status.contains("(zombie)"))?;
    status.lines().find_map(|line| {
        Some(line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next()?.to_owned())
    })
}

pub(crate) fn shell(script: &str) -> Outcome {
    Command::new("sh").args(["-ec", script]).run()
}

/// The folder of the clients and apps that `./dev test` installs.
pub(crate) fn tools() -> String {
    std::env::var("PORTHOLE_TEST_TOOLS").expect("this test needs the tools that ./dev test installs")
}

/// The ids of the supervisor's child processes that run `role`.
pub(crate) fn processes_in(role: &str, supervisor: u32) -> Vec<u32> {
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let is_one = |pid: &u32| {
        process_status(*pid, "PPid") == Some(supervisor.to_string())
            && std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.split('\0').nth(1) == Some(role))
    };
    pids.filter(is_one).collect()
}

/// The Python interpreter that has the packages in tests/requirements.txt.
pub(crate) fn venv_python() -> Command {
    Command::new(format!("{}/venv/bin/python", tools()))
}
