//! The jobs that a helper runs for the API and for SSH: programs, file operations, and operations on background
//! processes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The exit status of a program that its timeout has killed, as timeout(1) reports it.
pub const TIMED_OUT: u8 = 124;
/// The most entries in one page of a folder's listing.
pub const MAX_LISTED_FILES: usize = 10_000;
pub const MAX_WALKED_FILES: usize = 50_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub task: Task,
    /// With a terminal, all output comes as `Frame::Stdout`.
    pub terminal: Option<Terminal>,
    /// Since version 2.
    #[serde(default)]
    pub options: Options,
}

impl Job {
    pub fn new(task: Task) -> Self {
        Self { task, terminal: None, options: Options::default() }
    }

    /// The oldest version of the protocol that can express this job. An older peer would ignore the options.
    pub fn oldest_version(&self) -> u8 {
        match self.task {
            Task::Program(_) | Task::Shell(_) | Task::Sftp if self.options == Options::default() => 1,
            _ => 2,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// `USER[:GROUP]`, by name or number.
    pub user: Option<String>,
    /// Takes the place of a missing `user`, if the guest has such an account.
    pub preferred_user: Option<String>,
    /// Whether an operation that creates folders on an absolute path may do so where the user could not. They become
    /// the user's.
    pub creates_folders_anywhere: bool,
    /// Relative to the user's home, for which a leading `~` also stands.
    pub cwd: Option<String>,
    /// Overrides the sandbox's variables.
    pub env: BTreeMap<String, String>,
    pub timeout_seconds: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    /// A program and its arguments.
    Program(Vec<String>),
    /// A command line for the user's shell, or `None` for a login shell.
    Shell(Option<String>),
    /// The helper's own SFTP server.
    Sftp,
    /// Since version 2.
    Files(FileOperation),
    /// Since version 2.
    Processes(ProcessOperation),
    /// Since version 2. Outputs a [`Usage`], like an operation.
    Usage,
}

/// An operation that fails sends `Frame::Failure`. Otherwise its output starts with a `Frame::Stdout`, which may be
/// empty, and ends with `Frame::Exit`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileOperation {
    /// Outputs the file's bytes.
    Read { path: String },
    /// Replaces the file with the input, once the input has ended. Outputs a [`FileInfo`].
    Write { path: String, mode: Option<u32>, attributes: Attributes },
    /// Outputs a [`FileInfo`].
    Stat { path: String, follow_link: bool },
    /// Outputs an array of [`FileInfo`], sorted by name.
    List { path: String, after: Option<String> },
    /// Outputs an array of [`FileInfo`], depth first and sorted by name.
    Walk { path: String, depth: u32 },
    /// Creates the folder and its parents. Outputs a [`FileInfo`].
    CreateFolder { path: String },
    /// Outputs the [`FileInfo`] of `to`.
    Move { from: String, to: String },
    /// Outputs the [`FileInfo`] of what was deleted.
    Delete { path: String, recursive: bool },
    /// Outputs a [`FileEvent`] in each frame, until the connection closes. Each frame of input is answered with
    /// [`FileChange::CaughtUp`].
    Watch { path: String, recursive: bool, with_info: bool },
    /// Outputs the folder's contents as a tar archive.
    Pack { path: String },
    /// Extracts the input, a tar archive, into the folder. Outputs a [`FileInfo`].
    Unpack { path: String },
}

impl FileOperation {
    pub fn paths(&self) -> Vec<&String> {
        match self {
            Self::Move { from, to } => vec![from, to],
            Self::List { path, after } => [path].into_iter().chain(after).collect(),
            Self::Read { path }
            | Self::Write { path, .. }
            | Self::Stat { path, .. }
            | Self::Walk { path, .. }
            | Self::CreateFolder { path }
            | Self::Delete { path, .. }
            | Self::Watch { path, .. }
            | Self::Pack { path }
            | Self::Unpack { path } => vec![path],
        }
    }
}

/// Answered like a [`FileOperation`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessOperation {
    /// Starts a program that outlives the connection. Outputs a [`ProcessInfo`].
    Start {
        id: String,
        command: Vec<String>,
    },
    /// Outputs an array of [`ProcessInfo`], oldest first.
    List,
    /// Outputs a [`ProcessInfo`].
    Show {
        id: String,
    },
    /// Sends the output that has been kept, and the exit status if there is one. With `follow`, goes on until the
    /// process exits, and passes input to it. Without, a process that still runs ends the output with `Reply::Done`.
    Output {
        id: String,
        follow: bool,
    },
    /// Signals the process's group. Outputs a [`ProcessInfo`].
    Signal {
        process: ProcessSelector,
        signal: i32,
    },
    /// `Start`, and then `Follow` from the first byte. Without `has_input`, the program's input is empty.
    Run {
        id: String,
        command: Vec<String>,
        tag: Option<String>,
        has_input: bool,
    },
    /// Outputs a [`Followed`] in one frame, then all further output, and the exit status. The process waits for a
    /// follower that falls behind.
    Follow(ProcessSelector),
    /// Copies the input to the process. Outputs a [`ProcessInfo`], like the two operations below.
    Write(ProcessSelector),
    CloseInput(ProcessSelector),
    Resize(ProcessSelector, WindowSize),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessSelector {
    Id(String),
    /// Selects only a process that still runs, like `Tag`.
    Pid(u32),
    Tag(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Followed {
    pub pid: u32,
    pub has_terminal: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terminal {
    /// The value of `TERM`.
    pub kind: String,
    pub size: WindowSize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub columns: u16,
    pub rows: u16,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    pub name: String,
    /// `st_mode`, with the file's type.
    pub mode: u32,
    pub size: u64,
    pub uid: u32,
    pub gid: u32,
    pub modified_millis: i64,
    pub link_target: Option<String>,
    /// Left out by [`FileOperation::List`].
    pub details: Option<FileDetails>,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileDetails {
    /// Absolute.
    pub path: String,
    pub owner: String,
    pub group: String,
    pub attributes: Attributes,
    /// For a link that is not broken: the absolute path and the `st_mode` of what it leads to.
    pub resolved: Option<(String, u32)>,
}

/// A file's extended attributes in the namespace `user`, by their full names.
pub type Attributes = BTreeMap<String, String>;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEvent {
    pub change: FileChange,
    /// Relative to the watched folder.
    pub path: String,
    /// If it was asked for, and the file still exists.
    pub info: Option<FileInfo>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileChange {
    Created,
    /// Created or replaced by [`FileOperation::Write`].
    Uploaded,
    Modified,
    AttributesChanged,
    MovedAway,
    Deleted,
    /// Every change from before the latest frame of input has been reported.
    CaughtUp,
    /// The kernel has dropped events.
    Overflow,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub id: String,
    pub pid: u32,
    pub command: Vec<String>,
    /// The job's own variables.
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub tag: Option<String>,
    pub has_terminal: bool,
    pub started_millis: i64,
    pub exit_status: Option<u8>,
    /// How many bytes of the oldest output are no longer kept.
    pub dropped_bytes: u64,
}

/// What a guest uses at one moment. Sizes are in bytes.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// With `memory_total`: the host's, if the guest is not a VM.
    pub cpus: u32,
    /// Of one CPU, so this can exceed 100.
    pub cpu_percent: u32,
    pub memory_used: u64,
    pub memory_cached: u64,
    pub memory_total: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

/// Why an operation failed.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    NotFound,
    Invalid,
    /// The state of the guest's files or processes forbids the operation.
    Conflict,
    DiskFull,
    #[serde(other)]
    Other,
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::*;

        let kind = match error.kind() {
            NotFound | NotADirectory => FailureKind::NotFound,
            InvalidInput | InvalidData | InvalidFilename | IsADirectory => FailureKind::Invalid,
            AlreadyExists | DirectoryNotEmpty | PermissionDenied | ReadOnlyFilesystem | ResourceBusy
            | CrossesDevices => FailureKind::Conflict,
            StorageFull | QuotaExceeded => FailureKind::DiskFull,
            _ => FailureKind::Other,
        };
        Self { kind, message: error.to_string() }
    }
}
