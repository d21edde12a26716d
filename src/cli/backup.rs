//! `porthole backup` and `restore`

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use porthole_control::model::{BackupQuery, RestoreQuery};
use serde_json::json;
use tempfile::NamedTempFile;

use super::output::waiting;
use super::{Context, variable};
use crate::daemon;

#[derive(Args)]
pub(super) struct Backup {
    /// It holds every secret, so only its owner may read it. Sandboxes' disks and the log are not in it
    file: PathBuf,
    /// Leave out the key that opens the secrets, and keep control/master-key elsewhere
    #[arg(long)]
    without_master_key: bool,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

impl Backup {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let Self { file, without_master_key, force } = self;
        ensure!(force || !file.exists(), "{} exists; --force replaces it", file.display());
        let (client, unwritable) = (context.client()?, || format!("cannot write {}", file.display()));
        // An earlier backup of that name stays until this one is whole.
        let draft =
            NamedTempFile::new_in(std::path::absolute(&file)?.with_file_name("")).with_context(unwritable)?;
        waiting("backing up".into(), client.back_up(&BackupQuery { without_master_key }, draft.as_file()))
            .await?;
        draft.as_file().sync_all().and_then(|()| Ok(draft.persist(&file)?)).with_context(unwritable)?;
        context
            .output
            .show(&json!({ "file": file }), |_| format!("the store is backed up in {}", file.display()))
    }
}

#[derive(Args)]
pub(super) struct Restore {
    /// What `porthole backup` wrote
    file: PathBuf,
    /// Delete the sandboxes and snapshots that the backup lacks, with their disks
    #[arg(long)]
    delete_newer: bool,
}

impl Restore {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let Self { file, delete_newer } = self;
        ensure!(context.tenant.is_none(), "a backup is of all tenants together, so name none");
        ensure!(!file.is_dir(), "{} is a folder", file.display());
        let (backup, client) =
            (File::open(&file).with_context(|| format!("cannot read {}", file.display()))?, context.client());
        if variable("PORTHOLE_URL").is_none()
            && daemon::restore_if_down(&context.state, &backup, delete_newer)?
        {
            return context.output.show(&json!({ "file": file }), |_| "restored; now start `porthole up`. If the store had been lost, revoke again what was revoked after this backup");
        }
        let restored =
            waiting("restoring".into(), client?.restore(&RestoreQuery { delete_newer }, backup)).await?;
        context
            .output
            .confirm(&restored, |restored| format!("restored, with {} sandboxes", restored.sandboxes))
    }
}
