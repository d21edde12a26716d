//! A guest's HTTP requests, in the clear or intercepted. Each one is judged on its own.

use std::sync::Arc;

use http::request::Parts;
use http::uri::Authority;
use http::{Request, Response};
use porthole_config::{HostName, Port, SandboxId};
use porthole_plugin_host::Grant;
use tokio::io::{AsyncRead, AsyncWrite};

use super::Shared;
use super::sandbox::{Destination, Permit, Purpose, Rules, Sandbox};
use crate::failure::{Code, Failure};
use crate::forward::{self, Body, Inbound, Protocol, Unanswered, Upstream};

/// What is known of the connection that requests arrive on.
pub(super) struct Channel {
    pub(super) shared: Arc<Shared>,
    pub(super) sandbox: SandboxId,
    pub(super) port: Port,
    /// The name for which TLS was ended, if it was.
    pub(super) server_name: Option<HostName>,
}

pub(super) async fn serve(
    guest: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    protocol: Protocol,
    channel: Channel,
) {
    let channel = Arc::new(channel);
    let answer = |request| {
        let channel = Arc::clone(&channel);
        async move { channel.answer(request).await.unwrap_or_else(|failure| failure.as_problem()) }
    };
    forward::serve(guest, protocol, answer).await;
}

impl Channel {
    /// The phases of a request: name, judge, inject, send, relay.
    async fn answer(&self, request: Request<Body>) -> Result<Response<Body>, Failure> {
        let Inbound { head, authority, body, upgrade } = Inbound::new(request)?;
        let sandbox = self.shared.directory.sandbox(&self.sandbox)?;
        let rules = sandbox.rules();

        let destination = self.name(&rules, &authority)?;
        let permit = rules.judge(&destination)?;
        let head = self.inject(&rules, &destination, head).await?;
        let response = self.send(&sandbox, &permit, Request::from_parts(head, body)).await?;
        forward::relay(response, upgrade, ())
    }

    fn name(&self, rules: &Rules, authority: &Authority) -> Result<Destination, Failure> {
        let host = authority
            .host()
            .parse()
            .map_err(|_| rules.deny(authority, "hosts are allowed by name, not by address"))?;
        match &self.server_name {
            Some(server_name) if *server_name != host => {
                Err(rules.deny(authority, format_args!("the TLS connection was made for {server_name}")))
            }
            _ => Ok(Destination { host, port: self.port }),
        }
    }

    async fn inject(
        &self,
        rules: &Rules,
        destination: &Destination,
        mut head: Parts,
    ) -> Result<Parts, Failure> {
        let Shared { directory, plugins, .. } = &*self.shared;
        let egress = &rules.egress;
        for injection in rules
            .injections(destination)
            .into_iter()
            .filter(|injection| self.has_tls() || injection.plaintext)
        {
            let plugin = &injection.plugin;
            if head.method == http::Method::TRACE {
                return Err(rules.deny(destination, "TRACE would echo the injected key"));
            }
            let secrets = injection.secrets.iter().map(|(alias, stored)| {
                match directory.secret(&egress.name.sibling(stored)) {
                    Some(secret) => Ok((alias.clone(), secret)),
                    None => Err(Code::PluginFailed.because(format!(
                        "The plugin `{plugin}` needs the secret `{stored}`, which is not set."
                    ))),
                }
            });
            let placeholder = injection.env.as_ref().and_then(|variable| egress.placeholders.get(variable));
            let grant = Grant {
                injection,
                secrets: secrets.collect::<Result<_, _>>()?,
                placeholder: placeholder.map(String::as_str),
            };
            head = plugins.on_request(grant, head).await.map_err(|error| {
                tracing::warn!(sandbox = %egress.name.name, %plugin, %destination, %error, "a plugin failed");
                Code::PluginFailed
                    .because(format!("The plugin `{plugin}` failed. The operator's log says why."))
            })?;
        }
        Ok(head)
    }

    async fn send(
        &self,
        sandbox: &Sandbox,
        permit: &Permit,
        mut request: Request<Body>,
    ) -> Result<Response<hyper::body::Incoming>, Failure> {
        let key = (permit.destination().clone(), self.has_tls());
        let mut kept = sandbox.pool.take(&key, &request);
        loop {
            let upstream = match kept.take() {
                Some(upstream) => upstream,
                None => self.connect(sandbox, permit).await?,
            };
            match sandbox.pool.send(key.clone(), upstream, request).await {
                Ok(response) => return Ok(response),
                Err(Unanswered::Retry(unsent)) => request = *unsent,
                Err(Unanswered::Failed(error)) => return Err(unanswered(permit, &error)),
            }
        }
    }

    async fn connect(&self, sandbox: &Sandbox, permit: &Permit) -> Result<Upstream, Failure> {
        let internet = &self.shared.internet;
        let socket = internet.connect(sandbox, permit, Purpose::Requests).await?;
        let cord = socket.cord();
        let upstream = match &self.server_name {
            Some(host) => {
                Upstream::handshake(internet.secure(socket, host).await?, cord, Protocol::Http1).await
            }
            None => Upstream::handshake(socket, cord, Protocol::Http1).await,
        };
        upstream.map_err(|error| unanswered(permit, &error))
    }

    fn has_tls(&self) -> bool {
        self.server_name.is_some()
    }
}

fn unanswered(permit: &Permit, error: &hyper::Error) -> Failure {
    Code::UpstreamFailed.because(format!("{} gave no answer: {error}.", permit.destination()))
}
