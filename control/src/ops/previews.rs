//! Manages a sandbox's preview tokens and ports.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use porthole_api::model::{
    Applied, HostChoice, Link, ListedPort, Named, NewToken, PortChange, Preview, Token,
};
use porthole_config::document::reword;
use porthole_config::plugin::Setup;
use porthole_config::preview::{self, HostMode, HostReason, PortSettings, RecentRequest};
use porthole_config::settings::Edge;
use porthole_config::{HostName, Period, Port, SandboxId, ScopedName};
use porthole_plugin_host::{Grant, Invocation};
use porthole_runtime::token::{Claims, Issued, MAX_PORTS, PARAMETER};
use porthole_wire::host::{Answer, Request};
use porthole_wire::watch::may_serve_web;

use super::domain_proofs;
use crate::auth::rights::Right;
use crate::error::{Error, Result};
use crate::host_calls::Hosts;
use crate::leader::Leader;
use crate::plugin_loader::PluginLoader;
use crate::random;
use crate::store::{ApiKeyRow, SandboxRow, TokenRow, Tx};
use crate::write_queue::WriteQueue;

const MAX_VISITOR_BYTES: usize = 256;
const MAX_PLUGINS_PER_PORT: usize = 8;
/// Every edge keeps all custom domains in memory, and each domain needs a certificate.
const MAX_DOMAINS_PER_SANDBOX: usize = 1000;
const MAX_PUBLIC_PATHS: usize = 32;
const MAX_PATTERN_BYTES: usize = 1024;
const MAX_SHARES_PER_PORT: usize = 256;
/// A host is learned only while a sandbox has fewer ports with settings.
const MAX_LEARNED_PORTS: usize = 256;
const DEFAULT_TTL: Period = Period::Seconds(86_400);
/// Stands for "never", because a token always has an expiry.
const LONGEST_TTL: Duration = Duration::from_secs(36_500 * 86_400);

pub(crate) async fn create_token(leader: &Leader, name: ScopedName, new: NewToken) -> Result<Link> {
    if !(1..=MAX_PORTS).contains(&new.ports.len()) {
        return Err(Error::Invalid(format!("a token is for 1 to {MAX_PORTS} ports")));
    }
    new.ports.iter().try_for_each(|port| check_port(*port))?;
    let is_valid =
        |name: &str| (1..=MAX_VISITOR_BYTES).contains(&name.len()) && !name.contains(char::is_control);
    if !new.visitor.as_deref().is_none_or(is_valid) {
        return Err(Error::Invalid(format!(
            "a visitor's name has 1 to {MAX_VISITOR_BYTES} bytes, and no control characters"
        )));
    }
    let (first, has_ssh) = (new.ports[0], new.ports.contains(&Port::SSH));
    let lifetime = new.ttl.unwrap_or(DEFAULT_TTL).duration().unwrap_or(LONGEST_TTL);
    let expires = Timestamp::now().as_second().saturating_add_unsigned(lifetime.as_secs());
    let expires_at = Timestamp::from_second(expires).context("the expiry is out of range")?;

    let signed = leader.queue.transact(move |tx| {
        let row = tx.sandbox(&name)?;
        let issued = record_token(tx, &row, new.ports, expires_at)?;
        Ok((sign(tx, &row, &issued, new.visitor)?, row.label, issued.id))
    });
    let (token, label, id) = signed.await?;

    let edge = &leader.settings().edge;
    let url = url(edge, &label, first);
    let plain = preview::origin(false, &preview::host_name(first, &label, &edge.domain), edge.http.0.port());
    let ssh = has_ssh.then(|| {
        let (ip, port) = (edge.ssh.0.ip(), edge.ssh.0.port());
        let host = if ip.is_loopback() { ip.to_string() } else { format!("ssh.{}", edge.domain) };
        format!("ssh -p {port} {token}@{host}")
    });
    let http_link = edge.domain.is_localhost().then(|| format!("{plain}/?{PARAMETER}={token}"));
    Ok(Link { id, link: format!("{url}?{PARAMETER}={token}"), url, token, http_link, ssh, expires_at })
}

/// The sandbox's one token for all its web ports. It stays the same until it is revoked, or the signing key is rotated.
pub(crate) fn token_for_all_ports(tx: &Tx<'_>, row: &SandboxRow) -> Result<String> {
    let key = current_signing_key(tx)?;
    let mut live = tx.live_tokens(&row.id)?.into_iter();
    let issued = match live.find(|token| token.ports.is_empty() && token.signing_key == key) {
        Some(issued) => issued,
        None => record_token(tx, row, Vec::new(), Timestamp::now() + LONGEST_TTL)?,
    };
    sign(tx, row, &issued, None)
}

fn record_token(tx: &Tx<'_>, row: &SandboxRow, ports: Vec<Port>, expires_at: Timestamp) -> Result<TokenRow> {
    let token =
        TokenRow { id: random::text::<12>(), ports, expires_at, signing_key: current_signing_key(tx)? };
    tx.add_token(&row.id, &token).map(|()| token)
}

fn current_signing_key(tx: &Tx<'_>) -> Result<String> {
    let (signer, _) =
        tx.signing_keys()?.into_iter().find(|(_, current)| *current).context("no signing key")?;
    Ok(signer.public_key().id.clone())
}

fn sign(tx: &Tx<'_>, row: &SandboxRow, token: &TokenRow, visitor: Option<String>) -> Result<String> {
    let mut signers = tx.signing_keys()?.into_iter().map(|(signer, _)| signer);
    let signer =
        signers.find(|signer| signer.public_key().id == token.signing_key).context("no signing key")?;
    let claims = Claims {
        sandbox: row.id.clone(),
        ports: token.ports.clone(),
        all_ports: token.ports.is_empty(),
        expires: token.expires_at.as_second().unsigned_abs(),
        id: token.id.clone(),
        visitor,
        principals: Vec::new(),
        age: Issued::Generation(row.token_generation.into()),
    };
    Ok(signer.sign(&claims).map_err(anyhow::Error::new)?)
}

pub(crate) async fn tokens(queue: &Arc<WriteQueue>, name: ScopedName) -> Result<Vec<Token>> {
    let rows = queue.read(move |tx| tx.live_tokens(&tx.sandbox(&name)?.id)).await?;
    Ok(rows
        .into_iter()
        .map(|TokenRow { id, ports, expires_at, .. }| Token { id, ports, expires_at })
        .collect())
}

pub(crate) async fn revoke_tokens(leader: &Leader, name: ScopedName) -> Result<Applied<Named>> {
    let revoked = change_route(&leader.queue, name.clone(), |tx, row| {
        row.token_generation += 1;
        row.revoked_at = Some(Timestamp::now().as_second());
        tx.delete_tokens(&row.id)
    });
    let revoked = revoked.await?;
    if !leader.settings().edge.issuers.is_empty() {
        // An external issuer's token has its issue time only in whole seconds. Wait for the next second, so that a
        // token issued after this call is not revoked too.
        let elapsed = Duration::from_nanos(Timestamp::now().subsec_nanosecond().unsigned_abs().into());
        tokio::time::sleep(Duration::from_secs(1) - elapsed).await;
    }
    Ok(revoked.with(Named { name: name.name }))
}

pub(crate) async fn revoke_token(
    queue: &Arc<WriteQueue>,
    name: ScopedName,
    id: String,
) -> Result<Applied<Named>> {
    let revoked = change_route(queue, name.clone(), move |tx, row| tx.revoke_token(&row.id, &id));
    Ok(revoked.await?.with(Named { name: name.name }))
}

pub(crate) async fn ports(hosts: &Hosts, edge: &Edge, name: ScopedName) -> Result<Vec<ListedPort>> {
    let row = hosts.queue.read(move |tx| tx.sandbox(&name)).await?;
    let mut listening = BTreeSet::new();
    if row.host.is_some()
        && let Answer::Listening(ports) = hosts.call(&row, Request::ListPorts).await?
    {
        listening.extend(ports);
    }
    let listed = |port: &Port| ListedPort {
        preview: describe(edge, &row, *port),
        listening: listening.contains(port),
    };
    Ok(listening.union(&row.settings.ports.keys().copied().collect()).map(listed).collect())
}

pub(crate) async fn port(leader: &Leader, name: ScopedName, port: &str) -> Result<Preview> {
    let row = leader.queue.read(move |tx| tx.sandbox(&name)).await?;
    Ok(describe(&leader.settings().edge, &row, port.parse()?))
}

pub(crate) async fn change_port(
    leader: &Leader,
    key: &ApiKeyRow,
    name: ScopedName,
    port: Port,
    change: PortChange,
) -> Result<Applied<Preview>> {
    let Leader { queue, plugins, renewals, .. } = leader;

    check_port(port)?;
    if !change.share_with.is_empty() && leader.settings().edge.oidc.is_none() {
        return Err(Error::Invalid(
            "sharing needs a provider to sign in at: add [edge.oidc] to the settings, or send a link".into(),
        ));
    } else if !change.share_with.is_empty() && port == Port::SSH {
        return Err(Error::Invalid("SSH has no sign-in: register a key with `porthole ssh-key add`".into()));
    }
    // A port's plugin can pass its secret to the guest.
    if change.plugins.iter().flatten().any(|setup| !setup.secrets.is_empty()) {
        Right::Administer.require(key, "giving a port's plugin a secret")?;
    }
    change.add_domains.iter().try_for_each(|domain| check_domain(domain, &leader.settings().edge.domain))?;
    if !change.add_domains.is_empty() {
        let wanted = name.clone();
        let SandboxRow { settings, .. } = queue.read(move |tx| tx.sandbox(&wanted)).await?;
        let is_new = |domain: &&HostName| settings.ports.values().all(|port| !port.domains.contains(*domain));
        domain_proofs::require(
            leader,
            key,
            &name.tenant,
            &Vec::from_iter(change.add_domains.iter().filter(is_new)),
        )
        .await?;
    }
    validate_plugins(plugins, &name, change.plugins.as_deref().unwrap_or_default()).await?;
    let changed = change_route(queue, name, move |_, row| {
        let before = count_domains(row);
        // `is_public` covers all ports, so making one private clears it.
        row.is_public &= change.public != Some(false);
        let settings = row.settings.ports.entry(port).or_default();
        settings.public = change.public.unwrap_or(settings.public);
        (settings.host, settings.host_reason) = match change.host {
            Some(HostChoice::Auto) => Default::default(),
            Some(HostChoice::Localhost) => (HostMode::Localhost, HostReason::Set),
            Some(HostChoice::Public) => (HostMode::Public, HostReason::Set),
            None => (settings.host, settings.host_reason),
        };
        edit(&mut settings.domains, change.remove_domains, change.add_domains, "a domain")?;
        let added_paths = change.add_public_paths.clone();
        edit(
            &mut settings.public_paths,
            change.remove_public_paths,
            change.add_public_paths,
            "a public path",
        )?;
        if change.public == Some(false) {
            settings.public_paths.retain(|path| added_paths.contains(path));
        }
        edit(&mut settings.shared_with, change.unshare_with, change.share_with, "among the shares")?;
        if settings.public_paths.len() > MAX_PUBLIC_PATHS
            || settings.public_paths.iter().any(|path| path.as_str().len() > MAX_PATTERN_BYTES)
        {
            return Err(Error::Invalid(format!(
                "a port can have {MAX_PUBLIC_PATHS} public paths, of {MAX_PATTERN_BYTES} bytes each"
            )));
        } else if settings.shared_with.len() > MAX_SHARES_PER_PORT {
            return Err(Error::Invalid(format!(
                "a port can have {MAX_SHARES_PER_PORT} shares: use a group or a domain"
            )));
        }
        settings.plugins = change.plugins.unwrap_or(std::mem::take(&mut settings.plugins));
        row.settings.ports.retain(|_, settings| *settings != PortSettings::default());
        if count_domains(row) > before.max(MAX_DOMAINS_PER_SANDBOX) {
            return Err(Error::Invalid(format!("a sandbox can have {MAX_DOMAINS_PER_SANDBOX} domains")));
        }
        Ok(())
    });
    let changed = changed.await?;
    renewals.wake();
    let preview = describe(&leader.settings().edge, &changed.result, port);
    Ok(changed.with(preview))
}

/// Stores what an edge has learned about a port, so that every edge follows it.
pub(crate) async fn learn_host(
    queue: &Arc<WriteQueue>,
    id: SandboxId,
    port: Port,
    reason: HostReason,
) -> Result<()> {
    let stored = queue.commit(move |tx, changes| {
        let has_room = |row: &SandboxRow| {
            row.settings.ports.len() < MAX_LEARNED_PORTS || row.settings.ports.contains_key(&port)
        };
        let Some(mut row) = tx.sandbox_with_id(&id)?.filter(has_room) else { return Ok(()) };
        row.settings.ports.entry(port).or_default().learn_host(reason);
        tx.update_sandbox(&row)?;
        changes.update_route(tx, &row)
    });
    stored.await
}

pub(crate) async fn requests(leader: &Leader, name: ScopedName) -> Result<Vec<RecentRequest>> {
    let row = leader.queue.read(move |tx| tx.sandbox(&name)).await?;
    Ok(leader.recent_requests.collect(row.id).await)
}

/// `what` completes the sentence that says that an item to remove is not there.
fn edit<T: Ord + Display>(set: &mut BTreeSet<T>, remove: Vec<T>, add: Vec<T>, what: &str) -> Result<()> {
    if let Some(unknown) = remove.iter().find(|item| !set.remove(*item)) {
        return Err(Error::NotFound(format!("{unknown} is not {what} of this port")));
    }
    set.extend(add);
    Ok(())
}

fn count_domains(row: &SandboxRow) -> usize {
    row.settings.ports.values().map(|settings| settings.domains.len()).sum()
}

/// Changes a sandbox's row, and waits until the edges have its new route.
pub(crate) async fn change_route(
    queue: &Arc<WriteQueue>,
    name: ScopedName,
    change: impl FnOnce(&Tx<'_>, &mut SandboxRow) -> Result<()> + Send + 'static,
) -> Result<Applied<SandboxRow>> {
    let changed = queue.apply(move |tx, changes| {
        let before = tx.sandbox(&name)?;
        let mut row = before.clone();
        change(tx, &mut row)?;
        tx.update_sandbox(&row)?;
        changes.update_preview_dependencies(tx, Some(&before), Some(&row))?;
        changes.update_route(tx, &row)?;
        Ok(row)
    });
    changed.await
}

async fn validate_plugins(plugins: &PluginLoader, sandbox: &ScopedName, setups: &[Setup]) -> Result<()> {
    if setups.len() > MAX_PLUGINS_PER_PORT {
        return Err(Error::Invalid(format!("a port can have {MAX_PLUGINS_PER_PORT} plugins")));
    }
    for setup in setups {
        let validate = async {
            let plugin = plugins.load_stored(sandbox.tenant.clone(), setup.clone()).await?;
            Invocation::new(plugin, Grant::new(setup)).check().await?;
            for name in setup.secrets.values() {
                let secret = sandbox.sibling(name);
                let stored = plugins.queue.read(move |tx| tx.secret_info(&secret)).await?;
                if stored.is_none_or(|stored| !stored.hosts.is_empty()) {
                    return Err(Error::Invalid(format!(
                        "the secret `{name}` is not set, or is pinned to hosts"
                    )));
                }
            }
            Ok(())
        };
        validate.await.map_err(|error| match error {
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

fn check_domain(domain: &HostName, previews: &HostName) -> Result<()> {
    if domain.parents().chain([domain.as_str()]).any(|name| name == previews.as_str()) {
        return Err(Error::Invalid(format!(
            "{domain} lies under {previews}, whose names belong to previews"
        )));
    }
    Ok(())
}

fn describe(edge: &Edge, row: &SandboxRow, port: Port) -> Preview {
    let mut settings = row.settings.ports.get(&port).cloned().unwrap_or_default();
    settings.public |= row.is_public && may_serve_web(port);
    if settings.is_host_set() {
        settings.host_reason = HostReason::Set;
    }
    Preview { port, url: url(edge, &row.label, port), settings }
}

fn url(edge: &Edge, label: &str, port: Port) -> String {
    preview::origin(true, &preview::host_name(port, label, &edge.domain), edge.https_port()) + "/"
}
