//! Where the folders of sandboxes that have long been stopped lie. It is never listed.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use jiff::Timestamp;
use porthole_config::lifecycle::State;
use porthole_config::{Period, SandboxId};
use porthole_wire::watch::Report;

use crate::owner::Sandbox;
use crate::record::Record;

const DEFAULT_DELAY: Duration = Duration::from_secs(3600);
const LONGEST_ROUND: Duration = Duration::from_secs(60);
/// For control to notice that a timer is due, and to hand the sandbox back.
const RECALL_AHEAD: Duration = Duration::from_secs(5);

pub(crate) struct Shelf {
    folder: PathBuf,
    /// `None` where nothing is shelved.
    delay: Option<Duration>,
}

impl Shelf {
    pub(crate) fn new(folder: PathBuf, delay: Option<Period>) -> Self {
        Self { folder, delay: delay.map_or(Some(DEFAULT_DELAY), Period::duration) }
    }

    /// From one look for dormant sandboxes to the next.
    pub(crate) fn round(&self) -> Duration {
        self.delay.map_or(LONGEST_ROUND, |delay| delay.min(LONGEST_ROUND))
    }

    /// What to tell control of a sandbox that is fit for the shelf.
    pub(crate) fn offer(&self, sandbox: &Sandbox, now: Timestamp) -> Option<Report> {
        let (delay, outlook) = (self.delay?, sandbox.outlook.borrow());
        let (idleness, due) = (&outlook.idleness, outlook.alarm.map(|alarm| alarm - RECALL_AHEAD));
        let is_dormant = is_at_rest(outlook.status.state)
            && idleness.since() + delay <= now
            && idleness.leases().iter().all(|lease| lease.expires_at <= now)
            && !idleness.rules().is_quarantined
            && due.is_none_or(|due| due > now + delay);
        is_dormant.then(|| Report::Evictable {
            id: sandbox.guest.id.clone(),
            sleep: idleness.rules().sleep,
            due,
        })
    }

    pub(crate) fn put(&self, id: &SandboxId, uid: u32, from: &Path) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        fs::write(self.claim_of(uid), "")?;
        fs::rename(from, self.folder.join(id.as_str()))
    }

    /// Returns whether it was there.
    pub(crate) fn take(&self, id: &SandboxId, to: &Path) -> io::Result<bool> {
        match fs::rename(self.folder.join(id.as_str()), to) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            moved => moved?,
        }
        let _ = Record::load(to).map(|record| fs::remove_file(self.claim_of(record.uid)));
        Ok(true)
    }

    pub(crate) fn has_user(&self, uid: u32) -> bool {
        self.claim_of(uid).exists()
    }

    fn claim_of(&self, uid: u32) -> PathBuf {
        self.folder.join(format!("uid-{uid}"))
    }
}

pub(crate) fn is_at_rest(state: State) -> bool {
    matches!(state, State::Stopped | State::Failed)
}
