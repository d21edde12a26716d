//! Finds the ordinary paths that protected files refer to, and that must therefore be protected too: the targets of
//! links, and the hooks and included files that a git config names.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use walkdir::WalkDir;

use super::protection::{Change, Protection, Zone};

/// The keys of a git config whose values are paths of programs or of more settings.
const PATH_KEYS: &str = r"^(core\.(hookspath|fsmonitor)|include\.path|includeif\..*\.path)$";
/// A guest may have nested folders to any depth, which must not use up the host role's descriptors.
const MAX_OPEN_FOLDERS: usize = 16;
/// Nothing deeper can be opened by its path.
const MAX_DEPTH: usize = libc::PATH_MAX as usize / 2;

pub(super) fn protect_all(root: &Path, protection: &mut Protection) {
    // Each is a path to search and, if it is a git config, the work tree that the config is for.
    let mut pending = vec![(root.to_owned(), None)];
    pending.extend(root.ancestors().flat_map(configs_of));
    let mut seen = BTreeSet::new();
    while let Some(reference) = pending.pop() {
        let found = match reference {
            _ if !seen.insert(reference.clone()) => continue,
            (config, Some(work_tree)) => named_in_git_config(&config, work_tree),
            (start, None) => search(root, &start, protection, &mut pending),
        };
        for (path, work_tree) in found {
            for path in [Some(normalise(&path)), path.canonicalize().ok()].into_iter().flatten() {
                if path.strip_prefix(root).is_ok_and(|relative| protection.add(relative.into())) {
                    pending.push((path.clone(), None));
                }
                pending.extend(work_tree.clone().map(|work_tree| (path, Some(work_tree))));
            }
        }
    }
}

/// The configs of the repository whose work tree is `folder`. Those of a linked work tree are elsewhere.
fn configs_of(folder: &Path) -> [Reference; 2] {
    let own = read_git_path(&folder.join(".git"), "gitdir: ").unwrap_or_else(|| folder.join(".git"));
    let common = read_git_path(&own.join("commondir"), "").unwrap_or_else(|| own.clone());
    [common.join("config"), own.join("config.worktree")].map(|config| (config, Some(folder.into())))
}

/// Reads a file in which git names a path after `prefix`, such as `commondir` or a linked work tree's `.git`.
pub fn read_git_path(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = file.is_file().then(|| fs::read_to_string(file).ok())??;
    Some(file.with_file_name("").join(text.strip_prefix(prefix)?.trim_end()))
}

type Reference = (PathBuf, Option<PathBuf>);

/// Returns the targets of the protected links at or below `start`, and adds the git configs there to `configs`.
fn search(
    root: &Path,
    start: &Path,
    protection: &Protection,
    configs: &mut Vec<Reference>,
) -> Vec<Reference> {
    let relative = |path: &Path| path.strip_prefix(root).unwrap_or(path).to_owned();
    let has_settings = |entry: &walkdir::DirEntry| {
        !matches!(protection.zone_of(&relative(entry.path())), Zone::GitData | Zone::Packages)
    };
    let mut targets = Vec::new();
    let entries =
        WalkDir::new(start).follow_root_links(false).max_open(MAX_OPEN_FOLDERS).max_depth(MAX_DEPTH);
    for entry in entries.into_iter().filter_entry(has_settings).flatten() {
        let (path, is_config) =
            (entry.path(), entry.file_name() == "config" || entry.file_name() == "config.worktree");
        let is_protected =
            || !protection.allows(&relative(path), Change::Remove, |path| root.join(path).exists());
        if entry.path_is_symlink() && is_protected() {
            targets.extend(fs::read_link(path).map(|target| (path.with_file_name("").join(target), None)));
        }
        if entry.file_name() == ".git" {
            configs.extend(configs_of(&path.with_file_name("")));
        }
        if is_config && is_protected() {
            let git_folder = path.ancestors().find(|folder| folder.ends_with(".git"));
            configs.push((path.into(), Some(git_folder.unwrap_or(path).with_file_name(""))));
        }
    }
    targets
}

/// Finds nothing if git is not installed, in which case nothing runs hooks either.
fn named_in_git_config(config: &Path, mut work_tree: PathBuf) -> Vec<Reference> {
    let entries = |keys: &str| {
        let mut git = Command::new("git");
        git.args(["config", "--null", "--file"]).arg(config).args(["--get-regexp", keys]).current_dir("/");
        // git would wait for ever on a pipe.
        let output = config
            .is_file()
            .then(|| git.output().ok())
            .flatten()
            .map(|output| output.stdout)
            .unwrap_or_default();
        let entry = |entry: &[u8]| {
            let (key, value) = entry.split_at(entry.iter().position(|byte| *byte == b'\n')?);
            Some((key.starts_with(b"core."), PathBuf::from(OsStr::from_bytes(&value[1..]))))
        };
        Vec::from_iter(output.split(|byte| *byte == 0).filter_map(entry))
    };
    // A submodule's config says where its work tree is.
    if let Some((_, path)) = entries(r"^core\.worktree$").pop() {
        work_tree = config.with_file_name("").join(path);
    }
    let resolve = |(is_program, path)| match is_program {
        true => (work_tree.join(path), None),
        false => (config.with_file_name("").join(path), Some(work_tree.clone())),
    };
    entries(PATH_KEYS).into_iter().filter(|(_, path)| !path.as_os_str().is_empty()).map(resolve).collect()
}

/// Removes `..` without looking at the disk, since the path need not exist yet.
fn normalise(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            normal.pop();
        } else {
            normal.push(component);
        }
    }
    normal
}
