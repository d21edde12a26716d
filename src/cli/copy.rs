//! `porthole cp`: copies a file or a folder to, from or between sandboxes.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use porthole_api::client::{Contents, GuestPath};
use porthole_api::model::{FileKind, FileQuery};
use porthole_config::Name;
use porthole_guest::tree;
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::context::Context;

const CHUNK_BYTES: usize = 256 * 1024;

#[derive(Args)]
pub(super) struct Copy {
    /// A local path, or SANDBOX:PATH. FOLDER/. means the folder's contents
    from: PathBuf,
    /// A local path, or SANDBOX:PATH. If this is a folder, the copy goes into it
    to: PathBuf,
    /// The sandbox's user that reads or owns the files [default: the sandbox's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Folders are always copied whole. This flag changes nothing
    #[arg(short, hide = true)]
    _recursive: bool,
}

enum Place<'a> {
    Local(PathBuf),
    Guest(GuestPath<'a>),
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    File { mode: u32 },
    Folder,
}

impl Copy {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, sides) = (context.client()?, [&self.from, &self.to].map(|side| split(side)));
        ensure!(sides.iter().any(Option::is_some), "neither side is in a sandbox: write one as SANDBOX:PATH");
        let place = |side: usize, local: &Path| match &sides[side] {
            Some((sandbox, path)) => {
                let query = FileQuery { path: path.clone(), user: self.user.clone() };
                Place::Guest(GuestPath { client: &client, sandbox, query })
            }
            None => Place::Local(local.into()),
        };
        let (from, mut to) = (place(0, &self.from), place(1, &self.to));

        let kind =
            from.kind().await?.with_context(|| format!("there is no file or folder {:?}", self.from))?;
        let is_named_as_folder =
            kind != Kind::Folder && to.path().as_os_str().as_encoded_bytes().ends_with(b"/");
        match (kind, to.kind().await?) {
            (Kind::Folder, Some(Kind::File { .. })) => {
                bail!("cannot copy a folder onto the file {:?}", self.to)
            }
            // The name comes from the command line, and never from the guest.
            (_, found) if found == Some(Kind::Folder) || is_named_as_folder => {
                to.push(last_name(from.path()))
            }
            _ => {}
        }

        let style = ProgressStyle::with_template("{spinner} {bytes} at {bytes_per_sec}")?;
        let progress = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
        let (copied, contents) = (Arc::<AtomicU64>::default(), from.read(kind).await?);
        let counter = Arc::clone(&copied);
        let count = move |chunk: &bytes::Bytes| {
            progress
                .set_position(counter.fetch_add(chunk.len() as u64, Ordering::Relaxed) + chunk.len() as u64)
        };
        to.write(kind, contents.inspect_ok(count).boxed()).await?;
        let (bytes, path) = (copied.load(Ordering::Relaxed), to.path().display().to_string());
        context.output.show(&json!({ "path": path, "bytes": bytes }), |_| {
            format!("copied {} to {path}", HumanBytes(bytes))
        })
    }
}

/// Splits `SANDBOX:PATH`. A local name with a colon can be written `./a:b`.
fn split(side: &Path) -> Option<(Name, String)> {
    let (sandbox, path) = side.to_str()?.split_once(':')?;
    Some((sandbox.parse().ok()?, if path.is_empty() { "." } else { path }.into()))
}

/// Empty for a path that stands for a folder's contents.
fn last_name(path: &Path) -> &Path {
    let is_contents = path.as_os_str().as_encoded_bytes().ends_with(b"/.") || path == Path::new("~");
    Path::new(path.file_name().filter(|_| !is_contents).unwrap_or_default())
}

impl Place<'_> {
    fn path(&self) -> &Path {
        match self {
            Self::Local(path) => path,
            Self::Guest(guest) => Path::new(&guest.query.path),
        }
    }

    fn push(&mut self, name: &Path) {
        match self {
            Self::Local(path) => path.push(name),
            Self::Guest(guest) => {
                guest.query.path = Path::new(&guest.query.path).join(name).display().to_string()
            }
        }
    }

    /// `None` if nothing is there.
    async fn kind(&self) -> Result<Option<Kind>> {
        let kind =
            |is_folder, mode: u32| if is_folder { Kind::Folder } else { Kind::File { mode: mode & 0o777 } };
        match self {
            Self::Local(path) => match fs::metadata(path) {
                Ok(found) => Ok(Some(kind(found.is_dir(), found.permissions().mode()))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                Err(error) => Err(error).with_context(|| format!("cannot find {path:?}")),
            },
            Self::Guest(guest) => Ok(guest.stat().await?.map(|found| {
                kind(found.kind == FileKind::Directory, u32::from_str_radix(&found.mode, 8).unwrap_or(0o600))
            })),
        }
    }

    async fn read(&self, kind: Kind) -> Result<Contents> {
        match (self, kind) {
            (Self::Guest(guest), Kind::File { .. }) => guest.read_file().await,
            (Self::Guest(guest), Kind::Folder) => guest.read_folder().await,
            (Self::Local(path), Kind::File { .. }) => {
                let file =
                    tokio::fs::File::open(path).await.with_context(|| format!("cannot read {path:?}"))?;
                Ok(ReaderStream::with_capacity(file, CHUNK_BYTES).boxed())
            }
            (Self::Local(path), Kind::Folder) => {
                let ((reader, writer), path) = (tokio::io::duplex(CHUNK_BYTES), path.clone());
                let writer = BufWriter::with_capacity(CHUNK_BYTES, SyncIoBridge::new(writer));
                let packed = spawn_blocking(move || tree::pack(&path, writer));
                let outcome = stream::once(async { packed.await?.map(|()| Default::default()) });
                Ok(ReaderStream::with_capacity(reader, CHUNK_BYTES).chain(outcome).boxed())
            }
        }
    }

    async fn write(&self, kind: Kind, contents: Contents) -> Result<()> {
        match (self, kind) {
            (Self::Guest(guest), Kind::File { mode }) => guest.write_file(contents, mode).await.map(drop),
            (Self::Guest(guest), Kind::Folder) => guest.write_folder(contents).await.map(drop),
            (Self::Local(path), _) => {
                let (contents, target) = (SyncIoBridge::new(StreamReader::new(contents)), path.clone());
                let written = spawn_blocking(move || match kind {
                    Kind::File { mode } => write_whole(contents, &target, mode),
                    Kind::Folder if target.is_symlink() => Err(io::Error::other(
                        "it is a link, which an earlier copy from a guest may have made",
                    )),
                    Kind::Folder => tree::unpack(contents, &target),
                });
                written.await?.with_context(|| format!("cannot write {path:?}"))
            }
        }
    }
}

/// Replaces a link at `path` instead of following it.
fn write_whole(mut contents: impl io::Read, path: &Path, mode: u32) -> io::Result<()> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let path = std::path::absolute(path)?;
    let (folder, mut temporary) = (path.parent().unwrap_or(&path), tempfile::Builder::new());
    fs::create_dir_all(folder)?;
    let mut temporary = temporary
        .prefix(tree::TEMPORARY_PREFIX)
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(folder)?;
    io::copy(&mut io::BufReader::with_capacity(CHUNK_BYTES, &mut contents), temporary.as_file_mut())?;
    Ok(temporary.persist(&path).map(drop)?)
}
