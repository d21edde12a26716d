//! Orders one certificate: a wildcard by DNS-01 through the operator's hook, and any other name by HTTP-01 through
//! the edge.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use instant_acme::{
    Account, AuthorizationStatus, CertificateIdentifier, ChallengeType, Error, Identifier, NewAccount,
    NewOrder, Order, OrderStatus, RetryPolicy,
};
use jiff::Timestamp;
use porthole_config::{Secret, settings};
use porthole_runtime::tls;
use porthole_wire::Role;
use porthole_wire::watch::{Certificate, EdgeChange};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::process::Command;
use tokio::time::timeout;

use super::schedule::Window;
use super::transport::{RetryAfter, Transport};
use crate::write_queue::WriteQueue;

/// Long, because a hook may wait for its DNS record to propagate.
const HOOK_TIMEOUT: Duration = Duration::from_secs(600);
const POLLING: RetryPolicy = RetryPolicy::new().timeout(Duration::from_secs(120));

pub(crate) struct AcmeClient {
    settings: settings::Acme,
    http: Transport,
}

/// A response to a challenge, which is published for the authority and must be removed afterwards.
enum ChallengeResponse {
    Dns { name: String, value: String },
    Http { token: String, answer: String },
}

impl AcmeClient {
    pub(crate) fn new(settings: &settings::Acme) -> Result<Self> {
        let tls = tls::client_config(tls::roots_with(&settings.extra_roots)?);
        Ok(Self { settings: settings.clone(), http: Transport::new(tls) })
    }

    pub(super) fn directory(&self) -> String {
        self.settings.directory.to_string()
    }

    /// What the authority has asked for since the last call.
    pub(super) fn take_retry_after(&self) -> RetryAfter {
        self.http.take_retry_after()
    }

    /// When the authority would like a certificate renewed (ARI, RFC 9773). `None` if it does not offer that.
    pub(super) async fn suggested_window(
        account: &Account,
        certificate: &Certificate,
    ) -> Result<Option<Window>> {
        let Some(identifier) = identifier(certificate) else { return Ok(None) };
        let info = match account.renewal_info(&identifier).await {
            Err(Error::Unsupported(_)) => return Ok(None),
            outcome => outcome?.0,
        };
        if let Some(url) = &info.explanation_url {
            let url = porthole_wire::helper::printable(url);
            tracing::info!(name = certificate.name, url, "the authority explains when to renew");
        }
        let start = Timestamp::from_second(info.suggested_window.start.unix_timestamp())?;
        let end = Timestamp::from_second(info.suggested_window.end.unix_timestamp())?;
        ensure!(start < end, "the suggested window is empty");
        Ok(Some(start..end))
    }

    pub(super) async fn order(
        &self,
        queue: &Arc<WriteQueue>,
        name: &str,
        replaced: Option<&Certificate>,
    ) -> Result<Certificate> {
        let account =
            self.account(queue).await.with_context(|| format!("no account at {}", self.directory()))?;
        let mut order = new_order(&account, name, replaced).await?;

        let mut responses = Vec::new();
        let validated = self.validate(queue, &mut order, name, &mut responses).await;
        for response in &responses {
            if let Err(error) = self.publish(queue, response, false).await {
                tracing::warn!(name, "cannot remove a challenge: {error:#}");
            }
        }
        validated?;
        let key = Secret::new(order.finalize().await?);
        Ok(Certificate { name: name.into(), chain: order.poll_certificate(&POLLING).await?, key })
    }

    async fn validate(
        &self,
        queue: &Arc<WriteQueue>,
        order: &mut Order,
        name: &str,
        responses: &mut Vec<ChallengeResponse>,
    ) -> Result<()> {
        let zone = name.strip_prefix("*.");
        let mut authorizations = order.authorizations();
        while let Some(mut authorization) = authorizations.next().await.transpose()? {
            if authorization.status != AuthorizationStatus::Pending {
                continue;
            }
            let kind = if zone.is_some() { ChallengeType::Dns01 } else { ChallengeType::Http01 };
            let mut challenge =
                authorization.challenge(kind).context("the authority offers no challenge that fits")?;
            let key = challenge.key_authorization();
            responses.push(match zone {
                Some(zone) => {
                    ChallengeResponse::Dns { name: format!("_acme-challenge.{zone}"), value: key.dns_value() }
                }
                None => {
                    ChallengeResponse::Http { token: challenge.token.clone(), answer: key.as_str().into() }
                }
            });
            self.publish(queue, &responses[responses.len() - 1], true).await?;
            challenge.set_ready().await?;
        }
        if matches!(order.poll_ready(&POLLING).await, Ok(OrderStatus::Ready)) {
            return Ok(());
        }
        // The order says only that it failed. The reason is in its challenge.
        let mut authorizations = order.authorizations();
        while let Some(mut authorization) = authorizations.next().await.transpose()? {
            let challenges = &authorization.refresh().await?.challenges;
            if let Some(problem) = challenges.iter().find_map(|challenge| challenge.error.as_ref()) {
                let reason = problem.detail.as_deref().unwrap_or("it gave no reason");
                bail!("the authority could not validate the name: {reason}");
            }
        }
        bail!("the authority did not validate the name in time")
    }

    async fn publish(
        &self,
        queue: &Arc<WriteQueue>,
        response: &ChallengeResponse,
        is_present: bool,
    ) -> Result<()> {
        match response {
            ChallengeResponse::Dns { name, value } => {
                self.run_hook([if is_present { "set" } else { "clear" }, name, value]).await
            }
            ChallengeResponse::Http { token, answer } => {
                let (token, answer) = (token.clone(), is_present.then(|| answer.clone()));
                let applied = queue.apply(|_, changes| {
                    changes.edge.push(EdgeChange::Challenge { token, answer });
                    Ok(())
                });
                // One edge is enough: an edge that is down gets no traffic, so the authority reaches another edge.
                let unconfirmed = applied.await?.unconfirmed.len();
                ensure!(unconfirmed < queue.watchers().with_role(Role::Edge).len(), "no edge is running");
                Ok(())
            }
        }
    }

    async fn run_hook(&self, arguments: [&str; 3]) -> Result<()> {
        let hook = self.settings.dns_hook.as_ref().context("a wildcard needs [acme] dns_hook")?;
        let mut command = Command::new(hook);
        let running = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output();
        let output = timeout(HOOK_TIMEOUT, running).await.context("the DNS hook took too long")?;
        let user = rustix::process::getuid().as_raw();
        let output = output.with_context(|| format!("cannot run {} as user {user}", hook.display()))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "the DNS hook failed ({}): {errors}", output.status);
        Ok(())
    }

    pub(super) async fn account(&self, queue: &Arc<WriteQueue>) -> Result<Account> {
        let (builder, directory) =
            (Account::builder_with_http(Box::new(self.http.clone())), self.directory());
        let url = directory.clone();
        if let Some(credentials) = queue.transact(move |tx| tx.acme_account(&url)).await? {
            return Ok(builder.from_credentials(serde_json::from_str(credentials.expose())?).await?);
        }
        let contact = self.settings.email.as_ref().map(|email| format!("mailto:{email}"));
        let contact = contact.as_deref();
        let contact = contact.as_slice();
        let new = NewAccount { contact, terms_of_service_agreed: true, only_return_existing: false };
        let (account, credentials) = builder.create(&new, directory.clone(), None).await?;
        let credentials = Secret::new(serde_json::to_string(&credentials)?);
        queue.transact(move |tx| tx.put_acme_account(&directory, &credentials)).await?;
        Ok(account)
    }
}

fn identifier(certificate: &Certificate) -> Option<CertificateIdentifier<'static>> {
    let leaf = CertificateDer::from_pem_slice(certificate.chain.as_bytes()).ok()?;
    Some(CertificateIdentifier::try_from(&leaf).ok()?.into_owned())
}

/// Tells the authority which certificate the order replaces, which exempts a renewal from its rate limits.
async fn new_order(account: &Account, name: &str, replaced: Option<&Certificate>) -> Result<Order> {
    let names = [Identifier::Dns(name.into())];
    if let Some(replaced) = replaced.and_then(identifier) {
        match account.new_order(&NewOrder::new(&names).replaces(replaced)).await {
            Ok(order) => return Ok(order),
            Err(Error::Api(problem)) if matches!(problem.status, Some(429 | 503)) => {
                return Err(problem.into());
            }
            // The authority may lack ARI, fail to find the certificate, or count it as replaced by an order that failed.
            Err(error) => tracing::debug!(name, %error, "cannot order a replacement"),
        }
    }
    Ok(account.new_order(&NewOrder::new(&names)).await?)
}
