//! Calls the host that has a sandbox, and waits for what hosts do in the background.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use porthole_api::model::RoleInstance;
use porthole_cluster::{HostClient, HostClients, HostEvent, Membership};
use porthole_config::lifecycle::{State, Status};
use porthole_config::{Digest, Name, SandboxId, Size};
use porthole_wire::Role;
use porthole_wire::host::{Answer, Refusal, Request};
use porthole_wire::images::{ImageRequest, Purpose};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Mutex, Notify, broadcast, watch};
use tokio::time::{Instant, timeout_at};

use crate::error::Result;
use crate::host_cache::HostCache;
use crate::placement::Placement;
use crate::store::SandboxRow;
use crate::watch::Watchers;
use crate::write_queue::WriteQueue;

const MAX_QUEUED_EXITS: usize = 4096;
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct Hosts {
    pub(crate) queue: Arc<WriteQueue>,
    pub(crate) watchers: Arc<Watchers>,
    pub(crate) placement: Arc<Placement>,
    pub(crate) clients: HostClients,
    /// Wakes callers that wait for a host to delete a sandbox's files. Also fires when a role disconnects, so that they
    /// stop waiting for a host that is down.
    pub(crate) cleanups: watch::Sender<()>,
    /// Notified when an image may have lost its last use.
    pub(crate) image_released: Notify,
    /// Notified when there may be a snapshot or an image that the archive lacks.
    pub(crate) upload_wanted: Notify,
    /// Held while images are uploaded, since a second attempt at an image replaces the first.
    pub(crate) image_uploads: Mutex<()>,
    max_image_size: Size,
    guest_exits: broadcast::Sender<SandboxId>,
}

impl Hosts {
    pub(crate) fn new(
        queue: &Arc<WriteQueue>,
        membership: Option<Arc<Membership>>,
        max_image_size: Size,
    ) -> Self {
        let guest_exits = broadcast::Sender::new(MAX_QUEUED_EXITS);
        let exits = guest_exits.clone();
        let clients = HostClients::new(membership, move |_, event| {
            if let HostEvent::SlotRemoved { sandbox } = event {
                let _ = exits.send(sandbox);
            }
        });
        Self {
            queue: Arc::clone(queue),
            watchers: Arc::clone(queue.watchers()),
            placement: Arc::clone(&queue.publisher.placement),
            clients,
            cleanups: watch::Sender::default(),
            image_released: Notify::new(),
            upload_wanted: Notify::new(),
            image_uploads: Mutex::default(),
            max_image_size,
            guest_exits,
        }
    }

    /// Returns the sandbox's host. A sandbox with no host is first given the `named` host, or any host that fits.
    pub(crate) async fn assign(&self, row: SandboxRow, named: Option<Name>) -> Result<Name> {
        if let Some(host) = row.host {
            return Ok(host);
        }
        self.await_cleanup(&row.id).await?;
        let (placement, tenant) = (Arc::clone(&self.placement), row.name.tenant.clone());
        // A sandbox whose host was removed starts from its image again. An archived one has its own copy.
        let image = row.settings.spec.image_digest.clone().filter(|_| row.archive_record.is_none());
        let purpose = if row.settings.spec.driver.runs_vm() { Purpose::Vm } else { Purpose::Process };
        let assigned = self.queue.commit(move |tx, changes| {
            let mut row = tx.sandbox_with_id(&row.id)?.ok_or(Refusal::NoSandbox)?;
            if let Some(host) = row.host {
                return Ok(host);
            }
            let host = placement.choose(&row, named.as_ref(), &tx.hosts_cleaning_up(&row.id)?)?;
            row.host = Some(host.clone());
            tx.set_location(&row)?;
            if row.archive_record.is_some() {
                let status = Status { state: State::Hibernated, ..row.status.clone() };
                tx.set_status(&mut row, status, Timestamp::now())?;
            }
            changes.update_sandbox(tx, &row)?;
            Ok(host)
        });
        let host = assigned.await?;
        if let Some(digest) = image
            && let Some((mut cache, manifest)) = self.fetch_image(&host, tenant.clone(), digest).await?
        {
            cache
                .ask(ImageRequest::Prepare { tenant, manifest, purpose, max_size: self.max_image_size })
                .await?;
        }
        Ok(host)
    }

    /// Has `host` fetch an image's missing blobs, if the archive has them. Returns the connection for whose lifetime the
    /// host keeps them, and the image's manifest.
    pub(crate) async fn fetch_image(
        &self,
        host: &Name,
        tenant: Name,
        digest: Digest,
    ) -> Result<Option<(HostCache, String)>> {
        if !self.placement.has_archive(host) {
            return Ok(None);
        }
        let Some(object) = self.queue.read(move |tx| tx.archived_image(&tenant, &digest)).await? else {
            return Ok(None);
        };
        let (mut cache, manifest) = (HostCache::open(&self.clients, host).await?, object.manifest.clone());
        cache.ask(ImageRequest::Fetch(object)).await?;
        Ok(Some((cache, manifest)))
    }

    pub(crate) async fn call(&self, row: &SandboxRow, request: Request) -> Result<Answer> {
        let call = |client: HostClient, id| {
            let request = request.clone();
            async move { client.call(&id, request).await }
        };
        self.with_client(row, call).await
    }

    /// Runs `call` against the sandbox's host. If the sandbox has moved meanwhile, retries against the new host.
    pub(crate) async fn with_client<T, F: Future<Output = Result<T, Refusal>>>(
        &self,
        row: &SandboxRow,
        call: impl Fn(HostClient, SandboxId) -> F,
    ) -> Result<T> {
        let mut row = row.clone();
        loop {
            let (id, host) = (row.id.clone(), self.assign(row, None).await?);
            match call(self.clients.link(&host), id.clone()).await {
                Err(Refusal::NoSandbox) => {}
                outcome => return Ok(outcome?),
            }
            let moved = Some(self.reload(id).await?).filter(|row| row.host != Some(host));
            row = moved.ok_or(Refusal::NoSandbox)?;
        }
    }

    /// Reads a sandbox's current row. Fails as a host would if the sandbox has been deleted.
    pub(crate) async fn reload(&self, id: SandboxId) -> Result<SandboxRow> {
        Ok(self.queue.transact(move |tx| tx.sandbox_with_id(&id)).await?.ok_or(Refusal::NoSandbox)?)
    }

    /// Completes when the sandbox's guest next exits. A killed VM resets no connection, so a reader would not notice.
    pub(crate) fn guest_exit(&self, id: SandboxId) -> impl Future<Output = ()> + use<> {
        let mut exits = self.guest_exits.subscribe();
        async move {
            loop {
                match exits.recv().await {
                    Ok(exited) if exited != id => {}
                    Err(RecvError::Lagged(_)) => {}
                    _ => return,
                }
            }
        }
    }

    /// Waits for hosts to delete the files of a sandbox or snapshot that they no longer have. Returns the hosts that
    /// have not finished in time.
    pub(crate) async fn await_cleanup(&self, id: &SandboxId) -> Result<Vec<RoleInstance>> {
        let (mut cleanups, deadline) = (self.cleanups.subscribe(), Instant::now() + CLEANUP_TIMEOUT);
        loop {
            let id = id.clone();
            let hosts = self.queue.transact(move |tx| tx.hosts_cleaning_up(&id)).await?;
            let streams = Vec::from_iter(hosts.iter().filter_map(|host| self.watchers.of(host, Role::Host)));
            let is_any_up =
                join_all(streams.iter().map(|stream| stream.becomes_ready())).await.contains(&true);
            if !is_any_up || timeout_at(deadline, cleanups.changed()).await.is_err() {
                return Ok(streams.iter().map(|stream| stream.role_instance.clone()).collect());
            }
        }
    }
}
