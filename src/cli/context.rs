//! The global flags that every command is given, and the API client that they select.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use http::Method;
use porthole_api::client::Client;
use porthole_config::{Name, Secret};
use porthole_runtime::StateDir;
use serde::de::DeserializeOwned;

use crate::output::Output;

pub(super) struct Context {
    pub(super) state: StateDir,
    pub(super) output: Output,
    pub(super) tenant: Option<Name>,
}

impl Context {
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
