//! Programs that run in a sandbox, in the foreground or in the background, and their input and output.

use std::collections::BTreeMap;

use jiff::Timestamp;
use porthole_config::{EnvName, Period};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// A program to run. In a call of `exec`, any number of `ExecInput` values follow it in the body, and the program's
/// input ends with the body.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    pub command: Vec<String>,
    /// The working folder. The default is the sandbox's, or else the user's home.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// Added to the sandbox's variables.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<EnvName, String>,
    /// `USER[:GROUP]`, by name or number. The default is the sandbox's user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// After this long the program's process group is killed, and the exit status is 124.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Period>,
    /// With a terminal, all output comes as `stdout`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terminal: Option<Terminal>,
}

impl Exec {
    pub fn of(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { command: command.into_iter().map(Into::into).collect(), ..Self::default() }
    }
}

/// A terminal's size. `TERM` is `xterm-256color`, unless the program's own `env` sets it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    pub columns: u16,
    pub rows: u16,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExecInput {
    /// Base64.
    Stdin(String),
    Resize(Terminal),
}

/// One line of the response. The last line is `exit` or `error`, unless a background process still runs.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExecEvent {
    /// Base64.
    Stdout(String),
    /// Base64.
    Stderr(String),
    Exit(u8),
    Error(String),
}

/// A background process.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Process {
    pub id: String,
    /// The process's id inside the guest.
    pub pid: u32,
    pub command: Vec<String>,
    pub terminal: bool,
    pub started_at: Timestamp,
    /// Null while the process runs.
    pub exit: Option<u8>,
    /// How many bytes of the oldest output are no longer kept.
    pub dropped_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct OutputQuery {
    /// Keep the response open until the process exits.
    #[serde(default)]
    pub follow: bool,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct KillQuery {
    /// The default is `KILL`.
    #[serde(default)]
    #[param(inline)]
    pub signal: Signal,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Signal {
    Hup = 1,
    Int = 2,
    Quit = 3,
    #[default]
    Kill = 9,
    Usr1 = 10,
    Usr2 = 12,
    Term = 15,
}
