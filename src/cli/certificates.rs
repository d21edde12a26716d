//! `porthole ca` and `certificates`: the local root certificates, and the certificates from ACME.

use anyhow::Result;
use clap::{Args, Subcommand};
use http::Method;
use porthole_api::model::{CertificateStatus, RootCertificate};
use porthole_config::HostName;

use super::context::Context;
use crate::output::or_dash;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(super) struct Ca {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print the root certificate for this custom domain instead
    #[arg(long, value_name = "NAME")]
    domain: Option<HostName>,
}

#[derive(Subcommand)]
enum Command {
    /// Replace all local root certificates and print the new roots, which clients must then trust
    Rotate,
}

impl Ca {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, pem) = (context.client()?, |root: &RootCertificate| root.pem.clone());
        if let Some(Command::Rotate) = self.command {
            return context.output.confirm(&client.call(Method::POST, "/v1/ca").await?, pem);
        }
        let query = self.domain.map(|domain| format!("?domain={domain}")).unwrap_or_default();
        let root: RootCertificate = client.call(Method::GET, &format!("/v1/ca{query}")).await?;
        if !root.constrained {
            eprintln!("warning: this root can sign for any name; `porthole ca rotate` replaces it");
        }
        context.output.show(&root, pem)
    }
}

pub(super) async fn list(context: &Context) -> Result<()> {
    let all: Vec<CertificateStatus> = context.get("/v1/certificates").await?;
    context.output.show_table(&all, ["NAME", "EXPIRES", "FAILURE"], |status| {
        [status.name.clone(), or_dash(status.expires_at), or_dash(status.failure.as_ref())]
    })
}
