//! `porthole signing-key`: the keys that sign preview tokens.

use anyhow::Result;
use clap::Subcommand;
use http::Method;
use porthole_api::model::SigningKey;

use super::context::Context;

#[derive(Subcommand)]
pub(super) enum Command {
    /// List the keys that sign and verify preview tokens
    #[command(visible_alias = "ls")]
    List,
    /// Sign new tokens with a new key. Existing links keep working
    Rotate,
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output, path) = (context.client()?, context.output, "/v1/signing-keys");
        match self {
            Self::List => {
                let keys: Vec<SigningKey> = client.call(Method::GET, path).await?;
                let purpose = |key: &SigningKey| if key.current { "signs" } else { "verifies" };
                output.show_table(&keys, ["ID", "USE"], |key| [key.id.clone(), purpose(key).into()])
            }
            Self::Rotate => {
                let rotated = client.call(Method::POST, path).await?;
                output.confirm(&rotated, |key: &SigningKey| format!("signing with {}", key.id))
            }
        }
    }
}
