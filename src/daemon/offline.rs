//! Operations on a state folder that require Porthole to be stopped: `down`, `join`, `move-store` and offline restore.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use porthole_api::backup_keys::BackupKeys;
use porthole_cluster::Membership;
use porthole_cluster::join::Token;
use porthole_config::Name;
use porthole_config::settings::Settings;
use porthole_runtime::StateDir;
use porthole_wire::Role;
use rustix::fs::Mode;

use super::{rootless, state_dir};

/// Stops the sandboxes that still run after the roles have exited, and returns their number.
pub(crate) async fn down(state: &StateDir) -> Result<usize> {
    let root = state.root().canonicalize().ok().filter(|root| root.join(Role::Host.name()).is_dir());
    let state =
        StateDir::new(root.with_context(|| format!("Porthole has not run in {}", state.root().display()))?);
    state_dir::require_owner(&state)?;
    state_dir::enter(&state)?;
    let _lock = state_dir::lock(Role::Host.name()).context("stop `porthole up` first")?;
    rootless::leave_network()?;
    let stopped = porthole_vmm_agent::stop_all(&state).await?;
    rootless::kill_keeper(state.root()).map(|()| stopped)
}

/// Joins this machine to a cluster, and returns the machine's name there.
pub(crate) async fn join(state: &StateDir, settings: &Settings, token: Token) -> Result<Name> {
    let cluster = settings.cluster.as_ref().context("these settings have no [cluster]")?;
    let state = state_dir::prepare(state.root(), settings)?;
    let _lock = state_dir::lock("up").context("stop `porthole up` first")?;
    let has_run = state.api_url().exists() && !Membership::has_joined(&state)?;
    ensure!(!has_run, "this state folder has an installation of its own; join with an empty one");
    Ok(token.redeem(cluster, &state).await?)
}

/// Copies the store from SQLite to PostgreSQL, and returns the number of rows. Blocks the thread.
pub(crate) fn move_store(state: &StateDir, settings: &Settings) -> Result<u64> {
    let state = StateDir::new(std::path::absolute(state.root())?);
    std::env::set_current_dir(state.root())
        .with_context(|| format!("Porthole has not run in {}", state.root().display()))?;
    let lock = |name| state_dir::lock(name).context("stop `porthole up` first");
    let _locks = (lock("up")?, lock(Role::Control.name())?);
    porthole_control::move_store(&state, settings)
}

/// Restores a backup directly into the state folder. Returns false, without restoring, if control is running.
pub(crate) fn restore_if_down(
    state: &StateDir,
    backup: &File,
    recovery_keys: &BackupKeys,
    delete_newer: bool,
) -> Result<bool> {
    let state = StateDir::new(std::path::absolute(state.root())?);
    let prepare = || {
        fs::create_dir_all(state.root())?;
        rustix::process::umask(Mode::from_raw_mode(0o077));
        std::env::set_current_dir(state.root())?;
        [StateDir::SOCKETS, Role::Control.name()].into_iter().try_for_each(fs::create_dir_all)
    };
    prepare().with_context(|| format!("cannot use {} as the state folder", state.root().display()))?;
    if state_dir::is_locked("up") {
        return Ok(false);
    }
    let Ok(_lock) = state_dir::lock(Role::Control.name()) else { return Ok(false) };
    porthole_control::restore(&state, backup, recovery_keys.clone(), delete_newer).map(|()| true)
}
