//! Creates and controls sandboxes through the command line.

use std::process::Command;
use std::sync::LazyLock;

use porthole_config::sandbox::Driver;
use serde_json::Value;

use super::{FIXTURES, Outcome, Preview, Run, World, eventually, tools};

/// The guest image's folder.
pub(crate) static IMAGE: LazyLock<String> = LazyLock::new(|| {
    std::env::var("PORTHOLE_TEST_IMAGE").unwrap_or_else(|_| {
        let built = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/dev")).arg("image").run().ok();
        built.lines().last().unwrap().to_owned()
    })
});

/// The driver of the tests' VMs: `qemu`, unless `PORTHOLE_TEST_VMM` names another.
pub(crate) static VM: LazyLock<Driver> = LazyLock::new(|| {
    std::env::var("PORTHOLE_TEST_VMM")
        .map_or(Driver::Qemu, |name| serde_json::from_value(name.into()).unwrap())
});

/// A guest script that serves `~/www` on 127.0.0.1:3000, with `hello` as the index page.
pub(crate) const SERVE_HELLO: &str =
    "mkdir -p www; printf hello >www/index.html; exec busybox httpd -f -p 127.0.0.1:3000 -h www";

pub(crate) struct Sandbox<'a> {
    pub(crate) world: &'a World,
    pub(crate) name: String,
}

impl World {
    /// Creates a sandbox whose command is `script`. An empty script means no command.
    #[track_caller]
    pub(crate) fn create(&self, name: &str, driver: Driver, flags: &str, script: &str) -> Sandbox<'_> {
        let mut create = self.porthole(&format!("sandbox create {name} --driver {driver} {flags}"));
        if driver.runs_vm() {
            create.args(["--image", &IMAGE]);
        }
        if !script.is_empty() {
            create.args(["--", "sh", "-c", script]);
        }
        create.run().ok();
        self.sandbox(name)
    }

    /// Creates the sandbox `web`, which serves its `~/www` on 127.0.0.1:3000. The index page is `hello`.
    #[track_caller]
    pub(crate) fn web_server(&self, driver: Driver, flags: &str) -> Sandbox<'_> {
        self.create("web", driver, flags, SERVE_HELLO)
    }

    /// Creates a sandbox that runs `app.py` on 0.0.0.0:3000, 0.0.0.0:8080, 127.0.0.1:4000 and `[::1]:6000`.
    #[track_caller]
    pub(crate) fn app(&self, name: &str) -> Sandbox<'_> {
        // The source goes in as an argument, because the sandbox's user may be unable to read the checkout.
        let app = std::fs::read_to_string(format!("{FIXTURES}/app.py")).unwrap();
        let listeners = "0.0.0.0:3000 0.0.0.0:8080 127.0.0.1:4000 [::1]:6000".split(' ');
        self.porthole(&format!("sandbox create {name} -- python3 -c")).arg(app).args(listeners).run().ok();
        let sandbox = self.sandbox(name);
        eventually("the app listens", || {
            self.cli(&format!("sandbox output {name}")).stdout.contains("listening")
        });
        sandbox
    }

    /// Creates the process sandbox `agent`, with no command, under a policy of `rules`.
    #[track_caller]
    pub(crate) fn agent_with_policy(&self, rules: &str) -> Sandbox<'_> {
        self.apply(rules);
        self.create("agent", Driver::Process, "--policy test", "")
    }

    /// Like [`Self::agent_with_policy`], with the test tools at /opt/tools.
    #[track_caller]
    pub(crate) fn agent_with_tools(&self, rules: &str) -> Sandbox<'_> {
        self.apply(rules);
        self.create("agent", Driver::Process, &format!("--policy test --mount {}:/opt/tools:ro", tools()), "")
    }

    /// Waits until a temporary sandbox's 3-second lifetime expires. Unlike a sleep, this proves that the host has run
    /// its timers.
    pub(crate) fn wait_for_timers(&self) {
        self.create("timer", Driver::Process, "--lifetime 3s", "");
        eventually("the timer has run out", || self.cli("sandbox show timer").status == 1);
    }

    pub(crate) fn sandbox(&self, name: &str) -> Sandbox<'_> {
        Sandbox { world: self, name: name.into() }
    }
}

impl<'a> Sandbox<'a> {
    pub(crate) fn exec(&self, script: &str) -> Command {
        let mut exec = self.world.porthole(&format!("exec {} -- sh -c", self.name));
        exec.arg(script);
        exec
    }

    pub(crate) fn sh(&self, script: &str) -> Outcome {
        self.exec(script).run()
    }

    /// A command that runs a Python script in the sandbox, after `from socket import *`.
    pub(crate) fn python(&self, script: &str) -> Command {
        let lines = script.lines().map(|line| line.trim_start_matches(' '));
        let mut python = self.world.porthole(&format!("exec {} -- python3 -u -c", self.name));
        python.arg(format!("from socket import *\n{}", lines.collect::<Vec<_>>().join("\n")));
        python
    }

    /// Runs curl in the sandbox. Stdout is the body, a space and the status.
    pub(crate) fn curl(&self, arguments: &str) -> Outcome {
        self.sh(&format!("curl -sS -m 100 -w ' %{{http_code}}' {arguments}"))
    }

    /// Runs `porthole sandbox VERB` on this sandbox, such as `pause` or `delete`, and asserts success.
    #[track_caller]
    pub(crate) fn act(&self, verb: &str) {
        self.world.cli(&format!("sandbox {verb} {}", self.name)).ok();
    }

    pub(crate) fn show(&self) -> Value {
        self.world.cli(&format!("sandbox show {} --json", self.name)).json()
    }

    /// Runs `porthole sandbox set` with `flags`.
    #[track_caller]
    pub(crate) fn set(&self, flags: &str) {
        self.world.cli(&format!("sandbox set {} {flags}", self.name)).ok();
    }

    #[track_caller]
    pub(crate) fn wait_for_state(&self, state: &str) {
        eventually(&format!("{} is {state}", self.name), || self.show()["state"] == state);
    }

    /// The sandbox's events, each formatted like `paused by idleness`.
    pub(crate) fn events(&self) -> Vec<String> {
        let describe = |line: &str| {
            let event: Value = serde_json::from_str(line).unwrap();
            format!("{} by {}", event["event"].as_str().unwrap(), event["cause"].as_str().unwrap())
        };
        self.world.cli(&format!("events {} --json", self.name)).ok().lines().map(describe).collect()
    }

    /// Sets a 1-second pause timer, and asserts that the sandbox stays awake for `reason` well past that second.
    #[track_caller]
    pub(crate) fn assert_kept_awake_by(&self, reason: &str) {
        let is_the_reason = || self.show()["awake_because"].as_array().unwrap().contains(&reason.into());
        eventually(&format!("it is awake for {reason}"), is_the_reason);
        let before = self.events();
        self.set("--pause-after 1s");
        self.world.wait_for_timers();
        assert!(self.events() == before && is_the_reason(), "{:?} {}", self.events(), self.show());
    }

    pub(crate) fn id(&self) -> String {
        self.show()["id"].as_str().unwrap().into()
    }

    pub(crate) fn processes(&self) -> Vec<u32> {
        porthole_vmm_agent::processes_of(&self.id().parse().unwrap()).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_is(&self, state: &str, wakes: u64) {
        let shown = self.show();
        assert_eq!((shown["state"].as_str(), shown["wakes"].as_u64()), (Some(state), Some(wakes)), "{shown}");
    }

    /// Creates a preview link. `arguments` follow the sandbox's name in `porthole url`.
    #[track_caller]
    pub(crate) fn preview(&self, arguments: &str) -> Preview<'a> {
        let made = self.world.cli(&format!("url {} {arguments} --json", self.name)).json();
        let field = |name: &str| made[name].as_str().unwrap().to_owned();
        Preview {
            world: self.world,
            origin: field("url").trim_end_matches('/').into(),
            token: field("token"),
            link: field("link"),
        }
    }

    /// The requests that `app.py` in this sandbox has received.
    pub(crate) fn requests(&self) -> Vec<String> {
        serde_json::from_value(self.sh("curl -sS localhost:3000/seen").json()).unwrap()
    }
}
