//! `porthole backup`, `restore` and `recovery-key`: encrypted backups of the store.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use clap::{Args, Subcommand};
use http::Method;
use porthole_api::backup_keys::BackupKeys;
use porthole_api::model::{self, BackupQuery, RecoveryKeySet, RestoreQuery};
use serde_json::json;
use tempfile::NamedTempFile;

use super::context::{Context, env_var};
use crate::daemon::offline;
use crate::output::with_spinner;

const MAX_KEY_FILE_BYTES: u64 = 64 << 10;
const AFTER_LOSS: &str = "If the store that made this backup was lost, revoke again what was revoked after the \
    backup, and take the first API key from control/api-key";

#[derive(Args)]
pub(super) struct Backup {
    /// The file to write, encrypted for the recovery key and for this installation. It omits sandboxes' disks and the egress log
    file: PathBuf,
    /// Omit the master key, which decrypts the secrets. You must then keep a copy of control/master-key elsewhere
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
        // Write to a temporary file, so that an existing backup is replaced only by a complete backup.
        let partial =
            NamedTempFile::new_in(std::path::absolute(&file)?.with_file_name("")).with_context(unwritable)?;
        let query = BackupQuery { without_master_key };
        let is_recoverable =
            with_spinner("backing up".into(), client.back_up(&query, partial.as_file())).await?;
        partial.as_file().sync_all().and_then(|()| Ok(partial.persist(&file)?)).with_context(unwritable)?;
        let text = format!("the store is backed up in {}", file.display());
        context.output.show(&json!({ "file": file }), |_| text)?;
        if without_master_key && !context.output.json {
            eprintln!(
                "Keep a copy of control/master-key for this backup: `porthole master-key rotate` replaces it."
            );
        }
        ensure!(
            is_recoverable,
            "there is no recovery key, so this backup is useless if this installation is lost: run `porthole recovery-key new`, and back up again"
        );
        Ok(())
    }
}

#[derive(Args)]
pub(super) struct Restore {
    /// A file written by `porthole backup`
    file: PathBuf,
    /// A file with the key from `porthole recovery-key new`. Needed only if the installation that made the backup is lost
    #[arg(long, value_name = "FILE")]
    recovery_key: Option<PathBuf>,
    /// Delete the sandboxes and snapshots that are not in the backup, with their disks
    #[arg(long)]
    delete_newer: bool,
}

impl Restore {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let Self { file, recovery_key, delete_newer } = self;
        let keys = recovery_key.as_deref().map(read_keys).transpose()?.unwrap_or_default();
        ensure!(context.tenant.is_none(), "a backup covers all tenants together, so do not name a tenant");
        ensure!(!file.is_dir(), "{} is a folder", file.display());
        let (backup, client) =
            (File::open(&file).with_context(|| format!("cannot read {}", file.display()))?, context.client());
        if env_var("PORTHOLE_URL").is_none()
            && offline::restore_if_down(&context.state, &backup, &keys, delete_newer)?
        {
            let text = format!("restored; now start `porthole up`\n{AFTER_LOSS}");
            return context.output.show(&json!({ "file": file }), |_| text);
        }
        let (client, query, keys) = (client?, RestoreQuery { delete_newer }, keys.join(" "));
        let restored = with_spinner("restoring".into(), client.restore(&query, backup, &keys)).await?;
        context.output.confirm(&restored, |restored| {
            format!("restored, with {} sandboxes\n{AFTER_LOSS}", restored.sandboxes)
        })
    }
}

#[derive(Subcommand)]
pub(super) enum RecoveryKey {
    /// Create a recovery key for future backups, and print its private key. The key is shown only once
    New,
    /// Print the recovery key's public key. Exits with 1 if there is no recovery key
    Show,
}

impl RecoveryKey {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, path) = (context.client()?, "/v1/recovery-key");
        if let Self::Show = self {
            let key: model::RecoveryKey = client.call(Method::GET, path).await?;
            return context.output.show(&key, |key| key.public_key.clone());
        }
        // The key is written out before it takes effect, or a failed write would make later backups unreadable.
        let keys = BackupKeys::generate();
        let (key, public_key) = (keys.join(""), keys.recipient()?.to_string());
        let line = match context.output.json {
            true => json!({ "key": key.expose(), "public_key": public_key }).to_string(),
            false => key.expose().into(),
        };
        print_durably(&line).context("cannot write the new key, so the recovery key is unchanged")?;
        let set: RecoveryKeySet = client
            .send(Method::PUT, path, &model::RecoveryKey { public_key })
            .await
            .context("the key that was printed may not be in use: keep your previous key, and try again")?;
        if !context.output.json {
            let advice = " Keep the previous key too, for the backups that were made with it.";
            let earlier = if set.replaced { advice } else { "" };
            eprintln!(
                "Store this key away from this machine: it is not shown again. Then make a new backup.{earlier}"
            );
        }
        Ok(())
    }
}

/// Unlike other output, fails on a closed pipe, and flushes a file to disk.
fn print_durably(line: &str) -> io::Result<()> {
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    stdout.write_all(format!("{line}\n").as_bytes())?;
    if stdout.metadata()?.is_file() { stdout.sync_all() } else { Ok(()) }
}

fn read_keys(path: &Path) -> Result<BackupKeys> {
    let read = || {
        let mut saved = Vec::new();
        File::open(path)?.take(MAX_KEY_FILE_BYTES + 1).read_to_end(&mut saved)?;
        ensure!(saved.len() as u64 <= MAX_KEY_FILE_BYTES, "it has more than {MAX_KEY_FILE_BYTES} bytes");
        BackupKeys::from_saved(&saved)
    };
    // If the user passed the key itself instead of a path, do not repeat the key in an error, which may be logged.
    let name = path.display().to_string();
    let is_key = BackupKeys::from_saved(name.as_bytes()).is_ok();
    ensure!(!is_key, "--recovery-key takes a file that holds the key");
    read().with_context(|| format!("cannot use the recovery key {name}"))
}
