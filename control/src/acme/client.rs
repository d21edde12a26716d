//! Orders one certificate: a wildcard by DNS-01 through the operator's hook, any other name by HTTP-01
//! through the edge.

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

use crate::service::Service;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// A hook may wait for its record to spread.
const HOOK_TIMEOUT: Duration = Duration::from_secs(600);
const POLLING: RetryPolicy = RetryPolicy::new().timeout(Duration::from_secs(120));

pub(crate) struct Client {
    settings: settings::Acme,
    http: Http,
}

/// Something that has been published for the authority to find, and must be taken down again.
enum Proof {
    Record { name: String, value: String },
    Page { token: String, answer: String },
}

impl Client {
    pub(crate) fn new(settings: &settings::Acme) -> Result<Self> {
        let tls = tls::client_config(tls::roots_with(&settings.extra_roots)?);
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1().build();
        let http = Http(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector));
        Ok(Self { settings: settings.clone(), http })
    }

    pub(super) fn directory(&self) -> String {
        self.settings.directory.to_string()
    }

    pub(super) async fn order(&self, service: &Arc<Service>, name: &str) -> Result<Certificate> {
        let account =
            self.account(service).await.with_context(|| format!("no account at {}", self.directory()))?;
        let mut order = account.new_order(&NewOrder::new(&[Identifier::Dns(name.into())])).await?;

        let mut proofs = Vec::new();
        let validated = self.validate(service, &mut order, name, &mut proofs).await;
        for proof in &proofs {
            if let Err(error) = self.publish(service, proof, false).await {
                tracing::warn!(name, "cannot take a challenge down: {error:#}");
            }
        }
        validated?;
        let key = Secret::new(order.finalize().await?);
        Ok(Certificate { name: name.into(), chain: order.poll_certificate(&POLLING).await?, key })
    }

    async fn validate(
        &self,
        service: &Arc<Service>,
        order: &mut Order,
        name: &str,
        proofs: &mut Vec<Proof>,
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
            proofs.push(match zone {
                Some(zone) => {
                    Proof::Record { name: format!("_acme-challenge.{zone}"), value: key.dns_value() }
                }
                None => Proof::Page { token: challenge.token.clone(), answer: key.as_str().into() },
            });
            self.publish(service, &proofs[proofs.len() - 1], true).await?;
            challenge.set_ready().await?;
        }
        if matches!(order.poll_ready(&POLLING).await, Ok(OrderStatus::Ready)) {
            return Ok(());
        }
        // The order only says that it failed. Its challenge says why.
        let mut authorizations = order.authorizations();
        while let Some(mut authorization) = authorizations.next().await.transpose()? {
            if let Some(problem) = authorization
                .refresh()
                .await?
                .challenges
                .iter()
                .find_map(|challenge| challenge.error.as_ref())
            {
                bail!(
                    "the authority could not validate the name: {}",
                    problem.detail.as_deref().unwrap_or("it gave no reason")
                );
            }
        }
        bail!("the authority did not validate the name in time")
    }

    async fn publish(&self, service: &Arc<Service>, proof: &Proof, is_up: bool) -> Result<()> {
        match proof {
            Proof::Record { name, value } => {
                self.run_hook([if is_up { "set" } else { "clear" }, name, value]).await
            }
            Proof::Page { token, answer } => {
                let challenge =
                    EdgeChange::Challenge { token: token.clone(), answer: is_up.then(|| answer.clone()) };
                let told = service.change(|_, news| {
                    news.edge.push(challenge);
                    Ok(())
                });
                // An edge that is down gets no traffic, so the authority will find another.
                ensure!(
                    told.await?.unconfirmed.len() < service.feeds.with_role(Role::Edge).len(),
                    "no edge is running"
                );
                Ok(())
            }
        }
    }

    async fn run_hook(&self, arguments: [&str; 3]) -> Result<()> {
        let hook = self.settings.dns_hook.as_ref().context("a wildcard needs [acme] dns_hook")?;
        let mut command = Command::new(hook);
        let running = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output();
        let output =
            timeout(HOOK_TIMEOUT, running).await.context("the DNS hook took too long")?.with_context(
                || format!("cannot run {} as user {}", hook.display(), rustix::process::getuid().as_raw()),
            )?;
        ensure!(
            output.status.success(),
            "the DNS hook failed ({}): {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }

    async fn account(&self, service: &Arc<Service>) -> Result<Account> {
        let (builder, directory) =
            (Account::builder_with_http(Box::new(self.http.clone())), self.directory());
        let stored = service.transact({
            let directory = directory.clone();
            move |tx| tx.acme_account(&directory)
        });
        if let Some(credentials) = stored.await? {
            return Ok(builder.from_credentials(serde_json::from_str(credentials.expose())?).await?);
        }
        let contact = self.settings.email.as_ref().map(|email| format!("mailto:{email}"));
        let contact = contact.as_deref();
        let new = NewAccount {
            contact: contact.as_slice(),
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let (account, credentials) = builder.create(&new, directory.clone(), None).await?;
        let credentials = Secret::new(serde_json::to_string(&credentials)?);
        service.transact(move |tx| tx.put_acme_account(&directory, &credentials)).await?;
        Ok(account)
    }
}

#[derive(Clone)]
struct Http(hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, BodyWrapper<Bytes>>);

impl HttpClient for Http {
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
