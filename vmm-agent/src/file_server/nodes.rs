//! The files that the guest's kernel has looked up, by FUSE node id. A node is a name in a parent, so it always stands
//! for a path, and holds no descriptor.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

const ROOT: u64 = 1;
/// Bounds the memory that a guest's kernel can pin by never forgetting a node.
const MAX_NODES: usize = 2_000_000;
/// More than fit in a path. Renames on the host can leave the nodes with a cycle.
const MAX_DEPTH: usize = 2048;

pub(super) struct Nodes {
    by_id: HashMap<u64, Node>,
    by_name: HashMap<(u64, OsString), u64>,
    last_id: u64,
}

pub(super) struct Node {
    /// (parent, name), or `None` for the root and for a file that has been deleted.
    place: Option<(u64, OsString)>,
    lookups: u64,
    pub(super) kind: FileType,
    /// The (uid, gid) that the guest sees. On the host, every file has the folder's owner.
    pub(super) owner: (u32, u32),
    /// Identifies the contents that the guest's page cache may hold.
    pub(super) cached_version: Option<Version>,
}

/// (inode, size, ctime's seconds, ctime's nanoseconds)
pub(super) type Version = (u64, u64, i64, i64);

impl Nodes {
    pub(super) fn new(kind: FileType, owner: (u32, u32)) -> Self {
        let root = Node { place: None, lookups: 1, kind, owner, cached_version: None };
        Self { by_id: [(ROOT, root)].into(), by_name: HashMap::new(), last_id: ROOT }
    }

    pub(super) fn get(&mut self, id: u64) -> Result<&mut Node> {
        self.by_id.get_mut(&id).ok_or(Errno::STALE)
    }

    /// Relative to the root, whose own path is empty.
    pub(super) fn path(&self, mut id: u64) -> Result<PathBuf> {
        let mut names = Vec::new();
        while id != ROOT {
            let place = self.by_id.get(&id).and_then(|node| node.place.as_ref());
            let (parent, name) = place.filter(|_| names.len() < MAX_DEPTH).ok_or(Errno::STALE)?;
            names.push(name);
            id = *parent;
        }
        Ok(names.into_iter().rev().collect())
    }

    /// Counts a lookup. `owner` applies if the node is new.
    pub(super) fn look_up(
        &mut self,
        parent: u64,
        name: &OsStr,
        kind: FileType,
        owner: (u32, u32),
    ) -> Result<u64> {
        let place = (parent, name.to_owned());
        if let Some(&id) = self.by_name.get(&place)
            && let Some(node) = self.by_id.get_mut(&id).filter(|node| node.kind == kind)
        {
            node.lookups += 1;
            return Ok(id);
        }
        if self.by_id.len() >= MAX_NODES {
            return Err(Errno::NOMEM);
        }
        self.last_id += 1;
        self.by_id.insert(self.last_id, Node { place: None, lookups: 1, kind, owner, cached_version: None });
        self.attach(Some(self.last_id), parent, name);
        Ok(self.last_id)
    }

    pub(super) fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.by_id.get_mut(&id).filter(|_| id != ROOT) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0
            && let Some(place) = self.by_id.remove(&id).and_then(|node| node.place)
        {
            self.by_name.remove(&place);
        }
    }

    /// Takes a name away from its node, and returns the node.
    pub(super) fn detach(&mut self, parent: u64, name: &OsStr) -> Option<u64> {
        let id = self.by_name.remove(&(parent, name.to_owned()))?;
        self.by_id.get_mut(&id)?.place = None;
        Some(id)
    }

    /// Gives a name to a detached node, or to none.
    pub(super) fn attach(&mut self, id: Option<u64>, parent: u64, name: &OsStr) {
        self.detach(parent, name);
        if let Some((id, node)) = id.and_then(|id| Some((id, self.by_id.get_mut(&id)?))) {
            node.place = Some((parent, name.to_owned()));
            self.by_name.insert((parent, name.to_owned()), id);
        }
    }
}
