//! `porthole tenants` and `tenant`: tenants, their usage and their quotas.

use std::fmt::Display;
use std::num::NonZeroU32;
use std::str::FromStr;

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand};
use http::Method;
use porthole_api::model::{Named, QuotaChange, TenantUsage};
use porthole_config::quota::Quota;
use porthole_config::{Name, Size};

use super::context::Context;
use crate::output::{cells, or_dash, with_spinner};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Set a tenant's quota, and create the tenant if it is new. `none` removes a limit
    Set(Set),
    /// Delete a tenant with its keys, sandboxes, snapshots, images, policies, plugins, secrets and log. This cannot be undone
    #[command(visible_alias = "rm")]
    Delete {
        /// The tenant
        name: Name,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("limits").required(true).multiple(true))]
pub(super) struct Set {
    /// The tenant
    name: Name,
    /// The most sandboxes, in any state
    #[arg(long, value_name = "N", group = "limits")]
    sandboxes: Option<Limit<u32>>,
    /// The most memory of all its sandboxes together, in any state
    #[arg(long, value_name = "SIZE", group = "limits")]
    memory: Option<Limit<Size>>,
    /// The most disk of all its sandboxes together
    #[arg(long, value_name = "SIZE", group = "limits")]
    disk: Option<Limit<Size>>,
    /// The most images
    #[arg(long, value_name = "N", group = "limits")]
    images: Option<Limit<u32>>,
    /// The most snapshots
    #[arg(long, value_name = "N", group = "limits")]
    snapshots: Option<Limit<u32>>,
    /// The most API calls a second with the tenant's keys
    #[arg(long, value_name = "N", group = "limits")]
    calls_per_second: Option<Limit<NonZeroU32>>,
}

#[derive(Clone)]
struct Limit<T>(Option<T>);

impl<T: FromStr> FromStr for Limit<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        (text != "none").then(|| text.parse()).transpose().map(Self)
    }
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Set(set) => set.run(context).await,
            Self::Delete { name } => {
                let (client, path) = (context.client()?, format!("/v1/tenants/{name}"));
                let deleted =
                    with_spinner(format!("deleting {name}"), client.call(Method::DELETE, &path)).await?;
                context.output.confirm(&deleted, |_: &Named| format!("the tenant {name} is deleted"))
            }
        }
    }
}

impl Set {
    async fn run(self, context: &Context) -> Result<()> {
        let Self { name, sandboxes, memory, disk, images, snapshots, calls_per_second } = self;
        let change = QuotaChange {
            sandboxes: sandboxes.map(|limit| limit.0),
            memory: memory.map(|limit| limit.0),
            disk: disk.map(|limit| limit.0),
            images: images.map(|limit| limit.0),
            snapshots: snapshots.map(|limit| limit.0),
            calls_per_second: calls_per_second.map(|limit| limit.0),
        };
        let quota: Quota =
            context.client()?.send(Method::PATCH, &format!("/v1/tenants/{name}/quota"), &change).await?;
        context.output.show(&quota, |_| format!("the quota of {name} is set"))
    }
}

pub(super) async fn list(context: &Context) -> Result<()> {
    let tenants: Vec<TenantUsage> = context.get("/v1/tenants").await?;
    let row =
        |TenantUsage { name, deleting, sandboxes, images, snapshots, allocation, quota, traffic }: &TenantUsage| {
            let size = |bytes: Option<u64>| {
                or_dash(bytes.map(|bytes| if bytes == 0 { "0".into() } else { Size(bytes).to_string() }))
            };
            cells([
                &format!("{name}{}", if *deleting { " (deleting)" } else { "" }),
                &share(sandboxes, quota.sandboxes),
                &traffic.bytes_in,
                &traffic.bytes_out,
                &share(size(allocation.map(|total| total.memory)), quota.memory),
                &share(size(allocation.map(|total| total.disk)), quota.disk),
                &share(images, quota.images),
                &share(snapshots, quota.snapshots),
                &or_dash(quota.calls_per_second),
            ])
        };
    let titles =
        ["NAME", "SANDBOXES", "BYTES IN", "BYTES OUT", "MEMORY", "DISK", "IMAGES", "SNAPSHOTS", "CALLS/S"];
    context.output.show_table(&tenants, titles, row)
}

fn share(used: impl Display, limit: Option<impl Display>) -> String {
    limit.map_or_else(|| used.to_string(), |limit| format!("{used}/{limit}"))
}
