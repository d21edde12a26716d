//! `porthole demo`: a Porthole of its own, a small internet for it on loopback, and a tour of the main job.

mod inspect;
mod resolver;
mod servers;
mod tour;
mod visitor;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use porthole_api::client::Client;
use porthole_config::sandbox::Driver;
use porthole_config::settings::{Resolver, Settings};
use porthole_runtime::StateDir;

use self::servers::Outside;
pub(crate) use self::servers::serve_page;
use self::tour::Tour;
use crate::cli::as_in_json;
use crate::cli::output::Output;
use crate::daemon::{self, Interrupt, Supervisor};

#[derive(Args)]
pub(crate) struct Demo {
    /// Exit after the tour
    #[arg(long)]
    once: bool,
    /// process or qemu
    #[arg(long, default_value = "process", value_parser = as_in_json::<Driver>)]
    driver: Driver,
    /// The folder of the VM's image
    #[arg(long, value_name = "DIR", required_if_eq("driver", "qemu"))]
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
            "the demo runs on process or qemu; try `porthole doctor --driver`"
        );
        self.image = self.image.map(std::path::absolute).transpose()?;
        let mut interrupt = Interrupt::listen()?;
        let folder = tempfile::Builder::new()
            .prefix("porthole-demo-")
            .tempdir()
            .context("cannot make a folder for the demo")?;
        let outside = Outside::start().await?;
        let settings = settings(&outside, &folder.path().canonicalize()?)?;

        let state = daemon::enter(folder.path(), &settings)?;
        let mut supervisor = Supervisor::start(&state, &settings)?;
        let outcome = tokio::select! {
            outcome = self.show(&mut supervisor, &state, &settings, &outside, output) => outcome,
            () = interrupt.comes() => if self.once { Err(anyhow!("the demo was interrupted")) } else { Ok(()) },
        };
        drop(supervisor);
        let cleared = daemon::down(&state).await;
        outcome.and(cleared).and_then(|_| Ok(folder.close()?))
    }

    async fn show(
        &self,
        supervisor: &mut Supervisor,
        state: &StateDir,
        settings: &Settings,
        outside: &Outside,
        output: Output,
    ) -> Result<()> {
        supervisor.until_ready().await?;
        let tour =
            Tour { client: Client::local(state)?, state, settings, outside, output, driver: self.driver };
        let link = tour.run(self.image.clone()).await?;
        if !self.once {
            tour.suggest(&link)?;
            supervisor.keep().await;
        }
        Ok(())
    }
}

fn settings(outside: &Outside, folder: &Path) -> Result<Settings> {
    let mut settings = daemon::settings_with_free_ports()?;
    let root = folder.join("demo-root.pem");
    std::fs::write(&root, &outside.root)?;
    settings.gateway.extra_roots = vec![root];
    settings.gateway.resolvers = vec![Resolver(outside.resolver.address)];
    Ok(settings)
}
