//! Reports changes in a folder, with inotify.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use porthole_guest::tree::TEMPORARY_PREFIX;
use porthole_helper_protocol::{FileChange, FileEvent};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::frames::send_json;

const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB);

pub(super) struct Watcher {
    inotify: OwnedFd,
    root: PathBuf,
    /// A file is watched through its folder, so that the watch survives the file's replacement.
    only_file: Option<PathBuf>,
    is_recursive: bool,
    /// The watched folders by watch descriptor, relative to `root`.
    folders: HashMap<i32, PathBuf>,
}

impl Watcher {
    pub(super) fn new(path: &Path, is_recursive: bool) -> io::Result<Self> {
        let mut root = path.canonicalize()?;
        let only_file = root.file_name().filter(|_| !root.is_dir()).map(PathBuf::from);
        let is_recursive = is_recursive && only_file.is_none();
        if only_file.is_some() {
            root.pop();
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let first = inotify::add_watch(&inotify, &root, EVENTS)?;
        let mut watcher =
            Self { inotify, root, only_file, is_recursive, folders: [(first, PathBuf::new())].into() };
        if is_recursive {
            watcher.add_tree(Path::new(""), |_| Ok(()))?;
        }
        Ok(watcher)
    }

    /// Returns when the host closes the connection, or the folder is deleted.
    pub(super) fn report_to(mut self, host: &TcpStream) -> io::Result<()> {
        let (inotify, mut buffer) = (self.inotify.try_clone()?, vec![MaybeUninit::uninit(); 64 * 1024]);
        let mut events = inotify::Reader::new(&inotify, &mut buffer);
        while !self.folders.is_empty() {
            match events.next() {
                Ok(event) => {
                    let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
                    self.handle(host, event.wd(), event.events(), name)?;
                }
                Err(Errno::AGAIN) => {
                    let mut watched =
                        [PollFd::new(host, PollFlags::RDHUP), PollFd::new(&inotify, PollFlags::IN)];
                    rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
                    if !watched[0].revents().is_empty() {
                        break;
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn handle(
        &mut self,
        host: &TcpStream,
        watch: i32,
        flags: ReadFlags,
        name: Option<&OsStr>,
    ) -> io::Result<()> {
        let report =
            |change, path: &Path| send_json(host, &FileEvent { change, path: path.to_string_lossy().into() });
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return report(FileChange::Overflow, Path::new(""));
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&watch);
        }
        let name = name.filter(|name| !name.as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()));
        let Some(path) = self.folders.get(&watch).zip(name).map(|(folder, name)| folder.join(name)) else {
            return Ok(());
        };
        if self.only_file.as_ref().is_some_and(|file| *file != path) {
            return Ok(());
        }
        let is_watched_folder = self.is_recursive && flags.contains(ReadFlags::ISDIR);
        if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
            report(FileChange::Created, &path)?;
            // The folder may have been filled before it was watched.
            if is_watched_folder {
                self.add_tree(&path, |found| report(FileChange::Created, found))
            } else {
                Ok(())
            }
        } else if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
            for (watch, _) in
                self.folders.extract_if(|_, folder| is_watched_folder && folder.starts_with(&path))
            {
                let _ = inotify::remove_watch(&self.inotify, watch);
            }
            report(FileChange::Deleted, &path)
        } else {
            report(FileChange::Modified, &path)
        }
    }

    /// Watches `top` and the folders in it, each before it is listed. Calls `found` with everything below `top`.
    fn add_tree(&mut self, top: &Path, found: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
        for entry in walkdir::WalkDir::new(self.root.join(top)).into_iter().flatten() {
            let path = entry.path().strip_prefix(&self.root).map_err(io::Error::other)?;
            if entry.file_type().is_dir() {
                match inotify::add_watch(&self.inotify, entry.path(), EVENTS) {
                    Ok(watch) => _ = self.folders.insert(watch, path.into()),
                    Err(Errno::NOSPC) => {
                        return Err(io::Error::other("it has more folders than inotify can watch"));
                    }
                    // The folder has been deleted, or is closed to this user.
                    Err(_) => {}
                }
            }
            if entry.depth() > 0 {
                found(path)?;
            }
        }
        Ok(())
    }
}
