//! Commands about the installation as a whole.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use clap::{Args, Subcommand};
use http::Method;
use porthole_api::model::{CertificateStatus, HookSecret, Post, RoleStatus, SigningKey, SystemStatus};
use porthole_config::Period;
use porthole_vmm_agent::HELPER;
use serde_json::json;

use super::output::{headed, or_dash, waiting};
use super::{Context, variable};
use crate::daemon;

#[derive(Args)]
pub(super) struct Status {
    /// Wait this long for every role to be ready
    #[arg(long, value_name = "DURATION")]
    wait: Option<Period>,
}

impl Status {
    pub(super) async fn run(self, context: &Context) -> Result<ExitCode> {
        let (started, time_limit) =
            (Instant::now(), self.wait.map_or(Some(Duration::ZERO), Period::duration));
        let status = loop {
            let status: Result<SystemStatus> =
                async { context.client()?.call(Method::GET, "/v1/status").await }.await;
            if status.as_ref().is_ok_and(|status| status.ready)
                || time_limit.is_some_and(|time_limit| started.elapsed() >= time_limit)
            {
                break status?;
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        };
        context.output.show(&status, |status| {
            let state = |ready| if ready { "ready" } else { "not ready" }.to_owned();
            headed(
                ["ROLE", "PID", "STATE"],
                status.roles.iter().map(|RoleStatus { role, host, pid, ready }| {
                    [Post { role: *role, host: host.clone() }.to_string(), or_dash(*pid), state(*ready)]
                }),
            )
        })?;
        Ok(ExitCode::from(u8::from(!status.ready)))
    }
}

#[derive(Args)]
pub(super) struct Helper {
    /// Where to write it
    file: PathBuf,
}

impl Helper {
    pub(super) fn run(self, context: &Context) -> Result<()> {
        fs::write(&self.file, HELPER)
            .and_then(|()| fs::set_permissions(&self.file, Permissions::from_mode(0o755)))
            .with_context(|| format!("cannot write {}", self.file.display()))?;
        let advice =
            "have the guest run it at boot with the argument `serve`, and create the sandbox with --helper";
        context
            .output
            .show(&json!({ "file": self.file }), |_| format!("{} is written: {advice}", self.file.display()))
    }
}

pub(super) async fn hook_secret(context: &Context) -> Result<()> {
    let found: HookSecret = context.client()?.call(Method::GET, "/v1/hook-secret").await?;
    context.output.show(&found, |found| found.secret.clone())
}

pub(super) fn check_settings(context: &Context, file: Option<&Path>) -> Result<()> {
    let settings = daemon::load_settings(file)?;
    for files in settings.edge.certificates.iter().chain(&settings.api.certificate) {
        porthole_runtime::tls::read_certificate(&files.chain, &files.key)?;
    }
    context.output.show(&daemon::reload::Approval::OWN, |_| daemon::reload::APPROVAL)
}

pub(super) async fn move_store(context: &Context, file: &Path) -> Result<()> {
    let (state, settings) = (context.state.clone(), daemon::load_settings(Some(file))?);
    let moved = tokio::task::spawn_blocking(move || daemon::move_store(&state, &settings));
    let rows = waiting("moving the store".into(), moved).await??;
    context.output.show(&json!({ "rows": rows }), |_| {
        format!("{rows} rows are moved; now start `porthole up` with these settings")
    })
}

pub(super) async fn reload(context: &Context) -> Result<()> {
    ensure!(
        variable("PORTHOLE_URL").is_none(),
        "a reload is asked for on the host itself; unset PORTHOLE_URL there"
    );
    waiting("reloading".into(), async { daemon::reload::ask(&context.state) }).await?;
    context.output.show(
        &json!({ "reloaded": true }),
        |_| "reloaded; connections that were open stay with the former processes",
    )
}

/// Not as one link, which a browser would keep in its history.
pub(super) fn dashboard(context: &Context) -> Result<()> {
    let client = context.client()?;
    let (url, key) = client.credentials();
    let told = json!({ "url": format!("{url}/"), "key": key.expose() });
    context.output.show(&told, |_| format!("open {url}/ and sign in with {}", key.expose()))
}

pub(super) async fn down(context: &Context) -> Result<()> {
    daemon::start_logging(Default::default());
    let stopped = daemon::down(&context.state).await?;
    context.output.show(&json!({ "stopped": stopped }), |_| format!("sandboxes stopped: {stopped}"))
}

pub(super) async fn certificates(context: &Context) -> Result<()> {
    let certificates: Vec<CertificateStatus> =
        context.client()?.call(Method::GET, "/v1/certificates").await?;
    let rows = certificates
        .iter()
        .map(|status| [status.name.clone(), or_dash(status.expires_at), or_dash(status.failure.as_ref())]);
    context.output.show(&certificates, |_| headed(["NAME", "EXPIRES", "FAILURE"], rows))
}

#[derive(Subcommand)]
pub(super) enum SigningKeys {
    /// List the keys by which tokens are verified
    List,
    /// Sign with a new key; live links keep working
    Rotate,
}

impl SigningKeys {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, path) = (context.client()?, "/v1/signing-keys");
        match self {
            Self::List => {
                context.output.show(&client.call(Method::GET, path).await?, |keys: &Vec<SigningKey>| {
                    let row = |key: &SigningKey| {
                        [key.id.clone(), if key.current { "signs" } else { "verifies" }.into()]
                    };
                    headed(["ID", "USE"], keys.iter().map(row))
                })
            }
            Self::Rotate => {
                context.output.confirm(&client.call(Method::POST, path).await?, |key: &SigningKey| {
                    format!("signing with {}", key.id)
                })
            }
        }
    }
}
