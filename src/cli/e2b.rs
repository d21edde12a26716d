//! `porthole e2b`: the variables with which E2B's SDKs use this installation.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use clap::Subcommand;
use porthole_api::model::{RootCertificate, SystemStatus};
use porthole_runtime::tls;

use super::context::{Context, env_var, user_folder};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Print the variables that E2B's SDKs need, as in: eval "$(porthole e2b env)"
    Env,
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        ensure!(
            context.tenant.is_none(),
            "E2B's SDKs cannot name a tenant: set PORTHOLE_API_KEY to a key of that tenant instead"
        );
        let (client, status) = (context.client()?, context.get::<SystemStatus>("/v1/status").await?);
        let (url, key) = client.credentials();
        let roots = write_roots(context, &context.get("/v1/ca").await?)?.display().to_string();
        let variables = BTreeMap::from([
            ("E2B_API_KEY", key.expose().to_owned()),
            ("E2B_API_URL", format!("{url}/e2b")),
            ("E2B_DOMAIN", status.preview_domain),
            ("E2B_SANDBOX_URL", url.to_owned()),
            ("NODE_EXTRA_CA_CERTS", roots.clone()),
            ("REQUESTS_CA_BUNDLE", roots.clone()),
            ("SSL_CERT_FILE", roots),
        ]);
        let export =
            |(name, value): (&&str, &String)| format!("export {name}='{}'\n", value.replace('\'', r"'\''"));
        context.output.show(&variables, |variables| variables.iter().map(export).collect::<String>())
    }
}

/// `SSL_CERT_FILE` replaces the system's roots, so the file holds those too.
fn write_roots(context: &Context, own: &RootCertificate) -> Result<PathBuf> {
    let pem = own.pem.clone() + &tls::system_roots_pem();
    // After `sudo`, the program's user can read the state folder's top, but not root's home.
    let path = match env_var("PORTHOLE_URL") {
        None => context.state.root().join("e2b-roots.pem"),
        Some(url) => {
            let id = BASE64_URL_SAFE_NO_PAD.encode(&digest(&SHA256, url.as_bytes()).as_ref()[..9]);
            fs::create_dir_all(user_folder()?)?;
            user_folder()?.join(format!("e2b-roots-{id}.pem"))
        }
    };
    porthole_runtime::write_atomically(&path, pem.as_bytes())?;
    fs::set_permissions(&path, Permissions::from_mode(0o644))?;
    Ok(std::path::absolute(path)?)
}
