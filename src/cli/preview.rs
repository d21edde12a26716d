//! `porthole url`, `tokens`, `revoke`, `port`, `ports` and `share`: preview links and ports' preview settings.

use anyhow::{Context as _, Result};
use clap::Args;
use http::Method;
use porthole_api::model::{HostChoice, Link, ListedPort, Named, NewToken, PortChange, Preview, Token};
use porthole_config::plugin::Setup;
use porthole_config::policy::PathPattern;
use porthole_config::preview::{HostMode, HostReason, PortSettings};
use porthole_config::{HostName, Name, Period, Port, Principal};
use porthole_runtime::token::{Claims, PARAMETER};

use super::context::Context;
use crate::flag_values::{parse_enum, parse_pair, parse_plugin_config};
use crate::output::{cells, joined, table};

#[derive(Args)]
pub(super) struct Url {
    /// The sandbox
    name: Name,
    /// The ports that the token grants. The link opens the first port. Port 22 grants SSH access
    #[arg(required = true)]
    ports: Vec<Port>,
    /// How long the link is valid, such as 90s, 15m, 7d or never [default: 1d]
    #[arg(long, value_name = "DURATION")]
    ttl: Option<Period>,
    /// The visitor's name, for the port's plugins and the logs
    #[arg(long, value_name = "NAME")]
    visitor: Option<String>,
}

impl Url {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let is_for_ssh = self.ports.first() == Some(&Port::SSH);
        let path = format!("/v1/sandboxes/{}/tokens", self.name);
        let new = NewToken { ports: self.ports, ttl: self.ttl, visitor: self.visitor };
        context.output.show(&context.client()?.send(Method::POST, &path, &new).await?, |link: &Link| {
            link.ssh.clone().filter(|_| is_for_ssh).unwrap_or(link.link.clone())
        })
    }
}

pub(super) async fn tokens(context: &Context, name: &Name) -> Result<()> {
    let tokens: Vec<Token> = context.get(&format!("/v1/sandboxes/{name}/tokens")).await?;
    let ports = |token: &Token| if token.ports.is_empty() { "all".into() } else { joined(&token.ports, " ") };
    let row = |token: &Token| cells([&token.id, &ports(token), &token.expires_at]);
    context.output.show_table(&tokens, ["ID", "PORTS", "EXPIRES"], row)
}

#[derive(Args)]
pub(super) struct Revoke {
    /// The sandbox
    name: Name,
    /// Revoke only this token, given as a link, a token or a token's id
    #[arg(long, value_name = "LINK", value_parser = parse_token_id)]
    token: Option<String>,
}

impl Revoke {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let Self { name, token } = self;
        let (path, done) = match token {
            Some(id) => (format!("/v1/sandboxes/{name}/tokens/{id}"), format!("the token {id} is revoked")),
            None => (format!("/v1/sandboxes/{name}/tokens"), format!("every token of {name} is revoked")),
        };
        context.output.confirm(&context.client()?.call(Method::DELETE, &path).await?, |_: &Named| done)
    }
}

fn parse_token_id(text: &str) -> Result<String> {
    let mut parts = text.split(['?', '&', '#']);
    let token = parts.find_map(|part| part.strip_prefix(PARAMETER)?.strip_prefix('=')).unwrap_or(text);
    let id = jsonwebtoken::dangerous::insecure_decode_claims(token)
        .map_or(token.to_owned(), |claims: Claims| claims.id);
    let is_id = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_id.then_some(id).context("expected a link, a token or a token's id from `porthole url`")
}

#[derive(Args)]
pub(super) struct PortArgs {
    /// The sandbox
    name: Name,
    /// The sandbox's port
    port: Port,
    /// Let anyone visit the port without a token, and so wake the sandbox
    #[arg(long)]
    public: bool,
    /// Require a token, on public paths too (the default)
    #[arg(long, conflicts_with = "public")]
    private: bool,
    /// Let anyone request this path without a token, such as '/hooks/**'
    #[arg(long = "public-path", value_name = "PATTERN")]
    add_public_paths: Vec<PathPattern>,
    /// Require a token for this path again
    #[arg(long = "remove-public-path", value_name = "PATTERN")]
    remove_public_paths: Vec<PathPattern>,
    /// The Host header that the app receives: localhost, public for the preview's own name, or auto to learn it from the app (the default)
    #[arg(long, value_name = "MODE", value_parser = parse_enum::<HostChoice>)]
    host: Option<HostChoice>,
    /// Serve this port on a custom domain
    #[arg(long = "domain", value_name = "NAME")]
    add_domains: Vec<HostName>,
    /// Remove a custom domain
    #[arg(long = "remove-domain", value_name = "NAME")]
    remove_domains: Vec<HostName>,
    /// Run this plugin on each request, replacing the port's current plugins
    #[arg(long, value_name = "NAME")]
    plugin: Option<Name>,
    /// Give the plugin the stored secret STORED under the name NAME
    #[arg(long = "secret", value_name = "NAME=STORED", value_parser = parse_pair::<String, Name>, requires = "plugin")]
    secrets: Vec<(String, Name)>,
    /// The plugin's settings, as in a policy: '{ header = "x-user" }'
    #[arg(long, value_name = "TABLE", value_parser = parse_plugin_config, requires = "plugin")]
    config: Option<serde_json::Map<String, serde_json::Value>>,
    /// Remove the port's plugins
    #[arg(long, conflicts_with = "plugin")]
    no_plugins: bool,
}

impl PortArgs {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let setup = self.plugin.map(|plugin| Setup {
            plugin,
            digest: None,
            secrets: self.secrets.into_iter().collect(),
            config: self.config.unwrap_or_default(),
        });
        let change = PortChange {
            plugins: (setup.is_some() || self.no_plugins).then(|| Vec::from_iter(setup)),
            public: (self.public || self.private).then_some(self.public),
            host: self.host,
            add_domains: self.add_domains,
            remove_domains: self.remove_domains,
            add_public_paths: self.add_public_paths,
            remove_public_paths: self.remove_public_paths,
            ..PortChange::default()
        };
        change_or_show(context, &self.name, self.port, &change).await
    }
}

#[derive(Args)]
pub(super) struct Share {
    /// The sandbox
    name: Name,
    /// The sandbox's port
    port: Port,
    /// Who may visit after signing in: alice@example.com, @example.com or group:NAME
    #[arg(long, value_name = "WHO", num_args = 1..)]
    with: Vec<Principal>,
    /// Take a share back, and close its connections
    #[arg(long, value_name = "WHO", num_args = 1..)]
    remove: Vec<Principal>,
}

impl Share {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let change = PortChange { share_with: self.with, unshare_with: self.remove, ..PortChange::default() };
        change_or_show(context, &self.name, self.port, &change).await
    }
}

async fn change_or_show(context: &Context, name: &Name, port: Port, change: &PortChange) -> Result<()> {
    let (client, path) = (context.client()?, format!("/v1/sandboxes/{name}/ports/{port}"));
    if *change == PortChange::default() {
        return context.output.show(&client.call(Method::GET, &path).await?, details);
    }
    context.output.confirm(&client.send(Method::PATCH, &path, change).await?, details)
}

pub(super) async fn ports(context: &Context, name: &Name) -> Result<()> {
    let ports: Vec<ListedPort> = context.get(&format!("/v1/sandboxes/{name}/ports")).await?;
    let row = |ListedPort { preview: Preview { port, url, settings }, listening }: &ListedPort| {
        cells([port, &if *listening { "yes" } else { "no" }, &access(settings), url])
    };
    context.output.show_table(&ports, ["PORT", "LISTENING", "ACCESS", "URL"], row)
}

fn access(settings: &PortSettings) -> &'static str {
    match (settings.public, settings.public_paths.is_empty(), settings.shared_with.is_empty()) {
        (true, ..) => "public",
        (false, false, _) => "partly public",
        (false, true, false) => "shared",
        (false, true, true) => "private",
    }
}

fn details(Preview { url, settings, .. }: &Preview) -> String {
    let mode = if settings.host == HostMode::Public { "public" } else { "localhost" };
    let reason = match settings.host_reason {
        HostReason::Default => "the app has shown no need for the public name",
        HostReason::Set => "set with --host",
        HostReason::WritesUrls => "the app builds URLs from the request's host",
        HostReason::WritesHttpUrls => {
            "the app builds URLs from the request's host, and ignores X-Forwarded-Proto"
        }
        HostReason::RefusesPublic => {
            "the app refuses the public name; if it writes URLs, add the name to its allowed hosts"
        }
    };
    let host = format!("{mode} ({reason})");
    let paths = settings.public_paths.iter().map(|path| ["public path", path.as_str()]);
    let shares = settings.shared_with.iter().map(|principal| ["shared with", principal.as_str()]);
    let domains = settings.domains.iter().map(|domain| ["domain", domain.as_str()]);
    let plugins = settings.plugins.iter().map(|setup| ["plugin", setup.plugin.as_str()]);
    let rows = [["url", url], ["access", access(settings)], ["host", &host]].into_iter();
    table(rows.chain(paths).chain(shares).chain(domains).chain(plugins).map(|row| row.map(String::from)))
}
