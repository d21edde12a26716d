//! Routes for a sandbox's tokens and ports.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Json;
use axum::extract::{Path, State};
use http::StatusCode;
use jiff::Timestamp;
use porthole_api::model::{Applied, Link, ListedPort, Named, NewToken, PortChange, Preview, Token};
use porthole_config::document::reword;
use porthole_config::plugin::Setup;
use porthole_config::preview::{self, PortSettings};
use porthole_config::{HostName, Period, Port, ScopedName, settings};
use porthole_plugin_host::{Exchange, Grant};
use porthole_runtime::token::{Age, Claims, MAX_PORTS, PARAMETER};
use porthole_wire::host::{Answer, Request};

use super::Shared;
use super::extract::{Body, Caller, Subject};
use super::rights::Right;
use crate::error::{Error, Result};
use crate::service::Service;
use crate::store::{SandboxRow, Tx};
use crate::{placement, random};

const MAX_VISITOR_BYTES: usize = 256;
const MAX_PLUGINS_PER_PORT: usize = 8;
/// Every edge keeps them, and each needs a certificate.
const MAX_DOMAINS_PER_SANDBOX: usize = 1000;
const DEFAULT_TTL: Period = Period::Seconds(86_400);
/// What "never" comes to: a token always has an expiry.
const LONGEST_TTL: Duration = Duration::from_secs(36_500 * 86_400);

/// Make a token, and a link that carries it.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/tokens", tag = "previews", params(("name" = String, Path)),
    request_body = NewToken, responses((status = 201, body = Link), Error))]
pub(super) async fn create_token(
    State(service): Shared,
    Subject(name): Subject,
    Body(new): Body<NewToken>,
) -> Result<(StatusCode, Json<Link>)> {
    if !(1..=MAX_PORTS).contains(&new.ports.len()) {
        return Err(Error::Invalid(format!("a token is for 1 to {MAX_PORTS} ports")));
    }
    new.ports.iter().try_for_each(|port| check_port(*port))?;
    if new.visitor.as_ref().is_some_and(|visitor| {
        !(1..=MAX_VISITOR_BYTES).contains(&visitor.len()) || visitor.contains(char::is_control)
    }) {
        return Err(Error::Invalid(format!(
            "a visitor's name has 1 to {MAX_VISITOR_BYTES} bytes, and no control characters"
        )));
    }
    let (first, has_ssh) = (new.ports[0], new.ports.contains(&Port::SSH));
    let lifetime = new.ttl.unwrap_or(DEFAULT_TTL).duration().unwrap_or(LONGEST_TTL);
    let expires = Timestamp::now().as_second().saturating_add_unsigned(lifetime.as_secs());
    let expires_at = Timestamp::from_second(expires).context("the expiry is out of range")?;
    let issued = Token { id: random::text::<12>(), ports: new.ports, expires_at };

    let signed = service.transact(move |tx| {
        let row = tx.sandbox(&name)?;
        let (signer, _) =
            tx.signing_keys()?.into_iter().find(|(_, current)| *current).context("no signing key")?;
        tx.add_token(&row.id, &signer.public_key().id, &issued)?;
        let Token { id, ports, .. } = issued;
        let claims = Claims {
            sandbox: row.id,
            ports,
            expires: expires.unsigned_abs(),
            id,
            visitor: new.visitor,
            age: Age::Generation(row.token_generation.into()),
        };
        Ok((row.label, signer.sign(&claims).map_err(anyhow::Error::new)?, claims.id))
    });
    let (label, token, id) = signed.await?;

    let edge = &service.settings.edge;
    let url = url(edge, &label, first);
    let plain = preview::origin(false, &preview::host_name(first, &label, &edge.domain), edge.http.0.port());
    let ssh = has_ssh.then(|| {
        let address = edge.ssh.0;
        let host = if address.ip().is_loopback() {
            address.ip().to_string()
        } else {
            format!("ssh.{}", edge.domain)
        };
        format!("ssh -p {} {token}@{host}", address.port())
    });
    let http_link = edge.domain.is_localhost().then(|| format!("{plain}/?{PARAMETER}={token}"));
    Ok((
        StatusCode::CREATED,
        Json(Link { id, link: format!("{url}?{PARAMETER}={token}"), url, token, http_link, ssh, expires_at }),
    ))
}

/// List a sandbox's live tokens.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/tokens", tag = "previews", params(("name" = String, Path)),
    responses((status = 200, body = Vec<Token>), Error))]
pub(super) async fn list_tokens(State(service): Shared, Subject(name): Subject) -> Result<Json<Vec<Token>>> {
    service.transact(move |tx| tx.live_tokens(&tx.sandbox(&name)?.id)).await.map(Json)
}

/// End every token of a sandbox, and cut their connections.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/tokens", tag = "previews", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn revoke_tokens(State(service): Shared, Subject(name): Subject) -> Result<Applied<Named>> {
    let revoked = reroute(&service, name.clone(), |tx, row| {
        row.token_generation += 1;
        row.revoked_at = Some(Timestamp::now().as_second());
        tx.forget_tokens(&row.id)
    });
    let revoked = revoked.await?;
    if !service.settings.edge.issuers.is_empty() {
        // A platform's tokens tell only the second of their making: the next must fall in a later one.
        tokio::time::sleep(
            Duration::from_secs(1)
                - Duration::from_nanos(Timestamp::now().subsec_nanosecond().unsigned_abs().into()),
        )
        .await;
    }
    Ok(revoked.with(Named { name: name.name }))
}

/// End one token, and cut its connections.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/tokens/{id}", tag = "previews",
    params(("name" = String, Path), ("id" = String, Path)), responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn revoke_token(
    State(service): Shared,
    Subject(name): Subject,
    Path((_, id)): Path<(String, String)>,
) -> Result<Applied<Named>> {
    let revoked = reroute(&service, name.clone(), move |tx, row| tx.revoke_token(&row.id, &id));
    Ok(revoked.await?.with(Named { name: name.name }))
}

/// List the ports on which the guest listens, and those whose settings differ from the default. It wakes
/// nothing: a guest that sleeps is shown as it fell asleep.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ports", tag = "previews", params(("name" = String, Path)),
    responses((status = 200, body = Vec<ListedPort>), Error))]
pub(super) async fn list_ports(
    State(service): Shared,
    Subject(name): Subject,
) -> Result<Json<Vec<ListedPort>>> {
    let row = service.transact(move |tx| tx.sandbox(&name)).await?;
    let mut listening = BTreeSet::new();
    if row.host.is_some()
        && let Answer::Listening(ports) = placement::ask(&service, &row, Request::ListPorts).await?
    {
        listening.extend(ports);
    }
    let listed = |port: &Port| ListedPort {
        preview: show(&service, &row, *port),
        listening: listening.contains(port),
    };
    Ok(Json(listening.union(&row.ports.keys().copied().collect()).map(listed).collect()))
}

/// Show a port's URL and settings.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ports/{port}", tag = "previews",
    params(("name" = String, Path), ("port" = Port, Path)), responses((status = 200, body = Preview), Error))]
pub(super) async fn get_port(
    State(service): Shared,
    Subject(name): Subject,
    Path((_, port)): Path<(String, String)>,
) -> Result<Json<Preview>> {
    let row = service.transact(move |tx| tx.sandbox(&name)).await?;
    Ok(Json(show(&service, &row, port.parse()?)))
}

/// Change how a port is shown.
#[utoipa::path(patch, path = "/v1/sandboxes/{name}/ports/{port}", tag = "previews",
    params(("name" = String, Path), ("port" = Port, Path)), request_body = PortChange,
    responses((status = "2XX", body = Applied<Preview>), Error))]
pub(super) async fn change_port(
    State(service): Shared,
    caller: Caller,
    Subject(name): Subject,
    Path((_, port)): Path<(String, String)>,
    Body(change): Body<PortChange>,
) -> Result<Applied<Preview>> {
    let port = port.parse()?;
    check_port(port)?;
    // The plugin would hand it to the guest.
    if change.plugins.iter().flatten().any(|setup| !setup.secrets.is_empty()) {
        Right::Administer.require(&caller.key, "giving a port's plugin a secret")?;
    }
    change.add_domains.iter().try_for_each(|domain| check_domain(domain, &service.settings.edge))?;
    vet_plugins(&service, &name, change.plugins.as_deref().unwrap_or_default()).await?;
    let changed = reroute(&service, name, move |_, row| {
        let before = count_domains(row);
        let settings = row.ports.entry(port).or_default();
        settings.public = change.public.unwrap_or(settings.public);
        settings.host = change.host.unwrap_or(settings.host);
        if let Some(unknown) = change.remove_domains.iter().find(|domain| !settings.domains.remove(*domain)) {
            return Err(Error::NotFound(format!("{unknown} does not lead to this port")));
        }
        settings.domains.extend(change.add_domains);
        settings.plugins = change.plugins.unwrap_or(std::mem::take(&mut settings.plugins));
        row.ports.retain(|_, settings| *settings != PortSettings::default());
        if count_domains(row) > before.max(MAX_DOMAINS_PER_SANDBOX) {
            return Err(Error::Invalid(format!("a sandbox can have {MAX_DOMAINS_PER_SANDBOX} domains")));
        }
        Ok(())
    });
    let changed = changed.await?;
    service.renewals.look_again();
    let preview = show(&service, &changed.result, port);
    Ok(changed.with(preview))
}

fn count_domains(row: &SandboxRow) -> usize {
    row.ports.values().map(|settings| settings.domains.len()).sum()
}

/// Changes something that the edge must hear of.
pub(super) async fn reroute(
    service: &Arc<Service>,
    name: ScopedName,
    change: impl FnOnce(&Tx<'_>, &mut SandboxRow) -> Result<()> + Send + 'static,
) -> Result<Applied<SandboxRow>> {
    let changed = service.change(move |tx, news| {
        let before = tx.sandbox(&name)?;
        let mut row = before.clone();
        change(tx, &mut row)?;
        tx.update_sandbox(&row)?;
        news.preview_needs(tx, Some(&before), Some(&row))?;
        news.reroute(tx, &row)?;
        Ok(row)
    });
    changed.await
}

async fn vet_plugins(service: &Arc<Service>, sandbox: &ScopedName, setups: &[Setup]) -> Result<()> {
    if setups.len() > MAX_PLUGINS_PER_PORT {
        return Err(Error::Invalid(format!("a port can have {MAX_PLUGINS_PER_PORT} plugins")));
    }
    for setup in setups {
        let vet = async {
            let plugin = service.plugin(sandbox.tenant.clone(), setup.clone()).await?;
            Exchange::new(plugin, Grant::new(setup)).check().await?;
            for name in setup.secrets.values() {
                let secret = sandbox.sibling(name);
                let stored = service.transact(move |tx| tx.secret_info(&secret)).await?;
                if stored.is_none_or(|stored| !stored.hosts.is_empty()) {
                    return Err(Error::Invalid(format!(
                        "the secret `{name}` is not set, or is pinned to hosts"
                    )));
                }
            }
            Ok(())
        };
        vet.await.map_err(|error| match error {
            Error::Invalid(message) => {
                Error::Invalid(format!("plugin `{}`: {}", setup.plugin, reword(&message)))
            }
            error => error,
        })?;
    }
    Ok(())
}

fn check_port(port: Port) -> Result<()> {
    if port.get() == porthole_wire::helper::PORT {
        return Err(Error::Invalid(format!("port {port} belongs to the guest's helper, and has no preview")));
    }
    Ok(())
}

fn check_domain(domain: &HostName, edge: &settings::Edge) -> Result<()> {
    if domain.parents().chain([domain.as_str()]).any(|name| name == edge.domain.as_str()) {
        return Err(Error::Invalid(format!(
            "{domain} lies under {}, whose names belong to previews",
            edge.domain
        )));
    }
    Ok(())
}

fn show(service: &Service, row: &SandboxRow, port: Port) -> Preview {
    let settings = row.ports.get(&port).cloned().unwrap_or_default();
    Preview { port, url: url(&service.settings.edge, &row.label, port), settings }
}

fn url(edge: &settings::Edge, label: &str, port: Port) -> String {
    preview::origin(true, &preview::host_name(port, label, &edge.domain), edge.https_port()) + "/"
}
