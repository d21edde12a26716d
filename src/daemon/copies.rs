//! The edge reads certificates and key sets again when they change, but has no right to the operator's
//! files. The supervisor keeps copies of them that only the edge can read.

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
const POLL: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub(super) struct Copies {
    /// Each original, with its copy.
    files: Vec<(PathBuf, PathBuf)>,
    edge: u32,
}

impl Copies {
    /// Points `settings` at the copies.
    pub(super) fn make(state: &StateDir, settings: &mut Settings) -> Result<Self> {
        let mut copies =
            Self { files: Vec::new(), edge: users::role_uid(Role::Edge, settings.host.first_uid) };
        for path in settings.edge.watched_files() {
            // Named after the whole path, so that settings which are then refused overwrite nothing in use.
            let mark = BuildHasherDefault::<DefaultHasher>::new().hash_one(&path);
            let name = format!("{PREFIX}{mark:016x}-of-{}", path.file_name().unwrap_or_default().display());
            let copy = state.root().join(StateDir::SOCKETS).join(name);
            copies.files.push((std::mem::replace(path, copy.clone()), copy));
        }
        copies.files.iter().try_for_each(|file| copies.refresh(file))?;
        Ok(copies)
    }

    /// They may be private keys that the settings no longer name.
    pub(super) fn remove_others(&self) {
        let names =
            fs::read_dir(StateDir::SOCKETS).into_iter().flatten().flatten().map(|file| file.file_name());
        for name in names.filter(|name| name.to_string_lossy().starts_with(PREFIX)) {
            if !self.files.iter().any(|(_, copy)| copy.ends_with(&name)) {
                let _ = fs::remove_file(Path::new(StateDir::SOCKETS).join(name));
            }
        }
    }

    pub(super) async fn keep_current(&self) -> ! {
        let mut was_failing = false;
        loop {
            tokio::time::sleep(POLL).await;
            let failures: Vec<_> = self.files.iter().filter_map(|file| self.refresh(file).err()).collect();
            for error in failures.iter().filter(|_| !was_failing) {
                tracing::warn!("{error:#}; the edge keeps what it has");
            }
            was_failing = !failures.is_empty();
        }
    }

    fn refresh(&self, (original, copy): &(PathBuf, PathBuf)) -> Result<()> {
        let contents = fs::read(original).with_context(|| format!("cannot read {}", original.display()))?;
        let is_the_edges = fs::metadata(copy).is_ok_and(|copy| copy.gid() == self.edge);
        if !is_the_edges || fs::read(copy).ok().as_ref() != Some(&contents) {
            let draft = copy.with_added_extension("draft");
            fs::write(&draft, contents)?;
            chown(&draft, None, Some(self.edge))?;
            fs::set_permissions(&draft, Permissions::from_mode(0o640))?;
            fs::rename(draft, copy)?;
        }
        Ok(())
    }
}
