//! The folders of cold sandboxes, which have long been stopped and are evicted from memory. The host never
//! lists these folders, so their number does not slow its startup.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use jiff::Timestamp;
use porthole_config::lifecycle::State;
use porthole_config::{Period, SandboxId};
use porthole_wire::watch::Report;

use crate::lifecycle::View;
use crate::record::Record;

const DEFAULT_DELAY: Duration = Duration::from_secs(3600);
const MAX_SCAN_INTERVAL: Duration = Duration::from_secs(60);
/// How long before a cold sandbox's next timer control should load it again.
const LOAD_AHEAD: Duration = Duration::from_secs(5);

pub(crate) struct ColdStore {
    folder: PathBuf,
    /// How long a sandbox must be unused before it is evicted, or `None` to never evict.
    delay: Option<Duration>,
}

impl ColdStore {
    pub(crate) fn new(folder: PathBuf, delay: Option<Period>) -> Self {
        Self { folder, delay: delay.map_or(Some(DEFAULT_DELAY), Period::duration) }
    }

    pub(crate) fn scan_interval(&self) -> Duration {
        self.delay.map_or(MAX_SCAN_INTERVAL, |delay| delay.min(MAX_SCAN_INTERVAL))
    }

    /// The report that offers a sandbox for eviction, if it qualifies.
    pub(crate) fn offer(&self, id: &SandboxId, view: &View, now: Timestamp) -> Option<Report> {
        let delay = self.delay?;
        let (idleness, due) = (&view.idleness, view.next_deadline.map(|deadline| deadline - LOAD_AHEAD));
        let is_evictable = is_evictable_state(view.status.state)
            && idleness.since() + delay <= now
            && idleness.leases().iter().all(|lease| lease.expires_at <= now)
            && !idleness.rules().is_quarantined
            && due.is_none_or(|due| due > now + delay);
        is_evictable.then(|| Report::Evictable { id: id.clone(), sleep: idleness.rules().sleep, due })
    }

    pub(crate) fn put(&self, id: &SandboxId, uid: u32, from: &Path) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        fs::write(self.uid_marker(uid), "")?;
        fs::rename(from, self.folder.join(id.as_str()))
    }

    /// Moves a cold sandbox's folder to `to`. Returns `false` if the sandbox is not cold.
    pub(crate) fn take(&self, id: &SandboxId, to: &Path) -> io::Result<bool> {
        match fs::rename(self.folder.join(id.as_str()), to) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            moved => moved?,
        }
        let _ = Record::load(to).map(|record| fs::remove_file(self.uid_marker(record.uid)));
        Ok(true)
    }

    pub(crate) fn has_uid(&self, uid: u32) -> bool {
        self.uid_marker(uid).exists()
    }

    /// An empty file that reserves a cold sandbox's uid.
    fn uid_marker(&self, uid: u32) -> PathBuf {
        self.folder.join(format!("uid-{uid}"))
    }
}

pub(crate) fn is_evictable_state(state: State) -> bool {
    matches!(state, State::Stopped | State::Failed)
}
