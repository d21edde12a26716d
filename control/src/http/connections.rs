//! Limits the API's connections.
//!
//! A connection counts against its IP address until it presents a valid key, and then against that key. An address
//! over its limit loses its oldest connections. A new connection is never refused, because it may be about to present
//! a key.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use porthole_runtime::tcp::ConnectionCounts;
use rustix::process::{Resource, getrlimit};
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};

const MAX_PER_ADDRESS: usize = 256;
/// The limit of one group. The groups are each key's connections, and all unauthenticated connections together.
const MAX_PER_GROUP: usize = 10_000;
/// No group may use more than a quarter of the process's file descriptors.
const DESCRIPTOR_SHARE: u64 = 4;
/// A client that opens many connections at once has this long to present its key on each.
const GRACE: Duration = Duration::from_secs(3);
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct Connections(Arc<Mutex<Table>>);

/// A connection counts against the limits until its last clone is dropped.
#[derive(Clone)]
pub(crate) struct Connection(Arc<Registration>);

/// Marks a connection as busy until dropped.
pub(crate) struct CallGuard(Connection);

struct Registration {
    connections: Connections,
    id: u64,
    closed: CancellationToken,
}

/// Ids increase, so each set is ordered from its oldest connection.
#[derive(Default)]
struct Table {
    max_per_group: usize,
    last_id: u64,
    entries: HashMap<u64, Entry>,
    by_owner: HashMap<Owner, BTreeSet<u64>>,
    unauthenticated: BTreeSet<u64>,
}

struct Entry {
    owner: Owner,
    accepted_at: Instant,
    calls: u32,
    has_sent_bad_key: bool,
    closed: CancellationToken,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Owner {
    Address(IpAddr),
    Key(String),
}

impl Connections {
    pub(crate) fn new() -> Self {
        let share = getrlimit(Resource::Nofile).current.map_or(u64::MAX, |limit| limit / DESCRIPTOR_SHARE);
        let max_per_group = usize::try_from(share).unwrap_or(usize::MAX).min(MAX_PER_GROUP);
        Self(Arc::new(Mutex::new(Table { max_per_group, ..Table::default() })))
    }

    pub(crate) fn admit(&self, address: IpAddr) -> Connection {
        let (mut table, closed) = (self.0.lock(), CancellationToken::new());
        if table.unauthenticated.len() >= table.max_per_group
            && let Some(&oldest) = table.unauthenticated.first()
        {
            table.close(oldest);
        }
        table.last_id += 1;
        let (id, owner) = (table.last_id, Owner::Address(ConnectionCounts::client_key(address)));
        let accepted_at = Instant::now();
        let entry = Entry { owner, accepted_at, calls: 0, has_sent_bad_key: false, closed: closed.clone() };
        table.insert(id, entry);
        Connection(Arc::new(Registration { connections: self.clone(), id, closed }))
    }

    pub(crate) async fn keep_sweeping(self) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let mut table = self.0.lock();
            let of_addresses = table.by_owner.iter().filter(|(owner, _)| matches!(owner, Owner::Address(_)));
            let surplus = of_addresses.flat_map(|(_, ids)| ids.iter().rev().skip(MAX_PER_ADDRESS).copied());
            let is_due = |id: &u64| {
                let entry = &table.entries[id];
                let is_being_checked = entry.calls > 0 && !entry.has_sent_bad_key;
                entry.accepted_at.elapsed() > GRACE && !is_being_checked
            };
            Vec::from_iter(surplus.filter(is_due)).into_iter().for_each(|id| table.close(id));
        }
    }
}

impl Connection {
    /// Runs `work`. Returns `None` if the connection is closed first, to make room for other connections.
    pub(crate) async fn serve<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.0.closed.run_until_cancelled(work).await
    }

    pub(crate) fn begin_call(&self) -> CallGuard {
        self.change(|entry| entry.calls += 1);
        CallGuard(self.clone())
    }

    pub(crate) fn note_bad_key(&self) {
        self.change(|entry| entry.has_sent_bad_key = true);
    }

    /// Moves the connection to a key's group. A key at its limit loses its oldest idle connection, or is refused if
    /// none is idle.
    pub(crate) fn count_against(&self, key: &str) -> Result<()> {
        let (mut table, id, owner) = (self.0.connections.0.lock(), self.0.id, Owner::Key(key.into()));
        match table.by_owner.get(&owner) {
            Some(ids) if ids.contains(&id) => return Ok(()),
            Some(ids) if ids.len() >= table.max_per_group => {
                let idle = ids.iter().copied().find(|id| table.entries[id].calls == 0);
                let idle = idle.ok_or(Error::TooManyCalls(table.max_per_group))?;
                table.close(idle);
            }
            _ => {}
        }
        if let Some(entry) = table.remove(id) {
            table.insert(id, Entry { owner, ..entry });
        }
        Ok(())
    }

    fn change(&self, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.0.connections.0.lock().entries.get_mut(&self.0.id) {
            change(entry);
        }
    }
}

impl Table {
    fn insert(&mut self, id: u64, entry: Entry) {
        self.unauthenticated.extend(matches!(entry.owner, Owner::Address(_)).then_some(id));
        self.by_owner.entry(entry.owner.clone()).or_default().insert(id);
        self.entries.insert(id, entry);
    }

    fn remove(&mut self, id: u64) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        self.unauthenticated.remove(&id);
        if self.by_owner.get_mut(&entry.owner).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            self.by_owner.remove(&entry.owner);
        }
        Some(entry)
    }

    fn close(&mut self, id: u64) {
        self.remove(id).iter().for_each(|entry| entry.closed.cancel());
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        self.0.change(|entry| entry.calls -= 1);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.connections.0.lock().remove(self.id);
    }
}
