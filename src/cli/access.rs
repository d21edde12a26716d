//! `porthole key` and `audit`: API keys and the audit log.

use anyhow::Result;
use clap::{Args, Subcommand};
use http::Method;
use porthole_api::model::{AuditEntry, IssuedKey, Key, KeyRole, NewKey};
use porthole_config::Name;

use super::context::Context;
use crate::flag_values::parse_enum;
use crate::output::{cells, escaped, or_dash};

#[derive(Subcommand)]
pub(super) enum Keys {
    /// Create an API key and print it. The key is shown only once
    Create {
        /// A name for the key
        name: Name,
        /// The key's permissions: admin, policy, sandboxes or read-only
        #[arg(long, value_parser = parse_enum::<KeyRole>)]
        role: KeyRole,
        /// Confine the key to this tenant, which is created if it does not exist
        #[arg(long, value_name = "NAME")]
        for_tenant: Option<Name>,
    },
    /// List API keys
    #[command(visible_alias = "ls")]
    List,
    /// Revoke an API key and close its open streams
    Revoke {
        /// The key's name or id
        key: Name,
    },
}

impl Keys {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output) = (context.client()?, context.output);
        match self {
            Self::Create { name, role, for_tenant } => {
                let tenant = for_tenant.or(context.tenant.clone());
                let client = client.in_tenant(None);
                let issued: IssuedKey =
                    client.send(Method::POST, "/v1/keys", &NewKey { name, role, tenant }).await?;
                output.show(&issued, |_| issued.key.expose())
            }
            Self::List => {
                let keys: Vec<Key> = client.call(Method::GET, "/v1/keys").await?;
                let row = |Key { id, name, role, tenant, created_at, expires_at }: &Key| {
                    cells([
                        name,
                        id,
                        role,
                        &or_dash(tenant.as_ref()),
                        created_at,
                        &or_dash(expires_at.as_ref()),
                    ])
                };
                output.show_table(&keys, ["NAME", "ID", "ROLE", "TENANT", "CREATED", "EXPIRES"], row)
            }
            Self::Revoke { key } => {
                let revoked = client.call(Method::DELETE, &format!("/v1/keys/{key}")).await?;
                output.confirm(&revoked, |revoked: &Key| format!("the key {} is revoked", revoked.name))
            }
        }
    }
}

#[derive(Args)]
pub(super) struct Audit {
    /// How many of the latest entries to show, up to 1000
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=1000))]
    last: u32,
    /// Show only entries older than the entry with this id
    #[arg(long, value_name = "ID")]
    before: Option<i64>,
}

impl Audit {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let path = format!("/v1/audit?limit={}&before={}", self.last, self.before.unwrap_or(i64::MAX));
        let mut entries: Vec<AuditEntry> = context.get(&path).await?;
        entries.reverse();
        let row = |AuditEntry { id, time, tenant, key, method, path, subjects, status, detail, .. }: &AuditEntry| {
            let change =
                subjects.iter().fold(format!("{method} {path}"), |change, name| format!("{change} {name}"));
            let change = detail.iter().fold(change, |change, detail| format!("{change}: {detail}"));
            let (time, tenant) = (format!("{time:.0}"), or_dash(tenant.as_ref()));
            cells([id, &time, &tenant, key, &or_dash(*status), &escaped(&change)])
        };
        context.output.show_table(&entries, ["ID", "TIME", "TENANT", "KEY", "STATUS", "CHANGE"], row)
    }
}
