//! `porthole doctor`: what this machine lacks, and whether a driver works on it.

mod checks;
mod suite;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use porthole_config::sandbox::Driver;
use porthole_vmm_agent::Requirement;
use serde_json::json;

use self::suite::{Suite, Verdict};
use crate::cli::as_in_json;
use crate::cli::output::{Output, headed, waiting};
use crate::daemon::{self, Interrupt, rootless};

#[derive(Args)]
pub(crate) struct Doctor {
    /// Take a sandbox of this driver through its whole life, in an installation that is made for that
    #[arg(long, value_name = "NAME", value_parser = as_in_json::<Driver>)]
    driver: Option<Driver>,
    /// The folder of a VM's image, which needs `sh`, `cat`, `date` and `sync`
    #[arg(long, value_name = "DIR", requires = "driver")]
    image: Option<PathBuf>,
    /// The settings whose resolvers, domain and certificates to check
    #[arg(long, value_name = "FILE", conflicts_with = "driver")]
    config: Option<PathBuf>,
}

impl Doctor {
    pub(crate) async fn run(self, output: Output) -> Result<ExitCode> {
        let settings = daemon::load_settings(self.config.as_deref())?;
        // First, since the network is left behind where there is no root.
        let advice = if self.driver.is_none() { checks::services(&settings) } else { Vec::new() };
        let mut needs = vec![checks::kernel()];
        if !rustix::process::geteuid().is_root() {
            ensure!(self.driver.is_none(), "trying a driver takes root; use sudo");
            let cgroup =
                Requirement::new("cgroup v2", "running without root", rootless::delegated_cgroup().map(drop));
            let entered = rootless::enter_new_namespaces().and_then(|()| rootless::leave_network());
            needs.extend([cgroup, Requirement::new("user namespaces", "running without root", entered)]);
        }
        for need in porthole_vmm_agent::requirements(self.driver).await {
            if !needs.iter().any(|known| known.name == need.name) {
                needs.push(need);
            }
        }
        let lacks_something = needs.iter().any(|need| need.lack.is_some());
        let Some(driver) = self.driver.filter(|_| !lacks_something) else {
            let row = |need: &Requirement, mark| {
                let state = need.lack.as_ref().map_or("ok".into(), |lack| format!("{mark}{lack}"));
                [need.name.into(), need.needed_by.into(), state]
            };
            let rows = needs
                .iter()
                .map(|need| row(need, ""))
                .chain(advice.iter().map(|need| row(need, "warning: ")));
            let told = |need: &Requirement, is_required| json!({ "name": need.name, "needed_by": need.needed_by, "lack": need.lack, "required": is_required });
            let told =
                needs.iter().map(|need| told(need, true)).chain(advice.iter().map(|need| told(need, false)));
            output.show(&Vec::from_iter(told), |_| headed(["NEED", "FOR", "STATE"], rows))?;
            return Ok(ExitCode::from(u8::from(lacks_something)));
        };
        ensure!(
            self.image.is_some() || !driver.runs_vm(),
            "name an image with --image; `./dev image` builds one, and in its folder `elf` one for Firecracker"
        );
        let image = self.image.map(std::path::absolute).transpose()?;

        let (mut interrupt, settings) = (Interrupt::listen()?, daemon::settings_with_free_ports()?);
        // Often /tmp is mounted `nodev`, where the jailer cannot work.
        let parent = std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into());
        let folder = tempfile::Builder::new()
            .prefix("porthole-doctor-")
            .tempdir_in(parent)
            .context("cannot make a folder")?;
        let state = daemon::enter(folder.path(), &settings)?;
        let mut suite = Suite::new(driver, image, &state, &settings);
        let steps = tokio::select! {
            steps = waiting(format!("trying {driver}"), suite.run()) => Ok(steps),
            () = interrupt.comes() => Err(anyhow!("it was interrupted")),
        };
        suite.stop_roles();
        let cleared = daemon::down(&state).await;
        let steps = steps?;
        let rows = steps.iter().map(|step| [step.step.into(), step.verdict.to_string(), step.detail.clone()]);
        output.show(&steps, |_| headed(["STEP", "OUTCOME", ""], rows))?;
        cleared.map(|_| ExitCode::from(u8::from(steps.iter().any(|step| step.verdict == Verdict::Failed))))
    }
}
