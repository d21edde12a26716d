//! Finds the caller's installed tools, to mount them read-only.
//!
//! Tools keep credentials beside their programs, as in ~/.cargo and ~/.local/share, so only the folders of programs and
//! libraries are mounted, and never their parents.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use porthole_config::sandbox::{Access, Driver, Mount, SYSTEM_ETC, SYSTEM_FOLDERS};
use rustix::fs::Access as Permission;

use super::workspace::Workspace;

/// What the programs in `PREFIX/bin` need from `PREFIX`.
const BESIDE_BIN: [&str; 6] = ["include", "lib", "lib64", "libexec", "pyvenv.cfg", "share"];
/// Version managers, whose shims need their whole folder: (the variable that names it, its default place in the home).
const MANAGERS: [(&str, &str); 7] = [
    ("ASDF_DATA_DIR", ".asdf"),
    ("MISE_DATA_DIR", ".local/share/mise"),
    ("PYENV_ROOT", ".pyenv"),
    ("RBENV_ROOT", ".rbenv"),
    ("RUSTUP_HOME", ".rustup"),
    ("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python"),
    ("VOLTA_HOME", ".volta"),
];
/// WSL adds dozens of Windows folders to the PATH.
const WINDOWS_DRIVE: &str = "/mnt/c";
const MAX_FOLDERS: usize = 96;

#[derive(Default)]
pub(super) struct Tools {
    pub(super) mounts: Vec<Mount>,
    pub(super) env: Vec<(&'static str, String)>,
}

impl Tools {
    pub(super) fn of_caller(program: &str, workspace: &Workspace, driver: Driver) -> Self {
        let home = env::home_dir().and_then(|home| home.canonicalize().ok()).unwrap_or_default();
        // An earlier guest could have pointed a link in the workspace at any of the user's folders.
        let is_trusted = |path: &PathBuf| !workspace.is_on_the_way_to(path);
        let entries = env::var_os("PATH").unwrap_or_default();
        let entries = env::split_paths(&entries).filter(|folder| folder.is_absolute());
        let entries = Vec::from_iter(entries.filter(|folder| !folder.starts_with(WINDOWS_DRIVE)));
        let path =
            Vec::from_iter(entries.iter().filter(|folder| is_trusted(folder)).flat_map(fs::canonicalize));
        let mut env = Vec::from_iter(
            env::join_paths(entries.iter().flat_map(fs::canonicalize))
                .ok()
                .and_then(|path| Some(("PATH", path.into_string().ok()?))),
        );

        // The program comes first, so that it is among the folders that fit.
        let own = if program.contains('/') {
            vec![workspace.folder.join(program)]
        } else {
            Vec::from_iter(path.iter().map(|folder| folder.join(program)))
        };
        let mut wanted = Vec::from_iter(
            own.into_iter().filter(is_trusted).flat_map(|program| needed_by_program(&program, &home)),
        );
        for (variable, default) in MANAGERS {
            let folder = env::var_os(variable).map_or_else(|| home.join(default), PathBuf::from);
            if let Some(Ok(folder)) = Some(folder).filter(is_trusted).map(fs::canonicalize) {
                env.push((variable, folder.display().to_string()));
                wanted.push(folder);
            }
        }
        wanted.extend(path.iter().flat_map(|folder| needed_by_folder(folder, &home)));
        let entries = path
            .iter()
            .filter(|folder| !is_system(folder) || folder.starts_with("/usr/local"))
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        wanted.extend(
            entries
                .map(|entry| entry.path())
                .filter(|entry| entry.is_symlink() && is_trusted(entry))
                .flat_map(|link| needed_by_program(&link, &home)),
        );

        let overlaps_workspace = |tool: &Path| {
            workspace.mounts.iter().any(|own| {
                tool.starts_with(&own.guest) || own.host.starts_with(tool) || own.guest.starts_with(tool)
            })
        };
        wanted.retain(|tool| {
            !is_system(tool)
                && !home.starts_with(tool)
                && !overlaps_workspace(tool)
                && is_trusted(tool)
                && read_only(tool).is_some_and(|mount| mount.fits_any_guest())
        });
        let mut seen = BTreeSet::new();
        let outermost = wanted.iter().filter(|tool| {
            !wanted.iter().any(|other| other != *tool && tool.starts_with(other)) && seen.insert(*tool)
        });
        let mut mounts = Vec::from_iter(outermost.filter_map(|tool| read_only(tool)).take(MAX_FOLDERS));
        // A process sandbox has these anyway.
        if driver.runs_vm() {
            mounts.extend(system_paths().filter_map(|path| read_only(&path)));
        }
        Self { mounts, env }
    }
}

fn needed_by_folder(folder: &Path, home: &Path) -> Vec<PathBuf> {
    let beside: &[&str] = match folder.parent() {
        _ if folder.ends_with("node_modules/.bin") => return Vec::from_iter(folder.parent().map(Into::into)),
        _ if !folder.ends_with("bin") => &[],
        Some(prefix) if prefix == home => &[],
        Some(prefix) if prefix.ends_with(".local") => &["lib"],
        _ => &BESIDE_BIN,
    };
    beside.iter().map(|name| folder.with_file_name(name)).chain([folder.into()]).collect()
}

/// Follows links, as package managers install them.
fn needed_by_program(program: &Path, home: &Path) -> Vec<PathBuf> {
    let is_program = |file: &PathBuf| file.is_file() && rustix::fs::access(file, Permission::EXEC_OK).is_ok();
    let Some(target) = program.canonicalize().ok().filter(is_program) else { return Vec::new() };
    match (target.ancestors().filter(|folder| folder.ends_with("node_modules")).last(), target.parent()) {
        (Some(packages), _) => vec![packages.into()],
        (None, Some(folder)) if folder.ends_with("bin") => needed_by_folder(folder, home),
        _ => vec![target],
    }
}

fn system_paths() -> impl Iterator<Item = PathBuf> {
    let is_needed = |entry: &fs::DirEntry| {
        SYSTEM_ETC.iter().any(|start| entry.file_name().to_string_lossy().starts_with(start))
    };
    let etc =
        fs::read_dir("/etc").into_iter().flatten().flatten().filter(is_needed).map(|entry| entry.path());
    SYSTEM_FOLDERS.map(PathBuf::from).into_iter().chain(etc)
}

fn is_system(path: &Path) -> bool {
    SYSTEM_FOLDERS.iter().chain(&["/etc"]).any(|system| path.starts_with(system))
}

/// `None` if the path does not exist, or cannot be written as a mount.
fn read_only(path: &Path) -> Option<Mount> {
    let mount = Mount { host: path.canonicalize().ok()?, guest: path.into(), access: Access::ReadOnly };
    mount.to_string().parse().ok().filter(|parsed| *parsed == mount)
}
