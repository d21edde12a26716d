//! Orders one certificate: a wildcard by DNS-01 through the operator's hook, and any other name by HTTP-01 through
//! the edge.

use std::pin::Pin;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use instant_acme::{
    Account, AuthorizationStatus, BodyWrapper, BytesResponse, ChallengeType, HttpClient, Identifier,
    NewAccount, NewOrder, Order, OrderStatus, RetryPolicy,
};
use porthole_config::{Secret, settings};
use porthole_runtime::tls;
use porthole_wire::Role;
use porthole_wire::watch::{Certificate, EdgeChange};
use tokio::process::Command;
use tokio::time::timeout;

use crate::write_queue::WriteQueue;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Long, because a hook may wait for its DNS record to propagate.
const HOOK_TIMEOUT: Duration = Duration::from_secs(600);
const POLLING: RetryPolicy = RetryPolicy::new().timeout(Duration::from_secs(120));

pub(crate) struct AcmeClient {
    settings: settings::Acme,
    http: HttpsClient,
}

/// A response to a challenge, which is published for the authority and must be removed afterwards.
enum ChallengeResponse {
    Dns { name: String, value: String },
    Http { token: String, answer: String },
}

impl AcmeClient {
    pub(crate) fn new(settings: &settings::Acme) -> Result<Self> {
        let tls = tls::client_config(tls::roots_with(&settings.extra_roots)?);
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1().build();
        let http =
            HttpsClient(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector));
        Ok(Self { settings: settings.clone(), http })
    }

    pub(super) fn directory(&self) -> String {
        self.settings.directory.to_string()
    }

    pub(super) async fn order(&self, queue: &Arc<WriteQueue>, name: &str) -> Result<Certificate> {
        let account =
            self.account(queue).await.with_context(|| format!("no account at {}", self.directory()))?;
        let mut order = account.new_order(&NewOrder::new(&[Identifier::Dns(name.into())])).await?;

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

    async fn account(&self, queue: &Arc<WriteQueue>) -> Result<Account> {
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

#[derive(Clone)]
struct HttpsClient(hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, BodyWrapper<Bytes>>);

impl HttpClient for HttpsClient {
    fn request(
        &self,
        request: http::Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        let response = self.0.request(request);
        let whole = async {
            let (head, body) = response.await?.into_parts();
            let body = http_body_util::BodyExt::collect(body).await?.to_bytes();
            anyhow::Ok(http::Response::from_parts(head, http_body_util::Full::new(body)).into())
        };
        Box::pin(async {
            let outcome = timeout(REQUEST_TIMEOUT, whole).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
            outcome.map_err(|error| instant_acme::Error::Other(format!("{error:#}").into()))
        })
    }
}
