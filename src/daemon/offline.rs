//! Operations on a state folder that require Porthole to be stopped: `down`, `join`, `move-store` and offline restore.

use std::fs::{self, File};
use std::io;

use anyhow::{Context, Result, anyhow, ensure};
use porthole_api::backup_keys::BackupKeys;
use porthole_cluster::Membership;
use porthole_cluster::join::Token;
use porthole_config::Name;
use porthole_config::settings::Settings;
use porthole_runtime::StateDir;
use porthole_wire::Role;
use rustix::fs::Mode;

use super::up::shutdown_signal;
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

/// Joins this machine to a cluster, and returns the machine's name there. A standalone installation without sandboxes,
/// such as the one that the package starts, is moved to a folder of its own.
pub(crate) async fn join(state: &StateDir, settings: &Settings, token: Token) -> Result<Name> {
    let cluster = settings.cluster.as_ref().context("these settings have no [cluster]")?;
    let state = state_dir::prepare(state.root(), settings)?;
    let lock = |name| {
        state_dir::lock(name).context("stop `porthole up` or the service (`systemctl stop porthole`) first")
    };
    let _lock = lock("up")?;
    if !state.api_url().exists() || Membership::has_joined(&state)? {
        return Ok(token.redeem(cluster, &state).await?);
    }
    let _locks = Role::ALL.into_iter().map(|role| lock(role.name())).collect::<Result<Vec<_>>>()?;
    ensure!(
        !porthole_control::has_sandboxes(&state)?,
        "this state folder has an installation of its own, with sandboxes or snapshots; delete them, or join with an empty folder"
    );
    let interrupted = shutdown_signal()?;
    let aside = StateDir::new(tempfile::TempDir::with_prefix_in("standalone-", state.root())?.keep());
    let join = async {
        move_role_folders(&state, &aside)?;
        Ok(token.redeem(cluster, &state_dir::prepare(state.root(), settings)?).await?)
    };
    let joined = tokio::select! {
        joined = join => joined,
        () = interrupted => Err(anyhow!("the join was interrupted")),
    };
    let folder = aside.root().display();
    match &joined {
        Ok(_) => eprintln!("This machine's own store and keys are no longer used. They are kept in {folder}"),
        Err(_) => {
            move_role_folders(&aside, &state).and_then(|()| fs::remove_dir(aside.root())).with_context(
                || format!("the join failed, and this machine's own store and keys are still in {folder}"),
            )?
        }
    }
    joined
}

/// Leaves out the host's folder, in which a host without sandboxes keeps only what control sends it again.
fn move_role_folders(from: &StateDir, to: &StateDir) -> io::Result<()> {
    for role in [Role::Control, Role::Edge, Role::Gateway].into_iter().filter(|role| from.of(*role).exists())
    {
        let _ = fs::remove_dir_all(to.of(role));
        fs::rename(from.of(role), to.of(role))?;
    }
    Ok(())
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
