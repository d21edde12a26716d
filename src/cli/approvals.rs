//! `porthole approvals`, `approve`, `reject` and `grant`: decide about the requests that a policy holds.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use clap::{Args, Subcommand};
use futures_util::TryStreamExt;
use http::Method;
use porthole_api::client::Client;
use porthole_api::model::{self, Applied, Approval, Decided, Grant};
use porthole_config::approval::ShownRequest;
use porthole_config::{Name, Period};

use super::context::Context;
use crate::output::{cells, escaped, joined};

#[derive(Args)]
pub(super) struct Approvals {
    /// Show what this request will send
    #[arg(value_parser = parse_id)]
    id: Option<String>,
    /// Print the request's whole body
    #[arg(long, requires = "id")]
    body: bool,
    /// List only this sandbox's requests
    #[arg(long, value_name = "NAME", conflicts_with = "id")]
    sandbox: Option<Name>,
}

#[derive(Args)]
pub(super) struct Approve {
    /// The id that `porthole approvals` lists
    #[arg(value_parser = parse_id)]
    id: String,
    /// For this long, also let the sandbox's requests pass that have the same host, method, path, and tools or operations
    #[arg(long = "for", value_name = "DUR", group = "lasting")]
    period: Option<Period>,
    /// Add a rule for such requests to the sandbox's policy
    #[arg(long, group = "lasting")]
    add_rule: bool,
    /// Widen --for or --add-rule to anything to the host and port
    #[arg(long, requires = "lasting")]
    whole_host: bool,
}

#[derive(Subcommand)]
pub(super) enum GrantCommand {
    /// List what `approve --for` lets pass
    #[command(visible_alias = "ls")]
    List,
    /// End a grant, and close the connections that are open under it
    Revoke {
        /// The grant
        #[arg(value_parser = parse_id)]
        id: String,
    },
}

impl Approvals {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let client = context.client()?;
        match self.id {
            Some(id) if self.body => print_body(&client, &id).await,
            Some(id) => {
                context.output.show(&context.get(&format!("/v1/approvals/{id}")).await?, |approval| {
                    describe(approval).join("\n")
                })
            }
            None => {
                let approvals = list(&client, self.sandbox.as_ref()).await?;
                context.output.show_table(
                    &approvals,
                    ["ID", "SANDBOX", "COUNT", "EXPIRES", "REQUEST"],
                    |approval| {
                        let Approval { id, sandbox, waiting, expires_at, .. } = approval;
                        cells([
                            id,
                            sandbox,
                            waiting,
                            &format!("{expires_at:.0}"),
                            &escaped(&summary(approval)),
                        ])
                    },
                )
            }
        }
    }
}

impl Approve {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let Self { id, period, add_rule, whole_host } = self;
        confirm(
            context,
            approve(&context.client()?, &id, &model::Approve { period, add_rule, whole_host }).await?,
        )
    }
}

impl GrantCommand {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::List => {
                let grants: Vec<Grant> = context.get("/v1/grants").await?;
                context.output.show_table(
                    &grants,
                    ["ID", "SANDBOX", "EXPIRES", "COVERS"],
                    |Grant { id, sandbox, expires_at, summary, .. }| {
                        cells([id, sandbox, &format!("{expires_at:.0}"), &escaped(summary)])
                    },
                )
            }
            Self::Revoke { id } => {
                confirm(context, context.client()?.call(Method::DELETE, &format!("/v1/grants/{id}")).await?)
            }
        }
    }
}

pub(super) fn parse_id(text: &str) -> Result<String, &'static str> {
    let is_id = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphabetic());
    is_id
        .then(|| text.into())
        .ok_or("an id has only letters, as `porthole approvals` and `porthole grant list` show it")
}

pub(super) async fn list(client: &Client, sandbox: Option<&Name>) -> Result<Vec<Approval>> {
    let query = sandbox.map(|name| format!("?sandbox={name}")).unwrap_or_default();
    client.call(Method::GET, &format!("/v1/approvals{query}")).await
}

pub(super) async fn approve(client: &Client, id: &str, how: &model::Approve) -> Result<Applied<Decided>> {
    client.send(Method::POST, &format!("/v1/approvals/{id}/approve"), how).await
}

pub(super) async fn reject(client: &Client, id: &str) -> Result<Applied<Decided>> {
    client.call(Method::POST, &format!("/v1/approvals/{id}/reject")).await
}

pub(super) fn confirm(context: &Context, decided: Applied<Decided>) -> Result<()> {
    context.output.confirm(&decided, |decided| escaped(&decided.summary))
}

/// One line, which is not escaped yet.
pub(super) fn summary(
    Approval { protocol, host, port, method, path, mcp_tools, graphql, .. }: &Approval,
) -> String {
    let Some((method, path)) = method.as_ref().zip(path.as_ref()) else {
        return format!("a connection to {host}:{port}");
    };
    let calls = joined(mcp_tools.iter().chain(graphql), ", ");
    format!(
        "{method} {protocol}://{host}:{port}{path}{}",
        if calls.is_empty() { calls } else { format!(" ({calls})") }
    )
}

/// The lines that show a person what will be sent. The guest's text is escaped and indented, so that it cannot pass for
/// Porthole's.
pub(super) fn describe(approval: &Approval) -> Vec<String> {
    let Approval { id, sandbox, reason, secrets, method, request, .. } = approval;
    let mut lines = Vec::new();
    match request {
        Some(ShownRequest { path, query, headers, body, body_bytes, is_body_whole }) => {
            let query = query.as_ref().map(|query| format!("?{query}")).unwrap_or_default();
            let start = format!("{} {path}{query}", method.as_deref().unwrap_or_default());
            let head =
                [start].into_iter().chain(headers.iter().map(|(name, value)| format!("{name}: {value}")));
            let body =
                (!body.is_empty()).then(|| [""].into_iter().chain(body.split('\n'))).into_iter().flatten();
            lines.extend(head.chain(body.map(String::from)).map(|line| format!("  | {}", escaped(&line))));
            lines.extend((!is_body_whole).then(|| format!("THIS IS ONLY THE START of {body_bytes} bytes; see them all with: porthole approvals {id} --body")));
        }
        None if method.is_none() => {
            lines.push("The gateway will not read what is sent on this connection.".into())
        }
        None => {}
    }
    lines.push(escaped(&format!("{sandbox} waits for approval of {}: {reason}", summary(approval))));
    lines.extend(
        (!secrets.is_empty()).then(|| format!("It will be given the secret {}.", joined(secrets, ", "))),
    );
    lines
}

async fn print_body(client: &Client, id: &str) -> Result<()> {
    let chunks: Vec<_> = client.download(&format!("/v1/approvals/{id}/body")).await?.try_collect().await?;
    let mut body = chunks.concat();
    if io::stdout().is_terminal() {
        body = (joined(String::from_utf8_lossy(&body).split('\n').map(escaped), "\n") + "\n").into();
    }
    io::stdout()
        .write_all(&body)
        .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error.into()) })
}
