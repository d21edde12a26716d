//! Orders, renews and deletes certificates, each at the time that its [`Schedule`] gives.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use porthole_api::model::CertificateStatus;
use porthole_wire::helper::printable;
use porthole_wire::watch::{Certificate, EdgeChange};
use tokio::sync::Notify;

use super::client::AcmeClient;
use super::schedule::{Schedule, Window};
use super::transport::RetryAfter;
use crate::error::Result;
use crate::installation::Installation;
use crate::random;
use crate::write_queue::WriteQueue;

const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// Bounds a sleep, because timers stop while a machine is suspended and certificates go on ageing.
const MAX_SLEEP: Duration = Duration::from_secs(600);
/// How long polls for renewal information may keep a new domain's order waiting.
const POLLING_SLICE: Duration = Duration::from_secs(10);

pub(crate) struct Renewals {
    queue: Arc<WriteQueue>,
    installation: Arc<Installation>,
    changed: Notify,
    /// Not stored, so that a reload is the operator's way to retry at once.
    states: Mutex<HashMap<String, NameState>>,
    /// Until then the authority is overloaded, and gets no request.
    paused_until: Mutex<Option<Timestamp>>,
}

#[derive(Default)]
struct NameState {
    schedule: Schedule,
    failure: Option<String>,
}

/// A name that should have a certificate.
struct Wanted {
    name: String,
    certificate: Option<Certificate>,
    validity: Option<Window>,
    order_at: Timestamp,
    poll_at: Option<Timestamp>,
}

impl Renewals {
    pub(crate) fn new(queue: Arc<WriteQueue>, installation: Arc<Installation>) -> Self {
        Self {
            queue,
            installation,
            changed: Notify::new(),
            states: Mutex::default(),
            paused_until: Mutex::default(),
        }
    }

    /// Call this when custom domains may have been added or removed.
    pub(crate) fn wake(&self) {
        self.changed.notify_one();
    }

    pub(crate) async fn statuses(&self) -> Result<Vec<CertificateStatus>> {
        let (wanted_names, _) = self.list_wanted().await?;
        let states = self.states.lock();
        let status = |Wanted { name, validity, .. }| CertificateStatus {
            failure: states.get(&name).and_then(|state| state.failure.clone()),
            name,
            expires_at: validity.map(|validity| validity.end),
        };
        Ok(wanted_names.into_iter().map(status).collect())
    }

    pub(crate) async fn keep_renewed(self: Arc<Self>, client: Arc<AcmeClient>) {
        loop {
            let idle = self.do_next(&client).await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot renew certificates");
                STORE_RETRY_INTERVAL
            });
            let _ = tokio::time::timeout(idle.min(MAX_SLEEP), self.changed.notified()).await;
        }
    }

    /// Orders the most overdue certificate, or else polls for renewal information. Returns the time until there may be
    /// more to do.
    async fn do_next(&self, client: &AcmeClient) -> Result<Duration> {
        let (wanted_names, unneeded) = self.list_wanted().await?;
        for name in unneeded {
            let deleted = self.queue.apply(move |tx, changes| {
                tx.delete_certificate(&name)?;
                changes.edge.push(EdgeChange::CertificateDropped { name });
                Ok(())
            });
            deleted.await?;
        }
        let names: HashSet<_> = wanted_names.iter().map(|wanted| &wanted.name).collect();
        self.states.lock().retain(|name, _| names.contains(name));

        let Some(first) = wanted_names.iter().min_by_key(|wanted| wanted.order_at) else {
            return Ok(MAX_SLEEP);
        };
        let next =
            wanted_names.iter().filter_map(|wanted| wanted.poll_at).fold(first.order_at, Timestamp::min);
        let (next, now) = (next.max(self.paused_until.lock().unwrap_or(next)), Timestamp::now());
        if next > now {
            return Ok(next.duration_since(now).unsigned_abs());
        } else if first.order_at <= now {
            self.order(client, first).await;
        } else {
            let is_due = |wanted: &&Wanted| wanted.poll_at.is_some_and(|poll_at| poll_at <= now);
            self.poll(client, wanted_names.iter().filter(is_due).collect()).await;
        }
        Ok(Duration::ZERO)
    }

    async fn order(&self, client: &AcmeClient, wanted: &Wanted) {
        let name = &wanted.name;
        let ordered = async {
            let certificate = client.order(&self.queue, name, wanted.certificate.as_ref()).await?;
            let due_at = Schedule::default().order_at(validity(&certificate).as_ref());
            anyhow::ensure!(
                due_at > Timestamp::now(),
                "the authority sent a certificate that is old or unreadable"
            );
            let directory = client.directory();
            let stored = self.queue.apply(move |tx, changes| {
                tx.put_certificate(&certificate, &directory)?;
                changes.edge.push(EdgeChange::Certificate(certificate));
                Ok(())
            });
            Ok(stored.await.map(drop)?)
        };
        let (outcome, retry_after, now) = (ordered.await, self.take_retry_after(client), Timestamp::now());
        let mut states = self.states.lock();
        let state = states.entry(name.clone()).or_default();
        match outcome {
            Ok(()) => {
                tracing::info!(name, "got a certificate");
                *state = NameState { schedule: Schedule::issued(now), failure: None };
            }
            Err(error) => {
                let retry_at =
                    state.schedule.record_failure(wanted.validity.as_ref(), retry_after.this_name, now);
                let reason = format!("{} (next attempt at {retry_at:.0})", printable(&format!("{error:#}")));
                tracing::warn!(name, reason, "cannot get a certificate");
                state.failure = Some(reason);
            }
        }
    }

    async fn poll(&self, client: &AcmeClient, due: Vec<&Wanted>) {
        let account = client.account(&self.queue).await;
        let started = Instant::now();
        for Wanted { name, certificate, .. } in due {
            let window = match (&account, certificate) {
                (Ok(account), Some(certificate)) => AcmeClient::suggested_window(account, certificate).await,
                (Ok(_), None) => Ok(None),
                (Err(error), _) => Err(anyhow::anyhow!("{error:#}")),
            };
            let (retry_after, now) = (self.take_retry_after(client), Timestamp::now());
            let mut states = self.states.lock();
            let schedule = &mut states.entry(name.clone()).or_default().schedule;
            match window {
                Ok(window) => {
                    let random = f64::from(u32::from_ne_bytes(random::bytes())) / f64::from(u32::MAX);
                    schedule.record_poll(window, retry_after.this_name, random, now);
                }
                Err(error) => {
                    let reason = printable(&format!("{error:#}"));
                    tracing::warn!(name, reason, "cannot get renewal information");
                    schedule.record_failed_poll(retry_after.this_name, now);
                }
            }
            if retry_after.all_names.is_some() || started.elapsed() > POLLING_SLICE {
                break;
            }
        }
    }

    fn take_retry_after(&self, client: &AcmeClient) -> RetryAfter {
        let retry_after = client.take_retry_after();
        *self.paused_until.lock() = retry_after.all_names;
        retry_after
    }

    /// Returns the names that need a certificate, and the names whose stored certificates are no longer needed.
    async fn list_wanted(&self) -> Result<(Vec<Wanted>, Vec<String>)> {
        let Some(acme) = &self.installation.settings.acme else { return Ok(Default::default()) };
        let (domains, held) = self.queue.transact(|tx| Ok((tx.domains()?, tx.certificates()?))).await?;
        let mut held: HashMap<_, _> = held.into_iter().map(|held| (held.0.name.clone(), held)).collect();
        let wildcard =
            acme.dns_hook.as_ref().map(|_| format!("*.{}", self.installation.settings.edge.domain));

        let (states, unscheduled, now) = (self.states.lock(), Schedule::default(), Timestamp::now());
        let wanted_names = wildcard.into_iter().chain(domains).map(|name| {
            // A certificate from another directory, such as a staging one, is due at once. The edge serves it until it is
            // replaced.
            let current =
                held.remove(&name).filter(|(_, directory)| *directory == acme.directory.to_string());
            let certificate = current.map(|(certificate, _)| certificate);
            let validity = certificate.as_ref().and_then(validity);
            let schedule = states.get(&name).map_or(&unscheduled, |state| &state.schedule);
            let poll_at = validity.as_ref().and_then(|validity| schedule.poll_at(validity, now));
            Wanted { name, certificate, order_at: schedule.order_at(validity.as_ref()), poll_at, validity }
        });
        Ok((wanted_names.collect(), held.into_keys().collect()))
    }
}

fn validity(certificate: &Certificate) -> Option<Window> {
    let (_, leaf) = x509_parser::pem::parse_x509_pem(certificate.chain.as_bytes()).ok()?;
    let validity = leaf.parse_x509().ok()?.validity().clone();
    let (start, end) = (validity.not_before.timestamp(), validity.not_after.timestamp());
    Some(Timestamp::from_second(start).ok()?..Timestamp::from_second(end).ok()?)
}
