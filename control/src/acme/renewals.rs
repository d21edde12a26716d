//! Decides which certificates to order, renew and delete, and when to retry.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use porthole_api::model::CertificateStatus;
use porthole_wire::watch::{Certificate, EdgeChange};
use tokio::sync::Notify;

use super::client::AcmeClient;
use crate::error::Result;
use crate::installation::Installation;
use crate::write_queue::WriteQueue;

const MIN_BACKOFF: SignedDuration = SignedDuration::from_secs(30);
/// Authorities allow only a few failed validations of a name in an hour.
const MAX_BACKOFF: SignedDuration = SignedDuration::from_hours(1);
/// Bounds a sleep, because timers stop while a machine is suspended and certificates go on ageing.
const MAX_SLEEP: Duration = Duration::from_secs(600);

pub(crate) struct Renewals {
    queue: Arc<WriteQueue>,
    installation: Arc<Installation>,
    changed: Notify,
    failures: Mutex<HashMap<String, Failure>>,
}

struct Failure {
    reason: String,
    backoff: SignedDuration,
    retry_at: Timestamp,
}

/// A name that should have a certificate.
struct Wanted {
    name: String,
    expires_at: Option<Timestamp>,
    due_at: Timestamp,
}

impl Renewals {
    pub(crate) fn new(queue: Arc<WriteQueue>, installation: Arc<Installation>) -> Self {
        Self { queue, installation, changed: Notify::new(), failures: Mutex::default() }
    }

    /// Call this when custom domains may have been added or removed.
    pub(crate) fn wake(&self) {
        self.changed.notify_one();
    }

    fn record(&self, name: String, outcome: anyhow::Result<()>) {
        let mut failures = self.failures.lock();
        let earlier = failures.remove(&name);
        match outcome {
            Ok(()) => tracing::info!(name, "got a certificate"),
            Err(error) => {
                let reason = porthole_wire::helper::printable(&format!("{error:#}"));
                tracing::warn!(name, reason, "cannot get a certificate");
                let backoff = earlier.map_or(MIN_BACKOFF, |earlier| MAX_BACKOFF.min(earlier.backoff * 4));
                failures.insert(name, Failure { reason, backoff, retry_at: Timestamp::now() + backoff });
            }
        }
    }

    pub(crate) async fn statuses(&self) -> Result<Vec<CertificateStatus>> {
        let (wanted_names, _) = self.list_wanted().await?;
        let failures = self.failures.lock();
        let status = |Wanted { name, expires_at, .. }| CertificateStatus {
            failure: failures.get(&name).map(|failure| failure.reason.clone()),
            name,
            expires_at,
        };
        Ok(wanted_names.into_iter().map(status).collect())
    }

    pub(crate) async fn keep_renewed(self: Arc<Self>, client: Arc<AcmeClient>) {
        loop {
            let idle = self.renew_next(&client).await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot renew certificates");
                MIN_BACKOFF.unsigned_abs()
            });
            let _ = tokio::time::timeout(idle.min(MAX_SLEEP), self.changed.notified()).await;
        }
    }

    /// Orders the most overdue certificate, if any is due. Returns the time until there may be more to do.
    async fn renew_next(&self, client: &AcmeClient) -> Result<Duration> {
        let (wanted_names, unneeded) = self.list_wanted().await?;
        self.failures.lock().retain(|name, _| wanted_names.iter().any(|wanted| wanted.name == *name));
        for name in unneeded {
            let deleted = self.queue.apply(move |tx, changes| {
                tx.delete_certificate(&name)?;
                changes.edge.push(EdgeChange::CertificateDropped { name });
                Ok(())
            });
            deleted.await?;
        }

        let earliest = wanted_names.into_iter().min_by_key(|wanted| wanted.due_at);
        let Some(Wanted { name, due_at, .. }) = earliest else { return Ok(MAX_SLEEP) };
        if let Ok(wait) = Duration::try_from(due_at.duration_since(Timestamp::now())) {
            return Ok(wait);
        }
        let renew = async {
            let (certificate, directory) = (client.order(&self.queue, &name).await?, client.directory());
            let is_fresh = lifetime(&certificate).is_some_and(|(due_at, _)| due_at > Timestamp::now());
            anyhow::ensure!(is_fresh, "the authority sent a certificate that is old or unreadable");
            let stored = self.queue.apply(move |tx, changes| {
                tx.put_certificate(&certificate, &directory)?;
                changes.edge.push(EdgeChange::Certificate(certificate));
                Ok(())
            });
            Ok(stored.await.map(drop)?)
        };
        let outcome = renew.await;
        self.record(name, outcome);
        Ok(Duration::ZERO)
    }

    /// Returns the names that need a certificate, and the names whose stored certificates are no longer needed.
    async fn list_wanted(&self) -> Result<(Vec<Wanted>, Vec<String>)> {
        let Some(acme) = &self.installation.settings.acme else { return Ok(Default::default()) };
        let (domains, held) = self.queue.transact(|tx| Ok((tx.domains()?, tx.certificates()?))).await?;
        let mut held: HashMap<_, _> = held.into_iter().map(|held| (held.0.name.clone(), held)).collect();
        let wildcard =
            acme.dns_hook.as_ref().map(|_| format!("*.{}", self.installation.settings.edge.domain));

        let failures = self.failures.lock();
        let wanted_names = wildcard.into_iter().chain(domains).map(|name| {
            // A certificate from another directory, such as a staging one, is due at once. The edge serves it until it is
            // replaced.
            let current =
                held.remove(&name).filter(|(_, directory)| *directory == acme.directory.to_string());
            let (due_at, expires_at) = current.and_then(|(certificate, _)| lifetime(&certificate)).unzip();
            let retry_at = failures.get(&name).map(|failure| failure.retry_at);
            Wanted { name, expires_at, due_at: due_at.max(retry_at).unwrap_or(Timestamp::UNIX_EPOCH) }
        });
        Ok((wanted_names.collect(), held.into_keys().collect()))
    }
}

/// When a certificate is due for renewal, which is after two thirds of its life, and when it expires.
fn lifetime(certificate: &Certificate) -> Option<(Timestamp, Timestamp)> {
    let (_, leaf) = x509_parser::pem::parse_x509_pem(certificate.chain.as_bytes()).ok()?;
    let validity = leaf.parse_x509().ok()?.validity().clone();
    let (start, end) = (validity.not_before.timestamp(), validity.not_after.timestamp());
    Some((Timestamp::from_second(start + (end - start) * 2 / 3).ok()?, Timestamp::from_second(end).ok()?))
}
