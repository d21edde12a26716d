//! The one suite that every driver must pass.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Method;
use jiff::Timestamp;
use porthole_api::client::Client;
use porthole_api::model::Sandbox;
use porthole_config::lifecycle::State;
use porthole_config::sandbox::Driver;
use porthole_config::settings::Settings;
use porthole_runtime::StateDir;
use serde::Serialize;
use serde_json::{Value, json};

use crate::daemon::Supervisor;

/// One file is kept only in the guest's memory, and the other on its disk.
const WRITE_MARKS: &str = "echo memory >/dev/shm/mark && echo disk >mark";
const READ_MARKS: &str = "cat /dev/shm/mark mark";
/// A guest whose clock is not put right is then plainly late.
const NOTICEABLE_SLEEP: Duration = Duration::from_secs(3);
const BOTH_MARKS: &str = "memory\ndisk\n";

#[derive(Serialize)]
pub(super) struct Step {
    pub(super) step: &'static str,
    pub(super) verdict: Verdict,
    pub(super) detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verdict {
    Passed,
    Skipped,
    Failed,
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

pub(super) struct Suite<'a> {
    driver: Driver,
    image: Option<PathBuf>,
    state: &'a StateDir,
    settings: &'a Settings,
    supervisor: Option<Supervisor>,
    steps: Vec<Step>,
}

/// Why a step does not apply, if it does not.
type Outcome = Result<Option<String>>;

impl<'a> Suite<'a> {
    pub(super) fn new(
        driver: Driver,
        image: Option<PathBuf>,
        state: &'a StateDir,
        settings: &'a Settings,
    ) -> Self {
        Self { driver, image, state, settings, supervisor: None, steps: Vec::new() }
    }

    pub(super) async fn run(&mut self) -> Vec<Step> {
        self.take("start", Self::start).await;
        self.take("pause and wake", async |suite| suite.sleep_and_wake(State::Paused).await).await;
        self.take("hibernate and wake", Self::hibernate).await;
        self.take("adopt after a restart", Self::adopt).await;
        self.take("fork", Self::fork).await;
        self.take("stop and start", Self::stop).await;
        self.take("delete", Self::delete).await;
        std::mem::take(&mut self.steps)
    }

    pub(super) fn stop_roles(&mut self) {
        self.supervisor = None;
    }

    async fn take(&mut self, step: &'static str, work: impl AsyncFnOnce(&mut Self) -> Outcome) {
        let is_in_vain = self.steps.iter().any(|step| step.verdict == Verdict::Failed);
        let (verdict, detail) =
            match if is_in_vain { Ok(Some("an earlier step failed".into())) } else { work(self).await } {
                Ok(None) => (Verdict::Passed, String::new()),
                Ok(Some(reason)) => (Verdict::Skipped, reason),
                Err(error) => (Verdict::Failed, format!("{error:#}")),
            };
        self.steps.push(Step { step, verdict, detail });
    }

    async fn start(&mut self) -> Outcome {
        self.restart_roles().await?;
        let mut new = json!({ "name": "patient", "driver": self.driver, "image": self.image });
        if self.driver == Driver::External {
            new = json!({ "name": "patient", "driver": self.driver, "hook": self.play_platform()?, "helper": true, "link": { "veth": true } });
        }
        self.send(Method::POST, "", new).await?;
        if self.driver == Driver::External {
            // The wake hook then starts the first guest too.
            self.send(Method::PUT, "/patient/state", json!({ "state": "stopped", "reported": true })).await?;
        }
        self.expect("patient", WRITE_MARKS, "").await
    }

    async fn sleep_and_wake(&self, state: State) -> Outcome {
        self.reach(state).await?;
        tokio::time::sleep(NOTICEABLE_SLEEP).await;
        self.expect_to_wake(state).await
    }

    async fn hibernate(&mut self) -> Outcome {
        match self.reach(State::Hibernated).await {
            Err(refusal) if self.driver == Driver::Process && refusal.to_string().contains("swap") => {
                Ok(Some("there is no swap".into()))
            }
            reached => reached.and(self.expect_to_wake(State::Hibernated).await),
        }
    }

    async fn adopt(&mut self) -> Outcome {
        let deepest = if self.driver == Driver::Process { State::Paused } else { State::Hibernated };
        for state in [State::Running, State::Paused, deepest] {
            self.reach(state).await?;
            self.restart_roles().await?;
            self.expect_to_wake(state).await?;
        }
        Ok(None)
    }

    async fn fork(&mut self) -> Outcome {
        if !self.driver.runs_vm() {
            return Ok(Some(format!("the {} driver has no forks", self.driver)));
        }
        self.send(Method::POST, "/patient/forks", json!({ "names": ["one", "two"] })).await?;
        self.expect(
            "one",
            &format!("{READ_MARKS}; echo changed >mark; echo changed >/dev/shm/mark; sync"),
            BOTH_MARKS,
        )
        .await?;
        self.expect("two", "cat /proc/sys/kernel/hostname", "two\n").await?;
        self.expect("two", READ_MARKS, BOTH_MARKS)
            .await
            .and(self.expect("patient", READ_MARKS, BOTH_MARKS).await)
    }

    async fn stop(&mut self) -> Outcome {
        self.reach(State::Stopped).await?;
        self.expect("patient", "test ! -e /dev/shm/mark && cat mark", "disk\n").await
    }

    async fn delete(&mut self) -> Outcome {
        let client = Client::local(self.state)?;
        for Sandbox { name, id, .. } in client.call::<Vec<_>>(Method::GET, "/v1/sandboxes").await? {
            client.call::<Value>(Method::DELETE, &format!("/v1/sandboxes/{name}")).await?;
            ensure!(porthole_vmm_agent::processes_of(&id).is_err(), "the cgroup of {name} is left");
        }
        Ok(None)
    }

    async fn expect_to_wake(&self, state: State) -> Outcome {
        let found: Sandbox = Client::local(self.state)?.call(Method::GET, "/v1/sandboxes/patient").await?;
        ensure!(found.status.state == state, "the sandbox is {} and should be {state}", found.status.state);
        let before = Timestamp::now().as_second();
        self.expect(
            "patient",
            &format!("{READ_MARKS}; test $(date +%s) -ge {} || echo late", before - 1),
            BOTH_MARKS,
        )
        .await
    }

    async fn expect(&self, sandbox: &str, script: &str, expected: &str) -> Outcome {
        let command = ["sh", "-c", script].map(String::from).into();
        let running = Client::local(self.state)?
            .exec(&sandbox.parse()?, command, futures_util::stream::empty())
            .await?;
        let (status, printed) = running.finish().await?;
        ensure!(
            status == 0 && printed == expected,
            "in {sandbox}, `{script}` printed {printed:?} and ended with {status}"
        );
        Ok(None)
    }

    async fn reach(&self, state: State) -> Result<()> {
        self.send(Method::PUT, "/patient/state", json!({ "state": state })).await
    }

    async fn send(&self, method: Method, path: &str, body: Value) -> Result<()> {
        Client::local(self.state)?
            .send::<Value>(method, &format!("/v1/sandboxes{path}"), &body)
            .await
            .map(drop)
    }

    async fn restart_roles(&mut self) -> Result<()> {
        self.stop_roles();
        self.supervisor.insert(Supervisor::start(self.state, self.settings)?).until_ready().await
    }

    /// Returns the hook.
    fn play_platform(&self) -> Result<PathBuf> {
        let folder = self.state.root().join("platform");
        fs::create_dir_all(folder.join("home"))?;
        for (name, contents) in
            [("hook", &include_bytes!("container.sh")[..]), ("helper", porthole_vmm_agent::HELPER)]
        {
            let write = || {
                fs::write(folder.join(name), contents)
                    .and(fs::set_permissions(folder.join(name), Permissions::from_mode(0o755)))
            };
            write().context("cannot write the platform's files")?;
        }
        Ok(folder.join("hook"))
    }
}
