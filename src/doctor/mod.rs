//! `porthole doctor`: checks that this machine meets Porthole's requirements, or tests a driver.

mod checks;
mod driver_test;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use porthole_config::sandbox::Driver;
use porthole_vmm_agent::Requirement;
use serde_json::json;
use tempfile::TempDir;

use self::driver_test::{DriverTest, Step, StepResult};
use crate::config_file::load_settings;
use crate::daemon::{self, offline, rootless, state_dir};
use crate::flag_values::parse_enum;
use crate::output::{Output, cells, table_with_headings, with_spinner};

#[derive(Args)]
pub(crate) struct Doctor {
    /// Test this driver: run a sandbox through its whole lifecycle, in a temporary installation
    #[arg(long, value_name = "NAME", value_parser = parse_enum::<Driver>)]
    driver: Option<Driver>,
    /// The folder that holds the VM's image. It needs `sh`, `cat`, `date` and `sync` [default: the base image]
    #[arg(long, value_name = "DIR", requires = "driver")]
    image: Option<PathBuf>,
    /// The settings file whose resolvers, domain and certificates to check
    #[arg(long, value_name = "FILE", conflicts_with = "driver")]
    config: Option<PathBuf>,
}

impl Doctor {
    pub(crate) async fn run(self, output: Output) -> Result<ExitCode> {
        let settings = load_settings(self.config.as_deref())?;
        // The DNS checks come first, because without root this process then leaves the machine's network namespace.
        let warnings = if self.driver.is_none() { checks::warnings(&settings) } else { Vec::new() };
        let mut requirements = vec![checks::kernel()];
        if !rustix::process::geteuid().is_root() {
            ensure!(self.driver.is_none(), "testing a driver needs root; use sudo");
            let cgroup =
                Requirement::new("cgroup v2", "running without root", rootless::delegated_cgroup().map(drop));
            let entered = rootless::enter_new_namespaces().and_then(|()| rootless::leave_network());
            requirements
                .extend([cgroup, Requirement::new("user namespaces", "running without root", entered)]);
        }
        for need in porthole_vmm_agent::requirements(self.driver).await {
            if !requirements.iter().any(|known| known.name == need.name) {
                requirements.push(need);
            }
        }
        let is_any_unmet = requirements.iter().any(|need| need.problem.is_some());
        let Some(driver) = self.driver.filter(|_| !is_any_unmet) else {
            let required = requirements.iter().map(|need| (need, true));
            let all = || required.clone().chain(warnings.iter().map(|need| (need, false)));
            let rows = all().map(|(Requirement { name, needed_by, problem }, is_required)| {
                let mark = if is_required { "" } else { "warning: " };
                let state = problem.as_ref().map_or("ok".into(), |problem| format!("{mark}{problem}"));
                cells([name, needed_by, &state])
            });
            let report = all().map(|(need, is_required)| json!({ "name": need.name, "needed_by": need.needed_by, "lack": need.problem, "required": is_required }));
            output.show(&Vec::from_iter(report), |_| table_with_headings(["NEED", "FOR", "STATE"], rows))?;
            return Ok(ExitCode::from(u8::from(is_any_unmet)));
        };
        let image = self.image.map(std::path::absolute).transpose()?;

        let (shutdown, settings) = (daemon::shutdown_signal()?, daemon::settings_with_free_ports()?);
        // /tmp is often in memory, and too small for VMs' disks.
        let parent = std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into());
        let folder = TempDir::with_prefix_in("porthole-doctor-", parent)
            .context("cannot create a temporary folder")?;
        let state = state_dir::prepare(folder.path(), &settings)?;
        let mut test = DriverTest::new(driver, image, &state, &settings);
        let steps = tokio::select! {
            steps = with_spinner(format!("testing {driver}"), test.run()) => Ok(steps),
            () = shutdown => Err(anyhow!("the test was interrupted")),
        };
        test.stop_roles();
        let stopped = offline::down(&state).await;
        let steps = steps?;
        let row = |Step { step, verdict, detail }: &Step| cells([step, verdict, detail]);
        output.show_table(&steps, ["STEP", "OUTCOME", ""], row)?;
        stopped.map(|_| ExitCode::from(u8::from(steps.iter().any(|step| step.verdict == StepResult::Failed))))
    }
}
