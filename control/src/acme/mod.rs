//! Keeps certificates for the previews' wildcard and for customers' names. This is control's job, so
//! that the role that faces the internet holds neither the account nor the means to change DNS.

mod client;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use porthole_api::model::CertificateStatus;
use porthole_wire::watch::{Certificate, EdgeChange};
use tokio::sync::Notify;

pub(crate) use self::client::Client;
use crate::error::Result;
use crate::service::Service;

const FIRST_RETRY: SignedDuration = SignedDuration::from_secs(30);
/// Authorities allow only a few failed validations of a name in an hour.
const LONGEST_RETRY: SignedDuration = SignedDuration::from_hours(1);
/// Timers stand still while a machine is suspended, and certificates age on.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Renewals {
    changed: Notify,
    setbacks: Mutex<HashMap<String, Setback>>,
}

struct Setback {
    reason: String,
    pause: SignedDuration,
    retry_at: Timestamp,
}

/// A name that should have a certificate.
struct Need {
    name: String,
    expires_at: Option<Timestamp>,
    due_at: Timestamp,
}

impl Renewals {
    /// For when names may have been added or removed.
    pub(crate) fn look_again(&self) {
        self.changed.notify_one();
    }

    fn record(&self, name: String, outcome: anyhow::Result<()>) {
        let mut setbacks = self.setbacks();
        let earlier = setbacks.remove(&name);
        match outcome {
            Ok(()) => tracing::info!(name, "got a certificate"),
            Err(error) => {
                let reason = porthole_wire::helper::printable(&format!("{error:#}"));
                tracing::warn!(name, reason, "cannot get a certificate");
                let pause = earlier.map_or(FIRST_RETRY, |earlier| LONGEST_RETRY.min(earlier.pause * 4));
                setbacks.insert(name, Setback { reason, pause, retry_at: Timestamp::now() + pause });
            }
        }
    }

    fn setbacks(&self) -> MutexGuard<'_, HashMap<String, Setback>> {
        self.setbacks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) async fn statuses(service: &Arc<Service>) -> Result<Vec<CertificateStatus>> {
    let (needs, _) = survey(service).await?;
    let setbacks = service.renewals.setbacks();
    let status = |Need { name, expires_at, .. }| CertificateStatus {
        failure: setbacks.get(&name).map(|setback| setback.reason.clone()),
        name,
        expires_at,
    };
    Ok(needs.into_iter().map(status).collect())
}

pub(crate) async fn keep_renewed(service: Arc<Service>, client: Arc<Client>) {
    loop {
        let pause = renew_next(&service, &client).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot look after certificates");
            FIRST_RETRY.unsigned_abs()
        });
        let _ = tokio::time::timeout(pause.min(LONGEST_SLEEP), service.renewals.changed.notified()).await;
    }
}

/// Gets the certificate that is most overdue, if one is. Returns how long there is nothing to do.
async fn renew_next(service: &Arc<Service>, client: &Client) -> Result<Duration> {
    let (needs, unneeded) = survey(service).await?;
    service.renewals.setbacks().retain(|name, _| needs.iter().any(|need| need.name == *name));
    for name in unneeded {
        service
            .change(move |tx, news| {
                tx.delete_certificate(&name).map(|()| news.edge.push(EdgeChange::CertificateDropped { name }))
            })
            .await?;
    }

    let Some(Need { name, due_at, .. }) = needs.into_iter().min_by_key(|need| need.due_at) else {
        return Ok(LONGEST_SLEEP);
    };
    if let Ok(wait) = Duration::try_from(due_at.duration_since(Timestamp::now())) {
        return Ok(wait);
    }
    let renew = async {
        let (certificate, directory) = (client.order(service, &name).await?, client.directory());
        anyhow::ensure!(
            lifetime(&certificate).is_some_and(|(due_at, _)| due_at > Timestamp::now()),
            "the authority sent one that is old or unreadable"
        );
        service
            .change(move |tx, news| {
                tx.put_certificate(&certificate, &directory)
                    .map(|()| news.edge.push(EdgeChange::Certificate(certificate)))
            })
            .await?;
        Ok(())
    };
    let outcome = renew.await;
    service.renewals.record(name, outcome);
    Ok(Duration::ZERO)
}

/// The names that need a certificate, and those that have one and no longer need it.
async fn survey(service: &Arc<Service>) -> Result<(Vec<Need>, Vec<String>)> {
    let Some(acme) = &service.settings.acme else { return Ok(Default::default()) };
    let (domains, held) = service.transact(|tx| Ok((tx.domains()?, tx.certificates()?))).await?;
    let mut held: HashMap<_, _> = held.into_iter().map(|held| (held.0.name.clone(), held)).collect();
    let wildcard = acme.dns_hook.as_ref().map(|_| format!("*.{}", service.settings.edge.domain));

    let setbacks = service.renewals.setbacks();
    let needs = wildcard.into_iter().chain(domains).map(|name| {
        // One from another authority, such as a staging one, is shown until it has been replaced.
        let current = held.remove(&name).filter(|(_, directory)| *directory == acme.directory.to_string());
        let (due_at, expires_at) = current.and_then(|(certificate, _)| lifetime(&certificate)).unzip();
        let due_at =
            due_at.max(setbacks.get(&name).map(|setback| setback.retry_at)).unwrap_or(Timestamp::UNIX_EPOCH);
        Need { name, expires_at, due_at }
    });
    Ok((needs.collect(), held.into_keys().collect()))
}

/// When a certificate is due for renewal, which is after two thirds of its life, and when it expires.
fn lifetime(certificate: &Certificate) -> Option<(Timestamp, Timestamp)> {
    let (_, leaf) = x509_parser::pem::parse_x509_pem(certificate.chain.as_bytes()).ok()?;
    let validity = leaf.parse_x509().ok()?.validity().clone();
    let (start, end) = (validity.not_before.timestamp(), validity.not_after.timestamp());
    Some((Timestamp::from_second(start + (end - start) * 2 / 3).ok()?, Timestamp::from_second(end).ok()?))
}
