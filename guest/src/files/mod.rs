//! The files API. Each operation runs in a process of its own, as the user that it is for, with the host's connection
//! as its standard input.

mod watch;

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, BufWriter, ErrorKind};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use porthole_guest::tree;
use porthole_helper_protocol::{FileInfo, FileOperation, Frame, MAX_FROM_GUEST, MAX_LISTED_FILES};

use crate::frames::{Input, Output, finish_operation, send, send_json};

/// The helper's first argument in this mode. The second is the operation, in JSON.
pub(crate) const ARGUMENT: &str = "files";
const WRITE_BYTES: usize = 256 * 1024;

pub(crate) fn serve(operation: &str) -> io::Result<()> {
    let host = TcpStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    finish_operation(&host, perform(&host, serde_json::from_str(operation)?))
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
        FileOperation::Watch { path, recursive } => at(&path, "watch", |path| {
            let watcher = watch::Watcher::new(path, recursive)?;
            begin_output().and_then(|()| watcher.report_to(host))
        }),
        FileOperation::List { path, after } => send_json(host, &at(&path, "list", |path| list(path, after))?),
        FileOperation::Stat { path, follow_link } => {
            let stat = |path: &Path| if follow_link { describe_target(path) } else { describe(path) };
            send_json(host, &at(&path, "find", stat)?)
        }
        FileOperation::Write { path, mode } => {
            send_json(host, &at(&path, "write", |path| write(path, mode, Input::new(host)))?)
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
fn write(path: &Path, mode: Option<u32>, contents: Input<'_>) -> io::Result<FileInfo> {
    let (target, former) = (fs::canonicalize(path).unwrap_or_else(|_| path.into()), fs::metadata(path).ok());
    former.iter().try_for_each(require_regular)?;
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(io::Error::new(ErrorKind::InvalidInput, "a file's path cannot end with a slash"));
    }
    fs::create_dir_all(parent_of(&target))?;
    let temporary = tempfile::Builder::new().prefix(tree::TEMPORARY_PREFIX).tempfile_in(parent_of(&target));
    // The error's own text names the temporary file.
    let mut temporary = temporary.map_err(|error| error.kind())?;
    io::copy(&mut BufReader::with_capacity(WRITE_BYTES, contents), temporary.as_file_mut())?;
    if let Some(former) = &former {
        let _ = fchown(temporary.as_file(), Some(former.uid()), Some(former.gid()));
    }
    let mode = mode.or(former.map(|former| former.mode())).unwrap_or(0o644);
    temporary.as_file().set_permissions(Permissions::from_mode(mode & 0o777))?;
    temporary.as_file().sync_all()?;
    Ok(info(path, &temporary.persist(&target)?.metadata()?))
}

fn delete(path: &Path, recursive: bool) -> io::Result<FileInfo> {
    let metadata = fs::symlink_metadata(path)?;
    let deleted = info(path, &metadata);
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
    let described = page.into_iter().map(|(_, name)| describe(&folder.join(name)));
    described
        .filter(|found| !found.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound))
        .collect()
}

fn describe(path: &Path) -> io::Result<FileInfo> {
    Ok(info(path, &fs::symlink_metadata(path)?))
}

fn describe_target(path: &Path) -> io::Result<FileInfo> {
    Ok(info(path, &fs::metadata(path)?))
}

fn info(path: &Path, metadata: &Metadata) -> FileInfo {
    let target = metadata.is_symlink().then(|| fs::read_link(path).ok()).flatten();
    FileInfo {
        name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into(),
        mode: metadata.mode(),
        size: metadata.len(),
        uid: metadata.uid(),
        gid: metadata.gid(),
        modified_millis: metadata
            .mtime()
            .saturating_mul(1000)
            .saturating_add(metadata.mtime_nsec() / 1_000_000),
        link_target: target.map(|target| target.to_string_lossy().into()),
    }
}
