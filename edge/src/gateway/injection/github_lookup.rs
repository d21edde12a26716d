//! Asks GitHub which repositories the ids in a request belong to. An id is opaque, and `gh` names most things by id.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request};
use porthole_config::HostPattern;
use porthole_config::log::Protocol;
use porthole_config::policy::{Content, Service};
use porthole_config::request::Details;
use porthole_config::request::github::{Owner, Reference};
use porthole_plugin_host::HostServices;
use serde_json::{Value, json};

use super::host_services::PluginServices;
use crate::gateway::egress_attempt::EgressAttempt;
use crate::gateway::shared::SharedState;

const NODES: &str = "query($ids:[ID!]!){nodes(ids:$ids){__typename \
    ... on Repository{nameWithOwner} \
    ... on RepositoryNode{repository{nameWithOwner}} \
    ... on GitObject{repository{nameWithOwner}} \
    ... on Label{repository{nameWithOwner}} \
    ... on Milestone{repository{nameWithOwner}} \
    ... on PullRequestReviewThread{repository{nameWithOwner}} \
    ... on Ref{repository{nameWithOwner}} \
    ... on Release{repository{nameWithOwner}}}}";
/// The most that GitHub resolves in one query.
const MAX_REFERENCES: usize = 100;

/// An id that cannot be resolved, for whatever reason, has the owner [`Owner::Unknown`].
pub(crate) async fn owners(
    shared: &Arc<SharedState>,
    egress: &EgressAttempt,
    details: &Details,
) -> BTreeMap<Reference, Owner> {
    let references = egress.rules.evaluator.github_references(&egress.attempt, details);
    let mut owners = BTreeMap::from_iter(references.into_iter().map(|reference| (reference, Owner::Unknown)));
    let api = (1..=MAX_REFERENCES).contains(&owners.len()).then(|| Api::of(shared, egress)).flatten();
    let Some(api) = api else { return owners };

    let ids = Vec::from_iter(
        owners
            .keys()
            .filter_map(|reference| if let Reference::Node(id) = reference { Some(id) } else { None }),
    );
    let nodes = match ids.is_empty() {
        true => Value::Null,
        false => {
            api.call(
                Method::POST,
                "graphql",
                json!({ "query": NODES, "variables": { "ids": ids } }).to_string(),
            )
            .await
        }
    };
    let mut nodes = nodes["data"]["nodes"].as_array().into_iter().flatten();
    let named = |name: &Value| name.as_str().map(|name| Owner::Repository(name.into()));
    for (reference, owner) in &mut owners {
        let found = match reference {
            Reference::Node(_) => nodes.next().and_then(|node| match node["__typename"].as_str()? {
                "Bot" | "Team" | "User" => Some(Owner::Account),
                "Repository" => named(&node["nameWithOwner"]),
                _ => named(&node["repository"]["nameWithOwner"]),
            }),
            Reference::Number(number) => {
                let version = if api.is_enterprise { "v3/" } else { "" };
                named(
                    &api.call(Method::GET, &format!("{version}repositories/{number}"), String::new()).await["full_name"],
                )
            }
        };
        *owner = found.unwrap_or(Owner::Unknown);
    }
    owners
}

/// The API that a request is for, called with the service's own token.
struct Api {
    services: PluginServices,
    origin: String,
    is_enterprise: bool,
}

impl Api {
    fn of(shared: &Arc<SharedState>, egress: &EgressAttempt) -> Option<Self> {
        let (attempt, config) = (&egress.attempt, &egress.rules.config);
        let injection = egress
            .rules
            .evaluator
            .injections(attempt)
            .into_iter()
            .find(|injection| injection.service == Some(Service::Github))?;
        let setup = injection.setup.as_ref()?;
        let (name, stored) = setup.secrets.first_key_value()?;
        let secret = shared.plugins.secret(&config.name.sibling(config.bound_secret(stored)))?;
        let is_pinned_elsewhere = injection
            .pin_violation(&HostPattern::Exactly(attempt.host.name()?.clone()), &secret.pins)
            .is_some();
        let has_tls = egress.event.protocol == Protocol::Https;
        ((has_tls || injection.plaintext) && !is_pinned_elsewhere).then(|| Self {
            services: PluginServices::new(shared, &egress.sandbox, injection, setup, vec![(name.clone(), secret)]),
            origin: format!("{}://{}", egress.event.protocol, attempt.host.with_port(attempt.port)),
            is_enterprise: matches!(&attempt.content, Content::Request(line) if line.path.starts_with("/api/")),
        })
    }

    /// `null` if the call fails. The egress log has the reason.
    async fn call(&self, method: Method, path: &str, body: String) -> Value {
        let call = async {
            let prefix = if self.is_enterprise { "api/" } else { "" };
            let request = Request::builder().method(method).uri(format!("{}/{prefix}{path}", self.origin));
            let request =
                request.header(AUTHORIZATION, format!("Bearer {}", self.services.secret("key")?.expose()));
            let request = request.header(CONTENT_TYPE, "application/json").body(Bytes::from(body)).ok()?;
            serde_json::from_slice(self.services.fetch(request).await.ok()?.body()).ok()
        };
        call.await.unwrap_or_default()
    }
}
