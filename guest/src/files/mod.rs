//! The files API. Each operation runs in a process of its own, as the user that it is for, with the host's connection
//! as its standard input.

mod describe;
mod watch;

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, BufWriter, ErrorKind};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};

use porthole_guest::tree;
use porthole_helper_protocol::{
    Attributes, FileInfo, FileOperation, Frame, MAX_FROM_GUEST, MAX_LISTED_FILES, MAX_WALKED_FILES,
};
use rustix::fs::XattrFlags;
use walkdir::WalkDir;

use self::describe::{describe, describe_target, with_details, without_details};
use crate::frames::{Input, Output, finish_operation, send, send_json};
use crate::users;

/// The helper's first argument in this mode. The second is the operation, in JSON.
pub(crate) const ARGUMENT: &str = "files";
const WRITE_BYTES: usize = 256 * 1024;

pub(crate) fn serve(operation: &str) -> io::Result<()> {
    let host = TcpStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    finish_operation(&host, perform(&host, serde_json::from_str(operation)?))
}

/// Creates the folders that an operation needs, with the helper's own privileges, and gives them to `user`.
pub(crate) fn create_folders_for(operation: &FileOperation, user: Option<&str>) -> io::Result<()> {
    let folder = match operation {
        FileOperation::Write { path, .. } => parent_of(Path::new(path)),
        FileOperation::CreateFolder { path } => Path::new(path),
        _ => return Ok(()),
    };
    // The operation creates the others itself, once the user owns the first.
    let first_missing =
        folder.ancestors().take_while(|folder| folder.is_absolute() && !folder.exists()).last();
    // Where the user can change the path, a link could lead the helper elsewhere.
    let is_fixed = |above: &Path| {
        above
            .symlink_metadata()
            .is_ok_and(|found| found.is_dir() && found.uid() == 0 && found.mode() & 0o022 == 0)
    };
    let Some(folder) = first_missing.filter(|folder| folder.ancestors().skip(1).all(is_fixed)) else {
        return Ok(());
    };
    let account = users::look_up(user)?;
    fs::create_dir(folder).and_then(|()| lchown(folder, Some(account.uid), Some(account.gid)))
}

fn perform(host: &TcpStream, operation: FileOperation) -> io::Result<()> {
    let begin_output = || send(host, &Frame::Stdout(Vec::new()));
    match operation {
        FileOperation::Read { path } => at(&path, "read", |path| {
            let mut file = BufReader::with_capacity(MAX_FROM_GUEST, open_regular(path)?);
            begin_output().and_then(|()| io::copy(&mut file, &mut Output(host))).map(drop)
        }),
        FileOperation::Pack { path } => at(&path, "read", |path| {
            require_folder(path).and_then(|()| begin_output())?;
            tree::pack(path, BufWriter::with_capacity(MAX_FROM_GUEST, Output(host)))
        }),
        FileOperation::Watch { path, recursive, with_info } => at(&path, "watch", |path| {
            let watcher = watch::Watcher::new(path, recursive, with_info)?;
            begin_output().and_then(|()| watcher.report_to(host))
        }),
        FileOperation::List { path, after } => send_json(host, &at(&path, "list", |path| list(path, after))?),
        FileOperation::Walk { path, depth } => send_json(host, &at(&path, "list", |path| walk(path, depth))?),
        FileOperation::Stat { path, follow_link } => {
            let stat = |path: &Path| if follow_link { describe_target(path) } else { describe(path) };
            send_json(host, &at(&path, "find", stat)?)
        }
        FileOperation::Write { path, mode, attributes } => {
            send_json(host, &at(&path, "write", |path| write(path, mode, attributes, Input::new(host)))?)
        }
        FileOperation::Unpack { path } => {
            let unpack =
                |path: &Path| tree::unpack(Input::new(host), path).and_then(|()| describe_target(path));
            send_json(host, &at(&path, "write to", unpack)?)
        }
        FileOperation::CreateFolder { path } => {
            let create = |path: &Path| fs::create_dir_all(path).and_then(|()| describe_target(path));
            send_json(host, &at(&path, "create", create)?)
        }
        FileOperation::Move { from, to } => {
            let rename = |to: &Path| {
                fs::symlink_metadata(expand(&from))?;
                fs::create_dir_all(parent_of(to))?;
                fs::rename(expand(&from), to).and_then(|()| describe(to))
            };
            send_json(host, &at(&to, &format!("move {from:?} to"), rename)?)
        }
        FileOperation::Delete { path, recursive } => {
            send_json(host, &at(&path, "delete", |path| delete(path, recursive))?)
        }
    }
}

/// Runs `work` on a path, and names the path in its error.
fn at<T>(path: &str, verb: &str, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    work(&expand(path))
        .map_err(|error| io::Error::new(error.kind(), format!("cannot {verb} {path:?}: {error}")))
}

/// Replaces a leading `~` with the home folder.
fn expand(path: &str) -> PathBuf {
    match (Path::new(path).strip_prefix("~"), std::env::var_os("HOME")) {
        (Ok(rest), Some(home)) => Path::new(&home).join(rest),
        _ => path.into(),
    }
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Does not block, as opening a pipe otherwise would.
fn open_regular(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    require_regular(&file.metadata()?).map(|()| file)
}

fn require_regular(metadata: &Metadata) -> io::Result<()> {
    let reason = if metadata.is_dir() { "it is a folder" } else { "it is not a regular file" };
    if metadata.is_file() { Ok(()) } else { Err(io::Error::new(ErrorKind::InvalidInput, reason)) }
}

fn require_folder(path: &Path) -> io::Result<()> {
    let is_folder = fs::metadata(path)?.is_dir();
    if is_folder { Ok(()) } else { Err(io::Error::new(ErrorKind::InvalidInput, "it is not a folder")) }
}

/// Writes a temporary file beside the file, and renames it once it is complete. A file that is replaced keeps its mode and, if
/// this user may set it, its owner.
fn write(
    path: &Path,
    mode: Option<u32>,
    attributes: Attributes,
    contents: Input<'_>,
) -> io::Result<FileInfo> {
    let (target, former) = (fs::canonicalize(path).unwrap_or_else(|_| path.into()), fs::metadata(path).ok());
    former.iter().try_for_each(require_regular)?;
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(io::Error::new(ErrorKind::InvalidInput, "a file's path cannot end with a slash"));
    }
    fs::create_dir_all(parent_of(&target)).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => io::Error::new(error.kind(), "a file is in the place of its folder"),
        _ => error,
    })?;
    let temporary = tempfile::Builder::new().prefix(tree::TEMPORARY_PREFIX).tempfile_in(parent_of(&target));
    // The error's own text names the temporary file.
    let mut temporary = temporary.map_err(|error| error.kind())?;
    io::copy(&mut BufReader::with_capacity(WRITE_BYTES, contents), temporary.as_file_mut())?;
    for (name, value) in attributes {
        rustix::fs::fsetxattr(temporary.as_file(), name, value.as_bytes(), XattrFlags::empty())?;
    }
    if let Some(former) = &former {
        let _ = fchown(temporary.as_file(), Some(former.uid()), Some(former.gid()));
    }
    let mode = mode.or(former.map(|former| former.mode())).unwrap_or(0o644);
    temporary.as_file().set_permissions(Permissions::from_mode(mode & 0o777))?;
    temporary.as_file().sync_all()?;
    Ok(with_details(path, &temporary.persist(&target)?.metadata()?))
}

fn delete(path: &Path, recursive: bool) -> io::Result<FileInfo> {
    let metadata = fs::symlink_metadata(path)?;
    let deleted = with_details(path, &metadata);
    match (metadata.is_dir(), recursive) {
        (true, true) => fs::remove_dir_all(path),
        (true, false) => fs::remove_dir(path),
        (false, _) => fs::remove_file(path),
    }
    .map(|()| deleted)
}

fn list(folder: &Path, after: Option<String>) -> io::Result<Vec<FileInfo>> {
    require_folder(folder)?;
    let mut page = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let text = name.to_string_lossy().into_owned();
        if after.as_ref().is_none_or(|after| text > *after)
            && page.insert((text, name))
            && page.len() > MAX_LISTED_FILES
        {
            page.pop_last();
        }
    }
    let described = page.into_iter().map(|(_, name)| folder.join(name));
    let described =
        described.map(|path| path.symlink_metadata().map(|metadata| without_details(&path, &metadata)));
    described
        .filter(|found| !found.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound))
        .collect()
}

fn walk(folder: &Path, depth: u32) -> io::Result<Vec<FileInfo>> {
    require_folder(folder)?;
    // An unreadable folder further down is listed without its contents, but this one must be readable.
    fs::read_dir(folder)?;
    let entries = WalkDir::new(folder).min_depth(1).max_depth(depth as usize).sort_by_file_name();
    let described = entries.into_iter().flatten().filter_map(|entry| describe(entry.path()).ok());
    match Vec::from_iter(described.take(MAX_WALKED_FILES + 1)) {
        all if all.len() <= MAX_WALKED_FILES => Ok(all),
        _ => Err(io::Error::new(
            ErrorKind::InvalidInput,
            format!("it has over {MAX_WALKED_FILES} entries at that depth"),
        )),
    }
}
