//! `porthole helper` and `hook-secret`: what a platform needs to run `external` sandboxes.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context as _, Result};
use porthole_api::model::HookSecret;
use serde_json::json;

use super::context::Context;

pub(super) fn write_helper(context: &Context, file: &Path) -> Result<()> {
    fs::write(file, porthole_vmm_agent::HELPER)
        .and_then(|()| fs::set_permissions(file, Permissions::from_mode(0o755)))
        .with_context(|| format!("cannot write {}", file.display()))?;
    let advice =
        "have the guest run it at boot with the argument `serve`, and create the sandbox with --helper";
    context.output.show(&json!({ "file": file }), |_| format!("{} is written: {advice}", file.display()))
}

pub(super) async fn hook_secret(context: &Context) -> Result<()> {
    let response: HookSecret = context.get("/v1/hook-secret").await?;
    context.output.show(&response, |_| &response.secret)
}
