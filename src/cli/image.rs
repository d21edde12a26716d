//! `porthole image`, and what other commands need in order to name an image and to show its pull.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::Subcommand;
use docker_credential::DockerCredential;
use http::Method;
use indicatif::HumanBytes;
use porthole_api::client::Client;
use porthole_api::model::{Image, ImagePull, NewImage, RegistryCredentials};
use porthole_config::{Name, Secret};
use porthole_images::source::Source;

use super::context::Context;
use crate::output::{cells, spinner};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// Without a terminal, progress is printed once in this many intervals.
const INTERVALS_PER_LINE: u32 = 25;
/// The name under which `docker login` stores Docker Hub's credentials.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

#[derive(Subcommand)]
pub(super) enum Command {
    /// Pull an OCI image and give it a name, or pull it again
    Add {
        /// A name for the image
        name: Name,
        /// A registry's reference, such as python:3.12, or oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE
        source: String,
        /// Sign in to the registry as this user, with the password from standard input [default: as `docker login` did]
        #[arg(long, value_name = "USER")]
        username: Option<String>,
        /// The host that gets the image first, and on whose disk a path is [default: control's machine]
        #[arg(long, value_name = "NAME")]
        host: Option<Name>,
    },
    /// List images
    #[command(visible_alias = "ls")]
    List,
    /// Delete images. Their sandboxes are not affected
    #[command(visible_alias = "rm")]
    Delete {
        /// The name of each image, or the source of one that has no name
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output) = (context.client()?, context.output);
        match self {
            Self::Add { name, source, username, host } => {
                let source = absolute(source)?;
                let credentials =
                    username.map(read_password).transpose()?.or_else(|| saved_credentials(&source));
                let (message, new) = (format!("adding {name}"), NewImage { name, source, credentials, host });
                let added =
                    with_progress(&client, message, client.send(Method::POST, "/v1/images", &new)).await?;
                output.show(&added, |image: &Image| {
                    format!("{} is {} ({})", image.name, image.digest, HumanBytes(image.size))
                })
            }
            Self::List => {
                let row = |Image { name, source, digest, size, used_at, .. }: &Image| {
                    let name = if name == source { "-" } else { name };
                    cells([&name, source, &&digest.hex()[..12], &HumanBytes(*size), &format!("{used_at:.0}")])
                };
                output.show_table(
                    &context.get::<Vec<_>>("/v1/images").await?,
                    ["NAME", "SOURCE", "DIGEST", "SIZE", "USED"],
                    row,
                )
            }
            Self::Delete { names } => {
                for name in names {
                    let name = absolute(name)?;
                    let name =
                        percent_encoding::utf8_percent_encode(&name, percent_encoding::NON_ALPHANUMERIC);
                    let deleted = client.call(Method::DELETE, &format!("/v1/images/{name}")).await?;
                    output.show(&deleted, |image: &Image| format!("{} is deleted", image.name))?;
                }
                Ok(())
            }
        }
    }
}

/// Turns the value of `--image` into what the API takes. An existing folder wins over a name or a source.
pub(super) fn resolve_flag(image: String) -> Result<String> {
    let path = Path::new(&image);
    if path.join("oci-layout").is_file() {
        absolute(format!("oci:{image}"))
    } else if path.is_dir() || image.starts_with(['/', '.']) {
        Ok(std::path::absolute(path)?.to_str().context("the image's path is not UTF-8")?.into())
    } else {
        absolute(image)
    }
}

/// The credentials that `docker login` or `podman login` has saved for the image's registry.
pub(super) fn saved_credentials(image: &str) -> Option<RegistryCredentials> {
    let Ok(Source::Registry(repository)) = image.parse() else { return None };
    let server = if repository.registry() == "docker.io" { DOCKER_HUB } else { repository.registry() };
    match docker_credential::get_credential(server)
        .or_else(|_| docker_credential::get_podman_credential(repository.registry()))
    {
        Ok(DockerCredential::UsernamePassword(username, password)) => {
            Some(RegistryCredentials { username, password: Secret::new(password) })
        }
        Ok(DockerCredential::IdentityToken(_)) | Err(_) => None,
    }
}

/// Shows `message`, or the tenant's pulls while there are any, until `work` finishes.
pub(super) async fn with_progress<T>(client: &Client, message: String, work: impl Future<Output = T>) -> T {
    let spinner = spinner(message.clone());
    let follow = async {
        for interval in 0..=u32::MAX {
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            let pulls: Vec<ImagePull> = client.call(Method::GET, "/v1/image-pulls").await.unwrap_or_default();
            let progress = pulls.last().map(describe);
            if let Some(progress) = progress
                .as_ref()
                .filter(|_| !io::stderr().is_terminal() && interval % INTERVALS_PER_LINE == 0)
            {
                eprintln!("{progress}");
            }
            spinner.set_message(progress.unwrap_or_else(|| message.clone()));
        }
        std::future::pending().await
    };
    tokio::select! {
        outcome = work => outcome,
        never = follow => never,
    }
}

fn describe(ImagePull { source, received_bytes, total_bytes, .. }: &ImagePull) -> String {
    match received_bytes < total_bytes {
        true => format!("pulling {source}: {} of {}", HumanBytes(*received_bytes), HumanBytes(*total_bytes)),
        false => format!("unpacking {source}"),
    }
}

/// Makes the path in a source absolute. The API checks everything else.
fn absolute(source: String) -> Result<String> {
    let Ok(Source::Local(mut local)) = source.parse() else { return Ok(source) };
    local.path = std::path::absolute(&local.path).with_context(|| format!("{source:?} names no path"))?;
    if local.path.iter().any(|part| part == "..") {
        local.path = local.path.canonicalize().unwrap_or(local.path);
    }
    Ok(Source::Local(local).to_string())
}

fn read_password(username: String) -> Result<RegistryCredentials> {
    ensure!(!io::stdin().is_terminal(), "pipe the password in, so that the terminal does not show it");
    Ok(RegistryCredentials { username, password: Secret::from_line(io::read_to_string(io::stdin())?) })
}
