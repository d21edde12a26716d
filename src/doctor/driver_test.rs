//! The conformance test for drivers: runs one sandbox through its whole lifecycle.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Method;
use jiff::Timestamp;
use porthole_api::client::Client;
use porthole_api::model::Exec;
use porthole_api::model::Sandbox;
use porthole_config::lifecycle::State;
use porthole_config::sandbox::Driver;
use porthole_config::settings::Settings;
use porthole_runtime::StateDir;
use serde::Serialize;
use serde_json::{Value, json};

use crate::daemon::Supervisor;

/// Writes two marker files, one in the guest's memory and one on its disk, to check later which of them survive.
const WRITE_MARKS: &str = "echo memory >/dev/shm/mark && echo disk >mark";
const READ_MARKS: &str = "cat /dev/shm/mark mark";
/// Long enough to detect a guest whose clock is not corrected when it wakes.
const SLEEP_TIME: Duration = Duration::from_secs(3);
const BOTH_MARKS: &str = "memory\ndisk\n";

#[derive(Serialize)]
pub(super) struct Step {
    pub(super) step: &'static str,
    pub(super) verdict: StepResult,
    pub(super) detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum StepResult {
    Passed,
    Skipped,
    Failed,
}

impl std::fmt::Display for StepResult {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

pub(super) struct DriverTest<'a> {
    driver: Driver,
    image: Option<PathBuf>,
    state: &'a StateDir,
    settings: &'a Settings,
    supervisor: Option<Supervisor>,
    steps: Vec<Step>,
}

/// `Ok(None)` if the step passed, or `Ok(Some(reason))` if it was skipped.
type Outcome = Result<Option<String>>;

impl<'a> DriverTest<'a> {
    pub(super) fn new(
        driver: Driver,
        image: Option<PathBuf>,
        state: &'a StateDir,
        settings: &'a Settings,
    ) -> Self {
        Self { driver, image, state, settings, supervisor: None, steps: Vec::new() }
    }

    pub(super) async fn run(&mut self) -> Vec<Step> {
        self.run_step("start", Self::start).await;
        self.note_accelerator().await;
        self.run_step("pause and wake", async |test| test.sleep_and_wake(State::Paused).await).await;
        self.run_step("hibernate and wake", Self::hibernate).await;
        self.run_step("adopt after a restart", Self::adopt).await;
        self.run_step("fork", Self::fork).await;
        self.run_step("stop and start", Self::stop).await;
        self.run_step("delete", Self::delete).await;
        std::mem::take(&mut self.steps)
    }

    pub(super) fn stop_roles(&mut self) {
        self.supervisor = None;
    }

    async fn run_step(&mut self, step: &'static str, work: impl AsyncFnOnce(&mut Self) -> Outcome) {
        let has_failed = self.steps.iter().any(|step| step.verdict == StepResult::Failed);
        let (verdict, detail) =
            match if has_failed { Ok(Some("an earlier step failed".into())) } else { work(self).await } {
                Ok(None) => (StepResult::Passed, String::new()),
                Ok(Some(reason)) => (StepResult::Skipped, reason),
                Err(error) => (StepResult::Failed, format!("{error:#}")),
            };
        self.steps.push(Step { step, verdict, detail });
    }

    async fn start(&mut self) -> Outcome {
        self.restart_roles().await?;
        let mut new = json!({ "name": "probe", "driver": self.driver, "image": self.image });
        if self.driver == Driver::External {
            new = json!({ "name": "probe", "driver": self.driver, "hook": self.install_mock_platform()?, "helper": true, "link": { "veth": true } });
        }
        self.send(Method::POST, "", new).await?;
        if self.driver == Driver::External {
            // Report the sandbox as stopped, so that the wake hook starts the guest.
            self.send(Method::PUT, "/probe/state", json!({ "state": "stopped", "reported": true })).await?;
        }
        self.expect("probe", WRITE_MARKS, "").await
    }

    async fn note_accelerator(&mut self) {
        if let (Ok(Some(accelerator)), Some(start)) =
            (self.probe().await.map(|probe| probe.status.accelerator), self.steps.last_mut())
            && start.verdict == StepResult::Passed
        {
            start.detail = format!("under {accelerator}");
        }
    }

    async fn probe(&self) -> Result<Sandbox> {
        Client::local(self.state)?.call(Method::GET, "/v1/sandboxes/probe").await
    }

    async fn sleep_and_wake(&self, state: State) -> Outcome {
        self.set_state(state).await?;
        tokio::time::sleep(SLEEP_TIME).await;
        self.expect_to_wake(state).await
    }

    async fn hibernate(&mut self) -> Outcome {
        match self.set_state(State::Hibernated).await {
            Err(refusal) if self.driver == Driver::Process && refusal.to_string().contains("swap") => {
                Ok(Some("there is no swap".into()))
            }
            reached => reached.and(self.expect_to_wake(State::Hibernated).await),
        }
    }

    async fn adopt(&mut self) -> Outcome {
        let deepest = if self.driver == Driver::Process { State::Paused } else { State::Hibernated };
        for state in [State::Running, State::Paused, deepest] {
            self.set_state(state).await?;
            self.restart_roles().await?;
            self.expect_to_wake(state).await?;
        }
        Ok(None)
    }

    async fn fork(&mut self) -> Outcome {
        if !self.driver.runs_vm() {
            return Ok(Some(format!("the {} driver has no forks", self.driver)));
        }
        self.send(Method::POST, "/probe/forks", json!({ "names": ["one", "two"] })).await?;
        let change_marks = format!("{READ_MARKS}; echo changed >mark; echo changed >/dev/shm/mark; sync");
        self.expect("one", &change_marks, BOTH_MARKS).await?;
        self.expect("two", "cat /proc/sys/kernel/hostname", "two\n").await?;
        let sibling = self.expect("two", READ_MARKS, BOTH_MARKS).await;
        sibling.and(self.expect("probe", READ_MARKS, BOTH_MARKS).await)
    }

    async fn stop(&mut self) -> Outcome {
        self.set_state(State::Stopped).await?;
        self.expect("probe", "test ! -e /dev/shm/mark && cat mark", "disk\n").await
    }

    async fn delete(&mut self) -> Outcome {
        let client = Client::local(self.state)?;
        for Sandbox { name, id, .. } in client.call::<Vec<_>>(Method::GET, "/v1/sandboxes").await? {
            client.call::<Value>(Method::DELETE, &format!("/v1/sandboxes/{name}")).await?;
            ensure!(porthole_vmm_agent::processes_of(&id).is_err(), "the cgroup of {name} still exists");
        }
        Ok(None)
    }

    async fn expect_to_wake(&self, state: State) -> Outcome {
        let found = self.probe().await?;
        ensure!(found.status.state == state, "the sandbox is {} and should be {state}", found.status.state);
        let before = Timestamp::now().as_second();
        let script = format!("{READ_MARKS}; test $(date +%s) -ge {} || echo late", before - 1);
        self.expect("probe", &script, BOTH_MARKS).await
    }

    async fn expect(&self, sandbox: &str, script: &str, expected: &str) -> Outcome {
        let (client, exec) = (Client::local(self.state)?, Exec::of(["sh", "-c", script]));
        let (status, printed) = client.exec_to_end(&sandbox.parse()?, &exec).await?;
        ensure!(
            status == 0 && printed == expected,
            "in {sandbox}, `{script}` printed {printed:?} and exited with {status}"
        );
        Ok(None)
    }

    async fn set_state(&self, state: State) -> Result<()> {
        self.send(Method::PUT, "/probe/state", json!({ "state": state })).await
    }

    async fn send(&self, method: Method, path: &str, body: Value) -> Result<()> {
        let client = Client::local(self.state)?;
        client.send::<Value>(method, &format!("/v1/sandboxes{path}"), &body).await.map(drop)
    }

    async fn restart_roles(&mut self) -> Result<()> {
        self.stop_roles();
        self.supervisor.insert(Supervisor::start(self.state, self.settings)?).until_ready().await
    }

    /// Installs a mock platform for the `external` driver, and returns the path of its hook.
    fn install_mock_platform(&self) -> Result<PathBuf> {
        let folder = self.state.root().join("platform");
        fs::create_dir_all(folder.join("home"))?;
        let hook = include_bytes!("mock_hook.sh").as_slice();
        for (name, contents) in [("hook", hook), ("helper", porthole_vmm_agent::HELPER)] {
            fs::write(folder.join(name), contents)
                .and(fs::set_permissions(folder.join(name), Permissions::from_mode(0o755)))
                .context("cannot write the platform's files")?;
        }
        Ok(folder.join("hook"))
    }
}
