//! Decides which paths of a protected mount a guest cannot change: those that the host's tools run or obey unasked.
//!
//! The rules go by name at any depth, and so also cover what does not exist yet.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// The file in which a repository proposes a policy to `porthole run`.
pub const POLICY_FILE: &str = ".porthole.toml";

/// Files and folders of settings, in lower case.
const SETTINGS: &[&str] = &[
    // Shells
    ".direnv",
    ".envrc",
    ".mise.local.toml",
    ".mise.toml",
    "mise.local.toml",
    "mise.toml",
    // Hook managers, and other version control systems
    ".githooks",
    ".hg",
    ".husky",
    ".jj",
    ".lefthook",
    ".lefthook-local.yml",
    ".lefthook.yml",
    ".pre-commit-config.yaml",
    "lefthook-local.yml",
    "lefthook.yaml",
    "lefthook.yml",
    // Editors
    ".devcontainer",
    ".devcontainer.json",
    ".dir-locals.el",
    ".exrc",
    ".helix",
    ".idea",
    ".lazy.lua",
    ".nvim.lua",
    ".nvimrc",
    ".vimrc",
    ".vscode",
    ".zed",
    // Agents
    ".aider.conf.yml",
    ".claude",
    ".claude.json",
    ".codex",
    ".continue",
    ".cursor",
    ".gemini",
    ".mcp.json",
    ".opencode",
    ".windsurf",
    "opencode.json",
    "opencode.jsonc",
    POLICY_FILE,
];
const SETTINGS_SUFFIX: &str = ".code-workspace";
/// Published packages often include their authors' settings, which no tool reads there.
const PACKAGE_FOLDERS: [&str; 2] = ["node_modules", "site-packages"];
/// What git obeys in a repository's folder. `commondir` redirects to another such folder, and the host's git renames a
/// lock file to become the config.
const GIT_SETTINGS: [&str; 6] =
    ["commondir", "config", "config.lock", "config.worktree", "config.worktree.lock", "hooks"];
/// git takes a folder for a repository only if it has one of these.
const REPOSITORY_MARKERS: [&str; 2] = ["commondir", "objects"];
/// In these, `config` or `hooks` is the name of a branch.
const GIT_DATA: [&str; 3] = ["logs", "objects", "refs"];

pub(super) struct Protection {
    root: Zone,
    /// Ordinary paths that protected files refer to.
    referenced: BTreeSet<PathBuf>,
}

/// The part of a folder that a path is in. Each has its own rules.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Zone {
    Ordinary,
    Packages,
    /// Directly in `.git`.
    GitTop,
    GitData,
    /// Elsewhere in `.git`, where submodules and worktrees have their own repositories.
    GitOther,
    Protected,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Change {
    /// Of an existing file's contents, mode or times.
    Modify,
    CreateFolder,
    CreateFile,
    /// Creating a symbolic link, or renaming something to this path.
    Replace,
    /// Deleting, renaming from this path, or making a hard link to it.
    Remove,
}

impl Protection {
    pub(super) fn new(root: &Path) -> Self {
        let is_git = root.file_name().is_some_and(|name| name == ".git");
        Self { root: if is_git { Zone::GitTop } else { Zone::Ordinary }, referenced: BTreeSet::new() }
    }

    /// Returns whether the path is new.
    pub(super) fn add(&mut self, path: PathBuf) -> bool {
        self.referenced.insert(path)
    }

    /// `path` is relative to the root. `exists` tells whether such a path exists.
    pub(super) fn allows(&self, path: &Path, change: Change, exists: impl Fn(&Path) -> bool) -> bool {
        let name = path.file_name().unwrap_or_default();
        let parent = self.zone_of(path.parent().unwrap_or(path));
        let is_in_bare_repository = |path: &Path| {
            path.file_name().is_some_and(|name| is_one_of(name, &GIT_SETTINGS))
                && exists(&path.with_file_name("HEAD"))
        };
        let is_in_work_tree = matches!(parent, Zone::Ordinary | Zone::Packages);
        let leads_to_referenced = || self.referenced.iter().any(|referenced| referenced.starts_with(path));

        let is_protected = self.zone_of(path) == Zone::Protected
            || is_one_of(name, &[".git"])
            || self.referenced.iter().any(|referenced| path.starts_with(referenced))
            || (is_in_work_tree && path.ancestors().any(is_in_bare_repository));
        // git takes any folder that has a HEAD for a repository, and obeys the `config` beside it. Removing a
        // HEAD would end that config's protection.
        let makes_repository = is_in_work_tree && name == "HEAD";
        !is_protected
            && match change {
                Change::Modify => true,
                Change::CreateFolder | Change::CreateFile => !makes_repository,
                Change::Replace | Change::Remove => !makes_repository && !leads_to_referenced(),
            }
    }

    /// A link in `.git` could stand in for a submodule's repository.
    pub(super) fn allows_link_at(&self, path: &Path) -> bool {
        matches!(self.zone_of(path), Zone::Ordinary | Zone::Packages)
    }

    /// The zone of what is in the folder at `path`.
    pub(super) fn zone_of(&self, path: &Path) -> Zone {
        path.iter().fold(self.root, |zone, name| match zone {
            Zone::Protected => zone,
            Zone::Ordinary | Zone::Packages if is_one_of(name, &[".git"]) => Zone::GitTop,
            Zone::Ordinary if is_setting(name) => Zone::Protected,
            Zone::Ordinary if is_one_of(name, &PACKAGE_FOLDERS) => Zone::Packages,
            Zone::GitTop if is_one_of(name, &GIT_DATA) => Zone::GitData,
            Zone::GitTop | Zone::GitOther if is_one_of(name, &GIT_SETTINGS) => Zone::Protected,
            Zone::GitTop => Zone::GitOther,
            Zone::GitData if is_one_of(name, &REPOSITORY_MARKERS) => Zone::Protected,
            Zone::Ordinary | Zone::Packages | Zone::GitData | Zone::GitOther => zone,
        })
    }
}

fn is_setting(name: &OsStr) -> bool {
    is_one_of(name, SETTINGS)
        || name.to_ascii_lowercase().as_encoded_bytes().ends_with(SETTINGS_SUFFIX.as_bytes())
}

/// Ignores case, as some file systems do.
fn is_one_of(name: &OsStr, names: &[&str]) -> bool {
    names.iter().any(|known| name.eq_ignore_ascii_case(known))
}

#[cfg(test)]
mod tests {
    use super::Change::*;
    use super::*;

    #[test]
    fn what_the_host_obeys_is_protected_and_ordinary_work_is_not() {
        let mut protection = Protection::new(Path::new("/home/me/project"));
        protection.add("scripts/hooks".into());
        let allows = |path: &str, change| {
            protection.allows(Path::new(path), change, |path| path == Path::new("bare/HEAD"))
        };
        for (path, change) in [
            (".git", Remove),
            (".git/config", Replace),
            (".git/config.lock", Modify),
            (".git/commondir", CreateFile),
            (".git/objects/planted/objects", CreateFolder),
            (".git/logs/commondir", CreateFile),
            ("bare/HEAD", Remove),
            ("bare/config.lock", Remove),
            (".git/hooks/pre-commit", CreateFile),
            (".git/modules/refs/config", Modify),
            (".git/worktrees/a/config.worktree", CreateFile),
            ("deep/down/.git", CreateFolder),
            ("deep/.GIT/Config", Modify),
            ("node_modules/a/.git", CreateFile),
            ("new/HEAD", CreateFile),
            ("bare/hooks/update", CreateFile),
            ("a/.envrc", CreateFile),
            (".vscode/tasks.json", Modify),
            ("a.code-workspace", Replace),
            (".claude/settings.local.json", CreateFile),
            ("scripts/hooks/pre-push", Modify),
            ("scripts", Remove),
        ] {
            assert!(!allows(path, change), "{path}");
        }
        for (path, change) in [
            ("src/config", CreateFolder),
            ("hooks/use-thing.ts", Replace),
            ("CLAUDE.md", Modify),
            (".gitignore", Modify),
            (".git/HEAD", Replace),
            (".git/index.lock", Remove),
            (".git/refs/heads/config", Replace),
            (".git/logs/refs/heads/hooks/a", CreateFile),
            ("node_modules/a/.vscode/settings.json", CreateFile),
            ("scripts/build.sh", Remove),
        ] {
            assert!(allows(path, change), "{path}");
        }
    }
}
