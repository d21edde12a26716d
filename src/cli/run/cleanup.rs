//! Removes what a run has made. A process of its own does that, so that it also happens if the run is killed.

use std::io::{self, Write};
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use http::Method;
use jiff::Timestamp;
use porthole_api::client::Client;
use porthole_api::model::{Policy, SecretInfo};
use porthole_config::Name;
use serde::de::IgnoredAny;

use super::installation::{self, Installation};
use super::policy;
use crate::cli::context::Context;

/// What a run writes to the process in order to keep its sandbox.
const KEEP: &str = "keep";
/// A run's policy is unused from when it is applied until its image has been pulled.
const MIN_ORPHAN_AGE: Duration = Duration::from_secs(3600);

/// The process, which acts when its input ends.
pub(super) struct Cleanup(Child);

#[derive(Args)]
pub(crate) struct RunCleanup {
    name: Name,
    #[arg(long)]
    embedded: bool,
}

impl Cleanup {
    pub(super) fn start(context: &Context, installation: &Installation, name: &Name) -> Result<Self> {
        let embedded = match installation {
            Installation::Running => None,
            Installation::Embedded { state, .. } => Some(state),
        };
        let mut command = installation::own_command(embedded.unwrap_or(&context.state));
        command
            .args(["run-cleanup", name.as_str()])
            .args(context.tenant.iter().flat_map(|tenant| ["--tenant", tenant.as_str()]));
        if embedded.is_some() {
            command.arg("--embedded").env_remove("PORTHOLE_API_KEY");
        }
        command.stdin(Stdio::piped()).stdout(Stdio::null());
        Ok(Self(installation::detached(&mut command).spawn().context("cannot start the run's cleanup")?))
    }

    pub(super) async fn finish(mut self, keep: bool) -> Result<()> {
        self.0
            .stdin
            .take()
            .iter_mut()
            .filter(|_| keep)
            .try_for_each(|input| input.write_all(KEEP.as_bytes()))?;
        let status = tokio::task::spawn_blocking(move || self.0.wait()).await??;
        ensure!(status.success(), "the sandbox may not have been removed");
        Ok(())
    }
}

impl RunCleanup {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let keep = io::read_to_string(io::stdin())? == KEEP;
        let is_up = !self.embedded || crate::daemon::state_dir::is_up(&context.state);
        let removed = if is_up && !keep {
            async { remove(&context.client()?, &self.name).await }.await
        } else {
            Ok(())
        };
        if self.embedded {
            installation::stop_if_unused(&context.state).await?;
        }
        removed
    }
}

/// Also removes the policies and secrets of kept sandboxes that have since been deleted.
async fn remove(client: &Client, run: &Name) -> Result<()> {
    let delete = async |path: String| client.call::<IgnoredAny>(Method::DELETE, &path).await.map(drop);
    match delete(format!("/v1/sandboxes/{run}")).await {
        Err(error) if !porthole_api::client::is_not_found(&error) => return Err(error),
        _ => {}
    }
    let secrets: Vec<SecretInfo> = client.call(Method::GET, "/v1/secrets").await?;
    let policies: Vec<Policy> = client.call(Method::GET, "/v1/policies").await?;
    let is_old = |policy: &Policy| {
        policy.revision.file == policy::FILE && policy.revision.created_at + MIN_ORPHAN_AGE < Timestamp::now()
    };
    let old = policies.iter().filter(|policy| is_old(policy)).map(|policy| &policy.name);
    for name in [run].into_iter().chain(old.filter(|name| *name != run)) {
        // A policy that a sandbox still uses cannot be deleted.
        if delete(format!("/v1/policies/{name}")).await.is_ok() || name == run {
            for secret in
                secrets.iter().filter(|secret| secret.name.as_str().starts_with(&format!("{name}-")))
            {
                delete(format!("/v1/secrets/{}", secret.name)).await?;
            }
        }
    }
    Ok(())
}
