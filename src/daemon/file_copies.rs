//! Copies of the operator's certificates and key sets, for the edge. The edge rereads these files when they change,
//! but runs without permission to read the originals, so the supervisor keeps copies that only the edge can read.

use std::fs::{self, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use porthole_config::settings::Settings;
use porthole_runtime::{StateDir, users};
use porthole_wire::Role;
use serde::{Deserialize, Serialize};

const PREFIX: &str = "copy-";
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub(super) struct FileCopies {
    /// Pairs of an original's path and its copy's path.
    files: Vec<(PathBuf, PathBuf)>,
    #[serde(rename = "edge")]
    edge_gid: u32,
}

impl FileCopies {
    /// Copies the files, and rewrites `settings` to name the copies.
    pub(super) fn create(state: &StateDir, settings: &mut Settings) -> Result<Self> {
        let mut copies =
            Self { files: Vec::new(), edge_gid: users::role_uid(Role::Edge, settings.host.first_uid) };
        for path in settings.edge.watched_files() {
            // The name includes a hash of the whole path, so that a reload that fails cannot overwrite a copy in use.
            let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&path);
            let name = format!("{PREFIX}{hash:016x}-of-{}", path.file_name().unwrap_or_default().display());
            let copy = state.root().join(StateDir::SOCKETS).join(name);
            copies.files.push((std::mem::replace(path, copy.clone()), copy));
        }
        copies.files.iter().try_for_each(|file| copies.refresh(file))?;
        Ok(copies)
    }

    /// Deletes the copies that the settings do not name, since they may be private keys.
    pub(super) fn remove_unused(&self) {
        let names =
            fs::read_dir(StateDir::SOCKETS).into_iter().flatten().flatten().map(|file| file.file_name());
        for name in names.filter(|name| name.to_string_lossy().starts_with(PREFIX)) {
            if !self.files.iter().any(|(_, copy)| copy.ends_with(&name)) {
                let _ = fs::remove_file(Path::new(StateDir::SOCKETS).join(name));
            }
        }
    }

    pub(super) async fn refresh_periodically(&self) -> ! {
        let mut was_failing = false;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let failures: Vec<_> = self.files.iter().filter_map(|file| self.refresh(file).err()).collect();
            for error in failures.iter().filter(|_| !was_failing) {
                tracing::warn!("{error:#}; the edge keeps using its current copy");
            }
            was_failing = !failures.is_empty();
        }
    }

    fn refresh(&self, (original, copy): &(PathBuf, PathBuf)) -> Result<()> {
        let contents = fs::read(original).with_context(|| format!("cannot read {}", original.display()))?;
        let edge_can_read = fs::metadata(copy).is_ok_and(|copy| copy.gid() == self.edge_gid);
        if !edge_can_read || fs::read(copy).ok().as_ref() != Some(&contents) {
            let temporary = copy.with_added_extension("draft");
            fs::write(&temporary, contents)?;
            chown(&temporary, None, Some(self.edge_gid))?;
            fs::set_permissions(&temporary, Permissions::from_mode(0o640))?;
            fs::rename(temporary, copy)?;
        }
        Ok(())
    }
}
