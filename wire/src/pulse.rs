//! How a role tells the host that a sandbox is in use, and wakes it for data on an open connection.
//!
//! Traffic only touches a few atomics of its own sandbox. One task for the whole role reports them.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use porthole_config::SandboxId;
use porthole_config::life::Use;
use tokio::sync::Notify;

use crate::HostLink;
use crate::host::{Refusal, Request, Uses};

/// For how long, and how often, a wake is tried again that may yet succeed.
const WAKE_PATIENCE: Duration = Duration::from_secs(120);
const WAKE_PAUSE: Duration = Duration::from_secs(1);

/// One sandbox's use, as one role sees it.
pub struct Pulse {
    sandbox: SandboxId,
    link: Mutex<HostLink>,
    /// The [`Uses`] that have yet to be reported. It is on the list to report exactly while there are any.
    stirred: AtomicU8,
    holds: [AtomicU32; Use::ALL.len()],
    /// Also when in doubt: waking what is awake is harmless.
    is_asleep: AtomicBool,
    is_waking: AtomicBool,
}

/// A use that lasts until this is dropped.
pub struct Hold(Arc<Pulse>, Use);

impl Pulse {
    pub fn is_asleep(&self) -> bool {
        self.is_asleep.load(SeqCst)
    }

    /// Notes a use of this moment.
    pub fn stir(self: &Arc<Self>, kind: Use) {
        let Uses(bit) = kind.into();
        if self.stirred.load(SeqCst) & bit == 0 && self.stirred.fetch_or(bit, SeqCst) == 0 {
            self.link().pulses.enlist(self);
        }
    }

    /// For a sandbox that may have moved: from now on its use is reported to this host.
    pub fn follow(self: &Arc<Self>, link: &HostLink) {
        let mut own = self.link();
        if Arc::ptr_eq(&own.pulses, &link.pulses) {
            return;
        }
        let former = std::mem::replace(&mut *own, link.clone());
        former.pulses.lock().all.remove(&self.sandbox);
        former.pulses.lock().stirred.retain(|other| !Arc::ptr_eq(other, self));
        let mut table = link.pulses.lock();
        table.all.insert(self.sandbox.clone(), Arc::downgrade(self));
        self.is_asleep.store(!table.awake.contains(&self.sandbox), SeqCst);
        drop(table);
        link.pulses.enlist(self);
    }

    pub fn hold(self: &Arc<Self>, kind: Use) -> Hold {
        self.holds[kind as usize].fetch_add(1, SeqCst);
        self.stir(kind);
        Hold(Arc::clone(self), kind)
    }

    /// Notes data for the guest, and wakes the sandbox in the background if it sleeps.
    pub fn rouse(self: &Arc<Self>, kind: Use) {
        // In this order: a pause either hears of the use, or has been heard of here.
        self.stir(kind);
        if self.is_asleep() && !self.is_waking.swap(true, SeqCst) {
            tokio::spawn(Arc::clone(self).wake());
        }
    }

    async fn wake(self: Arc<Self>) {
        let (started, link) = (Instant::now(), self.link().clone());
        while let Err(Refusal::NoRoom(_) | Refusal::Overloaded | Refusal::HostUnavailable) =
            link.call(&self.sandbox, Request::Rouse).await
            && started.elapsed() < WAKE_PATIENCE
        {
            tokio::time::sleep(WAKE_PAUSE).await;
        }
        self.is_waking.store(false, SeqCst);
    }

    fn link(&self) -> MutexGuard<'_, HostLink> {
        self.link.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Pulse {
    fn drop(&mut self) {
        let link = self.link();
        let mut table = link.pulses.lock();
        if table.all.get(&self.sandbox).is_some_and(|pulse| pulse.strong_count() == 0) {
            table.all.remove(&self.sandbox);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.holds[self.1 as usize].fetch_sub(1, SeqCst);
    }
}

/// All the pulses of one role. None may be dropped while the table is locked.
#[derive(Default)]
pub(crate) struct Pulses {
    table: Mutex<Table>,
    pub(crate) has_news: Notify,
}

#[derive(Default)]
struct Table {
    all: HashMap<SandboxId, Weak<Pulse>>,
    awake: HashSet<SandboxId>,
    stirred: Vec<Arc<Pulse>>,
}

impl Pulses {
    pub(crate) fn of(&self, sandbox: &SandboxId, link: &HostLink) -> Arc<Pulse> {
        let mut table = self.lock();
        table.all.get(sandbox).and_then(Weak::upgrade).unwrap_or_else(|| {
            let pulse = Arc::new(Pulse {
                sandbox: sandbox.clone(),
                link: Mutex::new(link.clone()),
                stirred: AtomicU8::new(0),
                holds: Default::default(),
                is_asleep: AtomicBool::new(!table.awake.contains(sandbox)),
                is_waking: AtomicBool::new(false),
            });
            table.all.insert(sandbox.clone(), Arc::downgrade(&pulse));
            pulse
        })
    }

    fn enlist(&self, pulse: &Arc<Pulse>) {
        self.lock().stirred.push(Arc::clone(pulse));
        self.has_news.notify_one();
    }

    pub(crate) fn set_asleep(&self, sandbox: &SandboxId, is_asleep: bool) {
        let mut table = self.lock();
        let _ = if is_asleep { table.awake.remove(sandbox) } else { table.awake.insert(sandbox.clone()) };
        let pulse = table.all.get(sandbox).and_then(Weak::upgrade);
        drop(table);
        pulse.inspect(|pulse| pulse.is_asleep.store(is_asleep, SeqCst));
    }

    pub(crate) fn doubt_all(&self) {
        let awake = std::mem::take(&mut self.lock().awake);
        awake.iter().for_each(|sandbox| self.set_asleep(sandbox, true));
    }

    /// What has happened since the last time. A use that goes on will be there again the next time.
    pub(crate) fn take_news(&self) -> Vec<(SandboxId, Uses)> {
        let stirred = std::mem::take(&mut self.lock().stirred);
        let take = |pulse: Arc<Pulse>| {
            let uses = Uses(pulse.stirred.swap(0, SeqCst));
            let held = Use::ALL.into_iter().filter(|kind| pulse.holds[*kind as usize].load(SeqCst) > 0);
            held.for_each(|kind| pulse.stir(kind));
            (pulse.sandbox.clone(), uses)
        };
        stirred.into_iter().map(take).collect()
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
