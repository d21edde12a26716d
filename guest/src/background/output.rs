//! The latest output of a background process, and how far each of its followers has read.

use std::collections::{HashMap, VecDeque};

use porthole_helper_protocol::{Frame, MAX_FROM_GUEST};

const MAX_KEPT_BYTES: u64 = 1 << 20;
/// Output that alternates between the two streams takes a chunk for each write.
const MAX_KEPT_CHUNKS: usize = 16 * 1024;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct FollowerId(u64);

/// A position counts the bytes of the process's whole output.
#[derive(Default)]
pub(super) struct Output {
    chunks: VecDeque<Chunk>,
    written: u64,
    /// The position of each follower. Nothing from there on is dropped.
    followers: HashMap<FollowerId, u64>,
    next_follower: FollowerId,
}

struct Chunk {
    start: u64,
    is_stderr: bool,
    bytes: Vec<u8>,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

impl Output {
    /// The position of the oldest byte that is kept.
    pub(super) fn start(&self) -> u64 {
        self.chunks.front().map_or(0, |chunk| chunk.start)
    }

    pub(super) fn end(&self) -> u64 {
        self.written
    }

    pub(super) fn push(&mut self, frame: Frame) {
        let is_stderr = matches!(frame, Frame::Stderr(_));
        let (Frame::Stdout(bytes) | Frame::Stderr(bytes)) = frame else { return };
        let start = self.written;
        self.written += bytes.len() as u64;
        match self.chunks.back_mut() {
            Some(last) if last.is_stderr == is_stderr && last.bytes.len() + bytes.len() <= MAX_FROM_GUEST => {
                last.bytes.extend(bytes)
            }
            _ => self.chunks.push_back(Chunk { start, is_stderr, bytes }),
        }
    }

    /// Drops the oldest output that is over the limits. Returns false if a follower still needs some of that.
    pub(super) fn trim(&mut self) -> bool {
        while self.chunks.len() > MAX_KEPT_CHUNKS || self.written - self.start() > MAX_KEPT_BYTES {
            if self.followers.values().any(|position| *position < self.chunks[0].end()) {
                return false;
            }
            self.chunks.pop_front();
        }
        true
    }

    /// Like [`Self::trim`], but removes the followers that are in the way.
    pub(super) fn force_trim(&mut self) {
        while !self.trim() {
            self.followers.retain(|_, position| *position >= self.chunks[0].end());
        }
    }

    /// The first output that is kept at or after `position`, and the position after it.
    pub(super) fn read_at(&self, position: u64) -> Option<(Frame, u64)> {
        let chunk = self.chunks.get(self.chunks.partition_point(|chunk| chunk.end() <= position))?;
        let bytes = chunk.bytes[position.saturating_sub(chunk.start) as usize..].to_vec();
        Some((if chunk.is_stderr { Frame::Stderr(bytes) } else { Frame::Stdout(bytes) }, chunk.end()))
    }

    /// The first follower's id is the default.
    pub(super) fn add_follower(&mut self) -> FollowerId {
        let id = self.next_follower;
        self.next_follower.0 += 1;
        self.followers.insert(id, self.written);
        id
    }

    pub(super) fn remove_follower(&mut self, id: FollowerId) {
        self.followers.remove(&id);
    }

    /// `None` once the follower has been removed.
    pub(super) fn position_of(&self, id: FollowerId) -> Option<u64> {
        self.followers.get(&id).copied()
    }

    pub(super) fn read_next(&mut self, id: FollowerId) -> Option<Frame> {
        let (frame, next) = self.read_at(self.position_of(id)?)?;
        self.followers.insert(id, next);
        Some(frame)
    }
}
