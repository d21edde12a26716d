//! The global flags that every command is given, and the API client that they select.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use http::Method;
use porthole_api::client::Client;
use porthole_config::{Name, Secret};
use porthole_runtime::StateDir;
use serde::de::DeserializeOwned;

use crate::daemon::state_dir::is_up;
use crate::output::Output;

const SYSTEM_FOLDER: &str = "/var/lib/porthole";

pub(crate) struct Context {
    pub(super) state: StateDir,
    /// Whether the user has named the state folder.
    pub(super) is_folder_named: bool,
    pub(super) output: Output,
    pub(super) tenant: Option<Name>,
}

impl Context {
    /// With no `folder`, the state folder is the machine's. But while only the user's embedded installation runs, as
    /// after `porthole run --keep`, it is that one's.
    pub(super) fn new(folder: Option<PathBuf>, output: Output, tenant: Option<Name>) -> Self {
        let (system, own) = (StateDir::new(SYSTEM_FOLDER.into()), || user_folder().ok().map(StateDir::new));
        let named = folder.map(StateDir::new);
        let state =
            named.clone().or_else(|| own().filter(|own| is_up(own) && !is_up(&system))).unwrap_or(system);
        Self { state, is_folder_named: named.is_some(), output, tenant }
    }

    /// A client for the API at `PORTHOLE_URL` if that is set, and otherwise for the state folder's API.
    pub(super) fn client(&self) -> Result<Client> {
        let key = env_var("PORTHOLE_API_KEY").map(|key| Secret::new(key.trim().into()));
        let client = match env_var("PORTHOLE_URL") {
            Some(url) => {
                let key = key.context("PORTHOLE_URL is set, so PORTHOLE_API_KEY must be too")?;
                Client::remote(&url, key, env_var("PORTHOLE_CA").map(PathBuf::from).as_slice())
            }
            None => Client::local(&self.state).map(|client| client.with_key(key)),
        };
        Ok(client?.in_tenant(self.tenant.clone()))
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.client()?.call(Method::GET, path).await
    }
}

/// Treats an empty variable as unset.
pub(super) fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The folder of the user's embedded installation, and of what the user has accepted.
pub(super) fn user_folder() -> Result<PathBuf> {
    let own = env_var("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Ok(own
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
        .context("HOME is not set")?
        .join("porthole"))
}
