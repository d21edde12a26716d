//! The installation that a run uses: one that is running, or else an embedded one, which runs share and the last run
//! stops.

use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use http::Method;
use porthole_api::client::Client;
use porthole_api::model::SystemStatus;
use porthole_config::settings::Settings;
use porthole_runtime::{StateDir, write_atomically};
use rustix::process::{Pid, Signal};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::report::notice;
use crate::cli::context::{Context, env_var, user_folder};
use crate::daemon::{self, rootless, state_dir};
use crate::output::with_spinner;

/// An embedded installation's own files, in its state folder.
const SETTINGS: &str = "embedded.toml";
const LOG: &str = "embedded.log";
const PID: &str = "embedded.pid";
/// Locked while the installation is started or stopped.
const TRANSITION_LOCK: &str = "embedded.lock";
/// Each run holds a shared lock on this.
const RUNS_LOCK: &str = "embedded-runs.lock";

const START_TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);

pub(super) enum Installation {
    Running,
    Embedded { state: StateDir, _run_lock: File },
}

impl Installation {
    pub(super) async fn find(context: &Context) -> Result<Self> {
        let (root, has_url) = (context.state.root(), env_var("PORTHOLE_URL").is_some());
        if has_url || !is_embedded(root) {
            let has_files = || fs::read_dir(root).is_ok_and(|mut entries| entries.next().is_some());
            match require_standalone(context).await {
                Ok(()) => return Ok(Self::Running),
                Err(error) if has_url || (context.is_folder_named && has_files()) => return Err(error),
                Err(_) => {}
            }
        }
        let folder = if context.is_folder_named { std::path::absolute(root)? } else { user_folder()? };
        Self::embedded(folder)
    }

    fn embedded(folder: PathBuf) -> Result<Self> {
        let lock = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            let lock = File::create(folder.join(RUNS_LOCK))?;
            lock.lock_shared().map(|()| lock)
        };
        let _run_lock = lock().with_context(|| format!("cannot use {folder:?} as the state folder"))?;
        Ok(Self::Embedded { state: StateDir::new(folder), _run_lock })
    }

    /// Starts an embedded installation, unless another run has.
    pub(super) async fn connect(&self, context: &Context, settings: Option<&Path>) -> Result<Client> {
        let Self::Embedded { state, .. } = self else {
            ensure!(settings.is_none(), "Porthole is running already, so --config would have no effect");
            return context.client();
        };
        let _transition = lock_transition(state).await?;
        if !state_dir::is_up(state) {
            with_spinner("starting Porthole".into(), start(state, settings)).await?;
        } else if settings.is_some() {
            notice("Porthole is running already, and keeps the settings that it was started with");
        }
        Ok(Client::local(state)?.in_tenant(context.tenant.clone()))
    }
}

/// Runs a command on the usual installation. On a machine that has only the user's embedded one, starts that for as
/// long as the command takes.
pub(crate) async fn start_for(
    context: &Context,
    command: impl AsyncFnOnce(&Context) -> Result<()>,
) -> Result<()> {
    let has_other = context.is_folder_named
        || env_var("PORTHOLE_URL").is_some()
        || (context.state.api_url().exists() && !is_embedded(context.state.root()));
    let Some(folder) = user_folder().ok().filter(|folder| !has_other && is_embedded(folder)) else {
        return command(context).await;
    };
    let context = Context::new(Some(folder.clone()), context.output, context.tenant.clone());
    let installation = Installation::embedded(folder)?;
    installation.connect(&context, None).await?;
    let outcome = command(&context).await;
    drop(installation);
    outcome.and(stop_if_unused(&context.state).await)
}

/// Stops an embedded installation, unless a run or a kept sandbox needs it. Leaves any other installation alone.
pub(crate) async fn stop_if_unused(state: &StateDir) -> Result<()> {
    if !is_embedded(state.root()) {
        return Ok(());
    }
    let _transition = lock_transition(state).await?;
    let sandboxes = async {
        Client::local(state)?.call::<Vec<serde_json::Value>>(Method::GET, "/v1/sandboxes?limit=1").await
    };
    if !sandboxes.await.is_ok_and(|sandboxes| !sandboxes.is_empty()) && stop_roles(state).await? {
        // This ends what a rootless installation keeps running.
        own_command(state).arg("down").stdout(Stdio::null()).stderr(Stdio::null()).status()?;
    }
    Ok(())
}

/// Returns false if no embedded installation runs here, or a run is using it.
pub(crate) async fn stop_roles(state: &StateDir) -> Result<bool> {
    let Ok(runs) = File::open(state.root().join(RUNS_LOCK)) else { return Ok(false) };
    let pid =
        fs::read_to_string(state.root().join(PID)).ok().and_then(|pid| Pid::from_raw(pid.parse().ok()?));
    let Some(pid) = pid.filter(|pid| runs.try_lock().is_ok() && is_embedded_up(*pid, state)) else {
        return Ok(false);
    };
    rustix::process::kill_process(pid, Signal::TERM)?;
    while state_dir::is_up(state) {
        sleep(POLL).await;
    }
    Ok(true)
}

fn is_embedded(folder: &Path) -> bool {
    folder.join(RUNS_LOCK).exists()
}

/// The number in the pid file may be another process's by now, or the user may have started `porthole up` here.
fn is_embedded_up(pid: Pid, state: &StateDir) -> bool {
    let folder = fs::read_link(format!("/proc/{}/cwd", pid.as_raw_pid()));
    state_dir::is_up(state)
        && folder.is_ok_and(|folder| state.root().canonicalize().is_ok_and(|root| root == folder))
}

/// The working folder must be on the host that runs the sandbox.
async fn require_standalone(context: &Context) -> Result<()> {
    let client = context.client()?;
    ensure!(
        client.is_local(),
        "a run shares this folder, so it needs a Porthole on this machine; unset PORTHOLE_URL"
    );
    let status: SystemStatus = client.call(Method::GET, "/v1/status").await?;
    ensure!(
        status.roles.iter().all(|role| role.host.is_none()),
        "a run shares this folder, so it cannot use a cluster"
    );
    Ok(())
}

async fn lock_transition(state: &StateDir) -> Result<File> {
    let lock = File::create(state.root().join(TRANSITION_LOCK))?;
    Ok(spawn_blocking(move || lock.lock().map(|()| lock)).await??)
}

async fn start(state: &StateDir, settings: Option<&Path>) -> Result<()> {
    let settings = settings.map_or_else(|| write_settings(state), |file| Ok(std::path::absolute(file)?))?;
    let mut up = own_command(state);
    if !rustix::process::geteuid().is_root() && rootless::delegated_cgroup().is_err() && has_systemd() {
        up = Command::new("systemd-run");
        up.args(["--user", "--scope", "--quiet", "--collect", "--property", "Delegate=yes"])
            .arg(std::env::current_exe()?);
        up.arg("--dir").arg(state.root());
    }
    // The roles have no use for the caller's keys.
    let kept = [
        "PATH",
        "SSL_CERT_DIR",
        "SSL_CERT_FILE",
        "XDG_RUNTIME_DIR",
        "DBUS_SESSION_BUS_ADDRESS",
        "PORTHOLE_LOG",
    ];
    up.env_clear().envs(kept.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    let log = state.root().join(LOG);
    up.arg("up").arg("--config").arg(settings).current_dir("/").stdin(Stdio::null()).stdout(Stdio::null());
    let mut up = detached(up.stderr(File::create(&log)?)).spawn().context("cannot start Porthole")?;
    write_atomically(&state.root().join(PID), up.id().to_string().as_bytes())?;

    let ready = async {
        loop {
            let status =
                async { Client::local(state)?.call::<SystemStatus>(Method::GET, "/v1/status").await };
            if status.await.is_ok_and(|status| status.ready) {
                return Ok(());
            }
            if up.try_wait()?.is_some() {
                let log = fs::read_to_string(&log)?;
                bail!(
                    "cannot start Porthole: {}",
                    log.lines().last().unwrap_or_default().trim_start_matches("porthole: ")
                );
            }
            sleep(POLL).await;
        }
    };
    timeout(START_TIMEOUT, ready).await.with_context(|| format!("Porthole did not start; see {log:?}"))?
}

/// Takes no port that a developer's own servers are likely to want.
fn write_settings(state: &StateDir) -> Result<PathBuf> {
    let (Settings { api, edge, .. }, file) =
        (daemon::settings_with_any_ports()?, state.root().join(SETTINGS));
    let text = format!(
        "# `porthole run` writes this file at each start.\n[api]\nlisten = '{}'\n[edge]\nhttps = '{}'\nhttp = '{}'\nssh = '{}'\n",
        api.listen, edge.https, edge.http, edge.ssh
    );
    Ok(write_atomically(&file, text.as_bytes()).map(|()| file)?)
}

fn has_systemd() -> bool {
    Path::new("/run/systemd/system").exists()
}

/// This program, for a state folder.
pub(super) fn own_command(state: &StateDir) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap_or_else(|_| "/proc/self/exe".into()));
    command.arg("--dir").arg(state.root());
    command
}

/// Gives the process its own session, so that Ctrl-C and a closed terminal do not reach it.
#[allow(unsafe_code)]
pub(super) fn detached(command: &mut Command) -> &mut Command {
    // SAFETY: between fork and exec, the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) }
}
