//! `porthole backup`, `restore` and `recovery-key`

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use clap::{Args, Subcommand};
use http::Method;
use porthole_api::backup_keys::BackupKeys;
use porthole_api::model;
use porthole_api::model::{BackupQuery, NewRecoveryKey, RestoreQuery};
use serde_json::json;
use tempfile::NamedTempFile;

use super::output::waiting;
use super::{Context, variable};
use crate::daemon;

const MAX_KEY_FILE_BYTES: u64 = 64 << 10;

#[derive(Args)]
pub(super) struct Backup {
    /// It is encrypted to the recovery key and to this installation. Sandboxes' disks and the log are not in it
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
        let query = BackupQuery { without_master_key };
        let is_recoverable = waiting("backing up".into(), client.back_up(&query, draft.as_file())).await?;
        draft.as_file().sync_all().and_then(|()| Ok(draft.persist(&file)?)).with_context(unwritable)?;
        context
            .output
            .show(&json!({ "file": file }), |_| format!("the store is backed up in {}", file.display()))?;
        ensure!(
            is_recoverable,
            "there is no recovery key, so this backup is of no use if this installation is lost: run `porthole recovery-key new`, and back up again"
        );
        Ok(())
    }
}

#[derive(Args)]
pub(super) struct Restore {
    /// What `porthole backup` wrote
    file: PathBuf,
    /// What `porthole recovery-key new` printed; needed only where the installation that made the backup is lost
    #[arg(long, value_name = "FILE")]
    recovery_key: Option<PathBuf>,
    /// Delete the sandboxes and snapshots that the backup lacks, with their disks
    #[arg(long)]
    delete_newer: bool,
}

impl Restore {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let Self { file, recovery_key, delete_newer } = self;
        let keys = recovery_key.as_deref().map(read_keys).transpose()?.unwrap_or_default();
        ensure!(context.tenant.is_none(), "a backup is of all tenants together, so name none");
        ensure!(!file.is_dir(), "{} is a folder", file.display());
        let (backup, client) =
            (File::open(&file).with_context(|| format!("cannot read {}", file.display()))?, context.client());
        if variable("PORTHOLE_URL").is_none()
            && daemon::restore_if_down(&context.state, &backup, &keys, delete_newer)?
        {
            return context.output.show(&json!({ "file": file }), |_| "restored; now start `porthole up`. If the store had been lost, revoke again what was revoked after this backup");
        }
        let restored = waiting(
            "restoring".into(),
            client?.restore(&RestoreQuery { delete_newer }, backup, &keys.join(" ")),
        )
        .await?;
        context
            .output
            .confirm(&restored, |restored| format!("restored, with {} sandboxes", restored.sandboxes))
    }
}

#[derive(Subcommand)]
pub(super) enum RecoveryKey {
    /// Encrypt backups to a new key from now on, and print its secret half, this once
    New,
    /// Print the public half; exits 1 if there is no recovery key
    Show,
}

impl RecoveryKey {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, path) = (context.client()?, "/v1/recovery-key");
        if let Self::Show = self {
            let key: model::RecoveryKey = client.call(Method::GET, path).await?;
            return context.output.show(&key, |key| key.public_key.clone());
        }
        let new: NewRecoveryKey = client.call(Method::POST, path).await?;
        context.output.show(&new, |new| new.key.expose().to_owned())?;
        if !context.output.json {
            let earlier =
                if new.replaced { " Keep the former key too, for the backups of its time." } else { "" };
            eprintln!(
                "Keep this key away from this machine: it is not shown again. Then make a new backup.{earlier}"
            );
        }
        Ok(())
    }
}

fn read_keys(path: &Path) -> Result<BackupKeys> {
    let read = || {
        let mut saved = Vec::new();
        File::open(path)?.take(MAX_KEY_FILE_BYTES + 1).read_to_end(&mut saved)?;
        ensure!(saved.len() as u64 <= MAX_KEY_FILE_BYTES, "it has more than {MAX_KEY_FILE_BYTES} bytes");
        BackupKeys::from_saved(&saved)
    };
    // Somebody may have given the key in place of its file, and it must not get into a log.
    let name = path.display().to_string();
    ensure!(
        BackupKeys::from_saved(name.as_bytes()).is_err(),
        "--recovery-key takes a file that holds the key"
    );
    read().with_context(|| format!("cannot use the recovery key {name}"))
}
