//! Commands for the installation as a whole: `status`, `up --check`, `move-store`, `reload`, `dashboard` and `down`.

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use porthole_api::model::{RoleInstance, RoleStatus, SystemStatus};
use porthole_config::Period;
use serde_json::json;

use super::context::{Context, env_var};
use crate::config_file::load_settings;
use crate::daemon::{self, offline, reload};
use crate::output::{cells, or_dash, table_with_headings, with_spinner};

#[derive(Args)]
pub(super) struct Status {
    /// Wait up to this long for all roles to be ready
    #[arg(long, value_name = "DURATION")]
    wait: Option<Period>,
}

impl Status {
    pub(super) async fn run(self, context: &Context) -> Result<ExitCode> {
        let (started, timeout) = (Instant::now(), self.wait.map_or(Some(Duration::ZERO), Period::duration));
        let status = loop {
            let status = context.get::<SystemStatus>("/v1/status").await;
            let is_late = timeout.is_some_and(|timeout| started.elapsed() >= timeout);
            if is_late || status.as_ref().is_ok_and(|status| status.ready) {
                break status?;
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        };
        let rows = status.roles.iter().map(|RoleStatus { role, host, pid, ready, accelerator }| {
            let state = if *ready { "ready" } else { "not ready" };
            cells([
                &RoleInstance { role: *role, host: host.clone() },
                &or_dash(*pid),
                &state,
                &or_dash(accelerator.as_ref()),
            ])
        });
        context
            .output
            .show(&status, |_| table_with_headings(["ROLE", "PID", "STATE", "ACCELERATOR"], rows))?;
        Ok(ExitCode::from(u8::from(!status.ready)))
    }
}

pub(super) fn check_settings(context: &Context, file: Option<&Path>) -> Result<()> {
    let settings = load_settings(file)?;
    for files in settings.edge.certificates.iter().chain(&settings.api.certificate) {
        porthole_runtime::tls::read_certificate(&files.chain, &files.key)?;
    }
    context.output.show(&reload::CheckReport::PASSED, |_| reload::CHECK_PASSED_TEXT)
}

pub(super) async fn move_store(context: &Context, file: &Path) -> Result<()> {
    let (state, settings) = (context.state.clone(), load_settings(Some(file))?);
    let moved = tokio::task::spawn_blocking(move || offline::move_store(&state, &settings));
    let rows = with_spinner("moving the store".into(), moved).await??;
    let text = format!("{rows} rows are moved; now start `porthole up` with these settings");
    context.output.show(&json!({ "rows": rows }), |_| text)
}

pub(super) async fn reload(context: &Context) -> Result<()> {
    let is_local = env_var("PORTHOLE_URL").is_none();
    ensure!(is_local, "a reload works only on the machine itself; unset PORTHOLE_URL there");
    with_spinner("reloading".into(), async { reload::request(&context.state) }).await?;
    let text = "reloaded; the old processes keep serving the connections that were open";
    context.output.show(&json!({ "reloaded": true }), |_| text)
}

/// Prints the key apart from the URL, because a browser would keep a URL with a key in its history.
pub(super) fn dashboard(context: &Context) -> Result<()> {
    let client = context.client()?;
    let (url, key) = client.credentials();
    let login = json!({ "url": format!("{url}/"), "key": key.expose() });
    context.output.show(&login, |_| format!("open {url}/ and sign in with {}", key.expose()))
}

pub(super) async fn down(context: &Context) -> Result<()> {
    daemon::start_logging(Default::default());
    let stopped = offline::down(&context.state).await?;
    context.output.show(&json!({ "stopped": stopped }), |_| format!("sandboxes stopped: {stopped}"))
}
