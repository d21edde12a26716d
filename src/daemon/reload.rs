//! `porthole reload`. The supervisor becomes the program that is now on disk, under the same process id and
//! with its roles still running. That program then replaces them, and answers.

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

use super::descriptor::{Descriptor, bequeath};
use super::{Supervisor, load_settings, telemetry};

/// The variable that names a descriptor, whose file holds an [`Office`].
pub(super) const HANDOVER: &str = "PORTHOLE_HANDOVER";
/// What `up --check` prints. A supervisor of version 1 looks for these very words.
pub(crate) const APPROVAL: &str = "the settings are good";
const SOCKET: &str = "run/up.sock";
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// All that `porthole up` has. A later release must be able to read it.
#[derive(Serialize, Deserialize)]
pub(super) struct Office {
    pub(super) supervisor: Supervisor,
    origin: Origin,
    socket: Descriptor,
    asker: Option<Descriptor>,
}

/// What the descriptor of a reload holds.
#[derive(Serialize, Deserialize)]
struct Handover<O> {
    /// The one that both programs speak.
    #[serde(default)]
    version: Version,
    #[serde(flatten)]
    office: O,
}

/// What `up --check --json` prints.
#[derive(Serialize, Deserialize)]
pub(crate) struct Approval {
    good: bool,
    /// Absent in version 1.
    protocol: Option<Versions>,
}

impl Approval {
    pub(crate) const OWN: Self = Self { good: true, protocol: Some(Versions::SUPPORTED) };
}

/// How `porthole up` was started.
#[derive(Serialize, Deserialize)]
pub(super) struct Origin {
    program: PathBuf,
    settings: Option<PathBuf>,
}

impl Origin {
    /// Before the working directory changes. Links are left as they are, since an upgrade may turn one.
    pub(super) fn note(settings: Option<&Path>) -> Result<Self> {
        let called = env::args_os().next().map(PathBuf::from).filter(|path| path.components().count() > 1);
        Ok(Self {
            program: called.map_or_else(env::current_exe, std::path::absolute)?,
            settings: settings.map(std::path::absolute).transpose()?,
        })
    }

    fn command(&self, state: &StateDir) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("up").env("PORTHOLE_DIR", state.root()).env_remove(HANDOVER);
        command.args(self.settings.iter().flat_map(|file| ["--config".as_ref(), file.as_os_str()]));
        command
    }
}

/// Returns when the reload is over.
pub(crate) fn ask(state: &StateDir) -> Result<()> {
    let connect = || env::set_current_dir(state.root()).and_then(|()| UnixStream::connect(SOCKET));
    let mut supervisor = connect().with_context(|| {
        format!(
            "cannot reach a `porthole up` in {}; it must be running, as this user",
            state.root().display()
        )
    })?;
    let mut answer = Vec::new();
    supervisor.read_to_end(&mut answer)?;
    let outcome: Result<(), String> =
        serde_json::from_slice(&answer).ok().context("`porthole up` has ended")?;
    outcome.map_err(|reason| anyhow!("{reason}\nPorthole goes on as it was"))
}

impl Office {
    pub(super) fn open(supervisor: Supervisor, origin: Origin) -> Result<Self> {
        let _ = fs::remove_file(SOCKET);
        let socket = UnixListener::bind(SOCKET).context("cannot make the supervisor's socket")?;
        socket.set_nonblocking(true)?;
        Ok(Self { supervisor, origin, socket: Descriptor(socket.into()), asker: None })
    }

    /// What this process had before it became this program.
    pub(super) fn inherit() -> Result<Option<Self>> {
        let Ok(number) = env::var(HANDOVER) else { return Ok(None) };
        let _ = rustix::thread::set_name(c"porthole");
        let _file: Descriptor = serde_json::from_str(&number)?;
        let json = fs::read(format!("/proc/self/fd/{number}"))?;
        let Handover { version, office: IgnoredAny } = serde_json::from_slice(&json)?;
        Versions::only(version).negotiate("the supervisor's state")?;
        Ok(Some(serde_json::from_slice(&json)?))
    }

    pub(super) async fn finish_reload(&mut self) {
        let settings = load_settings(self.origin.settings.as_deref());
        telemetry::start_logging(
            settings.as_ref().map(|settings| settings.telemetry.logs).unwrap_or_default(),
        );
        let outcome = async { self.supervisor.reload(settings?).await }.await;
        self.answer(outcome);
    }

    /// Keeps the roles running, and leaves only by becoming another program.
    pub(super) async fn serve(&mut self) -> Result<Infallible> {
        let socket = tokio::net::UnixListener::from_std(self.socket.duplicate()?.0.into())?;
        loop {
            let (asker, _) = tokio::select! {
                never = self.supervisor.keep() => never,
                Ok(accepted) = socket.accept() => accepted,
            };
            self.asker = asker.into_std().ok().map(|asker| Descriptor(asker.into()));
            let Err(error) = self.become_successor().await;
            self.answer(Err(error));
        }
    }

    async fn become_successor(&self) -> Result<Infallible> {
        let (state, program) = (self.supervisor.state(), self.origin.program.display());
        let mut check = tokio::process::Command::from(self.origin.command(state));
        let checked = tokio::time::timeout(
            CHECK_TIMEOUT,
            check.args(["--check", "--json"]).kill_on_drop(true).output(),
        )
        .await;
        let checked = checked
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .with_context(|| format!("cannot run {program}"))?;
        let complaint = String::from_utf8_lossy(&checked.stderr);
        if let Some(reason) = complaint.strip_prefix("porthole: ") {
            return Err(anyhow!("{}", reason.trim()));
        }
        let Ok(Approval { good: true, protocol }) = serde_json::from_slice(&checked.stdout) else {
            bail!("{program} does not answer as Porthole does ({})", checked.status);
        };
        let version = protocol.unwrap_or(Versions::only(Version::V1)).negotiate(&program)?;

        let mut file = fs::File::from(rustix::fs::memfd_create("handover", MemfdFlags::CLOEXEC)?);
        file.write_all(&serde_json::to_vec(&Handover { version, office: self })?)?;
        let file = Descriptor(file.into());
        let estate = || self.supervisor.descriptors().chain([&self.socket, &file]).chain(&self.asker);
        bequeath(estate(), true)?;
        let failure = self.origin.command(state).env(HANDOVER, serde_json::to_string(&file)?).exec();
        bequeath(estate(), false)?;
        Err(failure).with_context(|| format!("cannot run {program}"))
    }

    fn answer(&mut self, outcome: Result<()>) {
        let outcome = outcome.map_err(|error| format!("{error:#}"));
        match &outcome {
            Ok(()) => tracing::info!("reloaded"),
            Err(reason) => tracing::warn!(reason, "a reload was refused"),
        }
        if let Some(asker) = self.asker.take() {
            let _ = rustix::io::write(asker, serde_json::json!(outcome).to_string().as_bytes());
        }
    }
}
