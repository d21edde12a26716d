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
use porthole_helper_protocol::{FileChange, FileEvent, Frame, MAX_FROM_GUEST, MAX_TO_GUEST};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::describe::describe;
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
    with_info: bool,
    /// Pairs the two events of a rename, for the latest upload that was renamed into place.
    upload_cookie: Option<u32>,
    /// The watched folders by watch descriptor, relative to `root`.
    folders: HashMap<i32, PathBuf>,
}

impl Watcher {
    pub(super) fn new(path: &Path, is_recursive: bool, with_info: bool) -> io::Result<Self> {
        let mut root = path.canonicalize()?;
        let only_file = root.file_name().filter(|_| !root.is_dir()).map(PathBuf::from);
        let is_recursive = is_recursive && only_file.is_none();
        if only_file.is_some() {
            root.pop();
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let first = inotify::add_watch(&inotify, &root, EVENTS)?;
        let mut watcher = Self {
            inotify,
            root,
            only_file,
            is_recursive,
            with_info,
            upload_cookie: None,
            folders: [(first, PathBuf::new())].into(),
        };
        if is_recursive {
            watcher.add_tree(Path::new(""), |_, _| Ok(()))?;
        }
        Ok(watcher)
    }

    /// Returns when the host closes the connection, or the folder is deleted.
    pub(super) fn report_to(mut self, mut host: &TcpStream) -> io::Result<()> {
        let (inotify, mut buffer) = (self.inotify.try_clone()?, vec![MaybeUninit::uninit(); 64 * 1024]);
        let mut events = inotify::Reader::new(&inotify, &mut buffer);
        let mut owes_answer = false;
        while !self.folders.is_empty() {
            match events.next() {
                Ok(event) => self.handle(host, &event)?,
                Err(Errno::AGAIN) if owes_answer => {
                    owes_answer = false;
                    self.report(host, FileChange::CaughtUp, Path::new(""))?;
                }
                Err(Errno::AGAIN) => {
                    let mut watched =
                        [PollFd::new(host, PollFlags::IN), PollFd::new(&inotify, PollFlags::IN)];
                    rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
                    if !watched[0].revents().is_empty() {
                        let Ok(Frame::Stdin(_)) = Frame::read(&mut host, MAX_TO_GUEST) else { break };
                        owes_answer = true;
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn report(&self, host: &TcpStream, change: FileChange, path: &Path) -> io::Result<()> {
        let is_gone = matches!(change, FileChange::Deleted | FileChange::MovedAway);
        let info = (self.with_info && !is_gone).then(|| describe(&self.root.join(path)).ok()).flatten();
        let mut event = FileEvent { change, path: path.to_string_lossy().into(), info };
        // An event must fit in one frame, and a file's attributes can be larger.
        if serde_json::to_vec(&event)?.len() > MAX_FROM_GUEST {
            event.info = None;
        }
        send_json(host, &event)
    }

    fn handle(&mut self, host: &TcpStream, event: &inotify::Event<'_>) -> io::Result<()> {
        let (watch, flags) = (event.wd(), event.events());
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return self.report(host, FileChange::Overflow, Path::new(""));
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&watch);
        }
        let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
        if name.is_some_and(|name| name.as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes())) {
            self.upload_cookie =
                flags.contains(ReadFlags::MOVED_FROM).then(|| event.cookie()).or(self.upload_cookie);
            return Ok(());
        }
        let Some(path) = self.folders.get(&watch).zip(name).map(|(folder, name)| folder.join(name)) else {
            return Ok(());
        };
        if self.only_file.as_ref().is_some_and(|file| *file != path) {
            return Ok(());
        }
        let is_watched_folder = self.is_recursive && flags.contains(ReadFlags::ISDIR);
        if flags.contains(ReadFlags::MOVED_TO) && self.upload_cookie == Some(event.cookie()) {
            self.report(host, FileChange::Uploaded, &path)
        } else if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
            self.report(host, FileChange::Created, &path)?;
            // The folder may have been filled before it was watched.
            if is_watched_folder {
                self.add_tree(&path, |watcher, found| watcher.report(host, FileChange::Created, found))
            } else {
                Ok(())
            }
        } else if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
            for (watch, _) in
                self.folders.extract_if(|_, folder| is_watched_folder && folder.starts_with(&path))
            {
                let _ = inotify::remove_watch(&self.inotify, watch);
            }
            let is_deleted = flags.contains(ReadFlags::DELETE);
            self.report(host, if is_deleted { FileChange::Deleted } else { FileChange::MovedAway }, &path)
        } else if flags.contains(ReadFlags::MODIFY) {
            self.report(host, FileChange::Modified, &path)
        } else {
            self.report(host, FileChange::AttributesChanged, &path)
        }
    }

    /// Watches `top` and the folders in it, each before it is listed. Calls `found` with everything below `top`.
    fn add_tree(&mut self, top: &Path, found: impl Fn(&Self, &Path) -> io::Result<()>) -> io::Result<()> {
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
                found(self, path)?;
            }
        }
        Ok(())
    }
}
