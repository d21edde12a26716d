//! The two files that the gateway keeps for each sandbox: its synthetic addresses and its budgets.

use std::fs;
use std::path::PathBuf;

use porthole_config::SandboxId;
use porthole_runtime::write_atomically;
use porthole_wire::migration::GatewayState;

/// The subfolder for the files of cold sandboxes.
const COLD_FOLDER: &str = "shelf";
/// The extensions of the synthetic address file and of the budget file.
const EXTENSIONS: [&str; 2] = ["stand-ins", "budgets"];

pub(super) struct StateFiles {
    folder: PathBuf,
}

impl StateFiles {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// The synthetic address file and the budget file of a sandbox that is not cold.
    pub(super) fn paths(&self, id: &SandboxId) -> [PathBuf; 2] {
        EXTENSIONS.map(|extension| self.folder.join(format!("{id}.{extension}")))
    }

    /// The sandbox of each file outside the cold folder.
    pub(super) fn ids(&self) -> impl Iterator<Item = SandboxId> {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        files.filter_map(|file| file.path().file_stem()?.to_str()?.parse().ok())
    }

    pub(super) fn move_to_cold(&self, id: &SandboxId) {
        let _ = fs::create_dir(self.folder.join(COLD_FOLDER));
        self.paths(id).iter().zip(self.cold_paths(id)).for_each(|(file, cold)| drop(fs::rename(file, cold)));
    }

    pub(super) fn move_from_cold(&self, id: &SandboxId) {
        self.paths(id).iter().zip(self.cold_paths(id)).for_each(|(file, cold)| drop(fs::rename(cold, file)));
    }

    pub(super) fn delete_cold(&self, id: &SandboxId) {
        self.cold_paths(id).iter().for_each(|cold| drop(fs::remove_file(cold)));
    }

    /// A snapshot or fork copies the guest's memory, and with it any synthetic addresses that the guest has cached.
    pub(super) fn inherit_address_map(&self, child: &SandboxId, parent: &SandboxId) {
        let [[source, _], [target, _]] = [parent, child].map(|id| self.paths(id));
        if let (false, Ok(names)) = (target.exists(), fs::read(source))
            && let Err(error) = write_atomically(&target, &names)
        {
            tracing::warn!(%error, "cannot copy a sandbox's synthetic addresses");
        }
    }

    /// Reads the files for a migration.
    pub(super) fn export(&self, id: &SandboxId) -> GatewayState {
        let [synthetic_addresses, budgets] =
            self.paths(id).map(|file| fs::read_to_string(file).unwrap_or_default());
        GatewayState { synthetic_addresses, budgets }
    }

    /// Writes the files of a migrated sandbox, unless the local files are newer. The longer address file is the
    /// newer, since addresses are only appended. A local budget file is always newer.
    pub(super) fn import(&self, id: &SandboxId, imported: &GatewayState) {
        let (local, [synthetic_addresses, budgets]) = (self.export(id), self.paths(id));
        let write = |file, text: &str| {
            write_atomically(file, text.as_bytes()).unwrap_or_else(
                |error| tracing::warn!(%error, "cannot save a migrated sandbox's gateway state"),
            );
        };
        if local.synthetic_addresses.len() < imported.synthetic_addresses.len() {
            write(&synthetic_addresses, &imported.synthetic_addresses);
        }
        if local.budgets.is_empty() {
            write(&budgets, &imported.budgets);
        }
    }

    fn cold_paths(&self, id: &SandboxId) -> [PathBuf; 2] {
        EXTENSIONS.map(|extension| self.folder.join(COLD_FOLDER).join(format!("{id}.{extension}")))
    }
}
