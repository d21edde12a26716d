//! The folder that a run works in, and what git needs in order to work there.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use porthole_config::sandbox::{Access, Mount};
use porthole_vmm_agent::file_server::read_git_path;

use super::report::notice;

/// Where the folder is in the guest, if its own path is taken there.
const FALLBACK: &str = "/workspace";
/// As many as Linux follows in one path.
const MAX_LINKS: usize = 40;

pub(super) struct Workspace {
    pub(super) folder: PathBuf,
    /// The same path where possible, since virtual environments and build tools store absolute paths.
    pub(super) guest_folder: PathBuf,
    pub(super) mounts: Vec<Mount>,
}

impl Workspace {
    pub(super) fn current() -> Result<Self> {
        let folder =
            std::env::current_dir().and_then(fs::canonicalize).context("cannot find the working folder")?;
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        ensure!(
            folder.parent().is_some() && home.is_none_or(|home| !home.starts_with(&folder)),
            "the sandbox would get all of {folder:?}, with your keys and shell settings; go to a project's folder first"
        );
        ensure!(
            folder.to_str().is_some_and(|path| !path.contains(':')),
            "{folder:?} cannot be mounted: its path has a colon, or is not UTF-8"
        );

        let protected = |host: &Path, guest: &Path| Mount {
            host: host.into(),
            guest: guest.into(),
            access: Access::Protected,
        };
        let mut own = protected(&folder, &folder);
        if !own.fits_any_guest() {
            own.guest = FALLBACK.into();
        }
        let repository =
            main_repository(&folder).map(|path| protected(&path, &path)).filter(Mount::fits_any_guest);
        if let Some(top) =
            folder.ancestors().find(|above| above.join(".git").exists()).filter(|top| *top != folder)
        {
            notice(format!(
                "the sandbox has only this folder, so git will not work there; for git, start in {top:?}"
            ));
        }
        Ok(Self {
            folder,
            guest_folder: own.guest.clone(),
            mounts: [own].into_iter().chain(repository).collect(),
        })
    }

    /// Whether resolving `path` looks at anything that a guest can write.
    pub(super) fn is_on_the_way_to(&self, path: &Path) -> bool {
        let mut pending = vec![path.to_owned()];
        for _ in 0..MAX_LINKS {
            let Some(path) = pending.pop() else { return false };
            for step in path.ancestors() {
                let Some(Ok(parent)) = step.parent().map(fs::canonicalize) else { continue };
                if self.mounts.iter().any(|mount| parent.starts_with(&mount.host)) {
                    return true;
                }
                pending.extend(fs::read_link(step).map(|target| parent.join(target)));
            }
        }
        true
    }

    /// The guest's git config. It has the user's name and address, and nothing else of the user's.
    pub(super) fn git_config(&self) -> String {
        let own = |key: &str, default: &str| {
            let git = Command::new("git").args(["config", "--get", key]).stderr(Stdio::null()).output();
            let value = String::from_utf8_lossy(&git.map(|git| git.stdout).unwrap_or_default())
                .replace(char::is_control, "");
            Some(value)
                .filter(|value| !value.is_empty())
                .unwrap_or(default.into())
                .replace('\\', r"\\")
                .replace('"', "\\\"")
        };
        let (name, email) =
            (own("user.name", "Porthole sandbox"), own("user.email", "sandbox@porthole.invalid"));
        // The index has the host's inode numbers and owners. If git compared them, it would read every file again.
        format!(
            "[user]\nname = \"{name}\"\nemail = \"{email}\"\n[core]\ncheckStat = minimal\n[safe]\ndirectory = *\n"
        )
    }
}

/// The `.git` folder of the repository of which `folder` is a linked work tree. The folder's `.git` file is
/// untrusted, so the repository must point back at it.
fn main_repository(folder: &Path) -> Option<PathBuf> {
    let follow = |file: PathBuf, prefix: &str| read_git_path(&file, prefix)?.canonicalize().ok();
    let own = follow(folder.join(".git"), "gitdir: ")?;
    let repository = own.parent().filter(|parent| parent.ends_with(".git/worktrees"))?.parent()?;
    (follow(own.join("gitdir"), "")? == folder.join(".git") && !repository.starts_with(folder))
        .then(|| repository.into())
}
