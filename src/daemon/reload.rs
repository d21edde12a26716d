//! `porthole reload`. The supervisor execs the binary that is on disk, and so keeps its pid and its running roles.
//! The new supervisor then replaces each role, and replies to the client that requested the reload.

use std::convert::Infallible;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail};
use porthole_runtime::StateDir;
use porthole_wire::{Version, Versions};
use rustix::fs::MemfdFlags;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::inherited_fd::{HANDOVER_VARIABLE, InheritedFd, set_inheritable};
use super::supervisor::Supervisor;
use super::telemetry;
use crate::config_file::load_settings;

/// What `up --check` prints. A supervisor of protocol version 1 matches this exact text, so it must not change.
pub(crate) const CHECK_PASSED_TEXT: &str = "the settings are good";
const SOCKET: &str = "run/up.sock";
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// The whole state of `porthole up`. A reload passes it on as JSON, so later releases must be able to read it.
#[derive(Serialize, Deserialize)]
pub(super) struct Daemon {
    pub(super) supervisor: Supervisor,
    #[serde(rename = "origin")]
    invocation: Invocation,
    /// The Unix listener for reload requests.
    socket: InheritedFd,
    /// The connection of the client that is waiting for the current reload's result.
    #[serde(rename = "asker")]
    client: Option<InheritedFd>,
}

/// The contents of the memfd that a supervisor passes to the next binary.
#[derive(Serialize, Deserialize)]
struct Handover<O> {
    /// The newest protocol version that both binaries speak.
    #[serde(default)]
    version: Version,
    #[serde(flatten)]
    daemon: O,
}

/// What `up --check --json` prints.
#[derive(Serialize, Deserialize)]
pub(crate) struct CheckReport {
    good: bool,
    /// The protocol versions that the binary speaks. A binary of version 1 omits this field.
    protocol: Option<Versions>,
}

impl CheckReport {
    pub(crate) const PASSED: Self = Self { good: true, protocol: Some(Versions::SUPPORTED) };
}

/// The binary and settings file with which `porthole up` was started.
#[derive(Serialize, Deserialize)]
pub(super) struct Invocation {
    program: PathBuf,
    settings: Option<PathBuf>,
}

impl Invocation {
    /// Call this before changing the working directory. Symlinks are not resolved, since an upgrade may repoint them.
    pub(super) fn capture(settings: Option<&Path>) -> Result<Self> {
        let called = env::args_os().next().map(PathBuf::from).filter(|path| path.components().count() > 1);
        Ok(Self {
            program: called.map_or_else(env::current_exe, std::path::absolute)?,
            settings: settings.map(std::path::absolute).transpose()?,
        })
    }

    fn command(&self, state: &StateDir) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("up").env("PORTHOLE_DIR", state.root()).env_remove(HANDOVER_VARIABLE);
        command.args(self.settings.iter().flat_map(|file| ["--config".as_ref(), file.as_os_str()]));
        command
    }
}

/// Asks the running supervisor to reload, and blocks until the reload has finished.
pub(crate) fn request(state: &StateDir) -> Result<()> {
    let connect = || env::set_current_dir(state.root()).and_then(|()| UnixStream::connect(SOCKET));
    let root = state.root().display();
    let mut supervisor = connect().with_context(|| {
        format!("cannot reach a `porthole up` in {root}; it must be running, as this user")
    })?;
    let mut reply = Vec::new();
    supervisor.read_to_end(&mut reply)?;
    let outcome: Result<(), String> =
        serde_json::from_slice(&reply).ok().context("`porthole up` has exited")?;
    outcome.map_err(|reason| anyhow!("{reason}\nPorthole keeps running unchanged"))
}

impl Daemon {
    pub(super) fn new(supervisor: Supervisor, invocation: Invocation) -> Result<Self> {
        let _ = fs::remove_file(SOCKET);
        let socket = UnixListener::bind(SOCKET).context("cannot create the supervisor's socket")?;
        socket.set_nonblocking(true)?;
        Ok(Self { supervisor, invocation, socket: InheritedFd(socket.into()), client: None })
    }

    /// Takes over the previous supervisor's state, if a reload started this binary.
    pub(super) fn inherit() -> Result<Option<Self>> {
        let Ok(number) = env::var(HANDOVER_VARIABLE) else { return Ok(None) };
        let _ = rustix::thread::set_name(c"porthole");
        let _file: InheritedFd = serde_json::from_str(&number)?;
        let json = fs::read(format!("/proc/self/fd/{number}"))?;
        let Handover { version, daemon: IgnoredAny } = serde_json::from_slice(&json)?;
        Versions::only(version).negotiate("the supervisor's state")?;
        Ok(Some(serde_json::from_slice(&json)?))
    }

    pub(super) async fn finish_reload(&mut self) {
        let settings = load_settings(self.invocation.settings.as_deref());
        let logs = settings.as_ref().map(|settings| settings.telemetry.logs);
        telemetry::start_logging(logs.unwrap_or_default());
        let outcome = async { self.supervisor.reload(settings?).await }.await;
        self.reply(outcome);
    }

    /// Supervises the roles and accepts reload requests. A valid request ends in `exec`, so only errors return.
    pub(super) async fn serve(&mut self) -> Result<Infallible> {
        let socket = tokio::net::UnixListener::from_std(self.socket.duplicate()?.0.into())?;
        loop {
            let (client, _) = tokio::select! {
                never = self.supervisor.supervise() => never,
                Ok(accepted) = socket.accept() => accepted,
            };
            self.client = client.into_std().ok().map(|client| InheritedFd(client.into()));
            let Err(error) = self.exec_new_binary().await;
            self.reply(Err(error));
        }
    }

    async fn exec_new_binary(&self) -> Result<Infallible> {
        let (state, program) = (self.supervisor.state(), self.invocation.program.display());
        let mut check = tokio::process::Command::from(self.invocation.command(state));
        let output = check.args(["--check", "--json"]).kill_on_drop(true).output();
        let checked = async { tokio::time::timeout(CHECK_TIMEOUT, output).await? }.await;
        let checked = checked.with_context(|| format!("cannot run {program}"))?;
        let stderr = String::from_utf8_lossy(&checked.stderr);
        if let Some(reason) = stderr.strip_prefix("porthole: ") {
            return Err(anyhow!("{}", reason.trim()));
        }
        let Ok(CheckReport { good: true, protocol }) = serde_json::from_slice(&checked.stdout) else {
            bail!("{program} does not respond to `up --check` as Porthole does ({})", checked.status);
        };
        let version = protocol.unwrap_or(Versions::only(Version::V1)).negotiate(&program)?;

        let mut file = fs::File::from(rustix::fs::memfd_create("handover", MemfdFlags::CLOEXEC)?);
        file.write_all(&serde_json::to_vec(&Handover { version, daemon: self })?)?;
        let file = InheritedFd(file.into());
        let inherited = || self.supervisor.descriptors().chain([&self.socket, &file]).chain(&self.client);
        set_inheritable(inherited(), true)?;
        let failure =
            self.invocation.command(state).env(HANDOVER_VARIABLE, serde_json::to_string(&file)?).exec();
        set_inheritable(inherited(), false)?;
        Err(failure).with_context(|| format!("cannot run {program}"))
    }

    fn reply(&mut self, outcome: Result<()>) {
        let outcome = outcome.map_err(|error| format!("{error:#}"));
        match &outcome {
            Ok(()) => tracing::info!("reloaded"),
            Err(reason) => tracing::warn!(reason, "a reload was refused"),
        }
        if let Some(client) = self.client.take() {
            let _ = rustix::io::write(client, serde_json::json!(outcome).to_string().as_bytes());
        }
    }
}
