//! `porthole demo`: starts a temporary installation and mock servers on loopback, and runs the demo's steps.

mod dns_server;
mod mocks;
mod search;
mod tour;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use porthole_api::client::Client;
use porthole_config::sandbox::Driver;
use porthole_config::settings::{Resolver, Settings};

use self::mocks::Mocks;
pub(crate) use self::mocks::serve_page;
use self::tour::Tour;
use crate::daemon::{self, Supervisor, offline, state_dir};
use crate::flag_values::parse_enum;
use crate::output::Output;

#[derive(Args)]
pub(crate) struct Demo {
    /// Exit after the last step, instead of waiting for Ctrl-C
    #[arg(long)]
    once: bool,
    /// The sandbox's driver: process or qemu
    #[arg(long, default_value = "process", value_parser = parse_enum::<Driver>)]
    driver: Driver,
    /// The folder that holds the VM's image [default: the base image]
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
}

impl Demo {
    pub(crate) async fn run(mut self, output: Output) -> Result<()> {
        ensure!(
            self.driver == Driver::Qemu || Path::new("/usr/bin/curl").exists(),
            "the demo runs `curl` in its sandbox; install it with: sudo apt-get install curl"
        );
        ensure!(
            matches!(self.driver, Driver::Process | Driver::Qemu),
            "the demo supports only the process and qemu drivers; test other drivers with `porthole doctor --driver`"
        );
        self.image = self.image.map(std::path::absolute).transpose()?;
        let shutdown = daemon::shutdown_signal()?;
        let folder = tempfile::TempDir::with_prefix("porthole-demo-")
            .context("cannot create a folder for the demo")?;
        let mocks = Mocks::start().await?;
        let settings = settings(&mocks, &folder.path().canonicalize()?)?;

        let state = state_dir::prepare(folder.path(), &settings)?;
        let mut supervisor = Supervisor::start(&state, &settings)?;
        let show = async {
            supervisor.until_ready().await?;
            let (client, driver) = (Client::local(&state)?, self.driver);
            let tour = Tour { client, state: &state, settings: &settings, mocks: &mocks, output, driver };
            let link = tour.run(self.image).await?;
            if !self.once {
                tour.print_next_steps(&link)?;
                supervisor.supervise().await;
            }
            Ok(())
        };
        let outcome = tokio::select! {
            outcome = show => outcome,
            () = shutdown => if self.once { Err(anyhow!("the demo was interrupted")) } else { Ok(()) },
        };
        drop(supervisor);
        let stopped = offline::down(&state).await;
        outcome.and(stopped).and_then(|_| Ok(folder.close()?))
    }
}

fn settings(mocks: &Mocks, folder: &Path) -> Result<Settings> {
    let mut settings = daemon::settings_with_free_ports()?;
    let root = folder.join("demo-root.pem");
    std::fs::write(&root, &mocks.root)?;
    settings.gateway.extra_roots = vec![root];
    settings.gateway.resolvers = vec![Resolver(mocks.resolver.address)];
    Ok(settings)
}
