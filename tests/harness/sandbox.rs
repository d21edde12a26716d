//! A sandbox, handled through the command line.

use std::process::Command;
use std::sync::LazyLock;

use porthole_config::sandbox::Driver;
use serde_json::Value;

use super::{FIXTURES, Outcome, Preview, Run, World, eventually};

/// The guest image's folder.
pub(crate) static IMAGE: LazyLock<String> = LazyLock::new(|| {
    std::env::var("PORTHOLE_TEST_IMAGE").unwrap_or_else(|_| {
        let built = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/dev")).arg("image").run().ok();
        built.lines().last().unwrap().to_owned()
    })
});

pub(crate) struct Sandbox<'a> {
    pub(crate) world: &'a World,
    pub(crate) name: String,
}

impl World {
    /// A sandbox that runs `script`, if there is one.
    #[track_caller]
    pub(crate) fn create(&self, name: &str, driver: Driver, flags: &str, script: &str) -> Sandbox<'_> {
        let mut create = self.porthole(&format!("sandbox create {name} --driver {driver} {flags}"));
        if driver == Driver::Qemu {
            create.args(["--image", &IMAGE]);
        }
        if !script.is_empty() {
            create.args(["--", "sh", "-c", script]);
        }
        create.run().ok();
        self.sandbox(name)
    }

    /// Serves `hello` on port 3000 of its loopback, and what `www` in its home holds.
    #[track_caller]
    pub(crate) fn web_server(&self, driver: Driver, flags: &str) -> Sandbox<'_> {
        self.create(
            "web",
            driver,
            flags,
            "mkdir -p www; printf hello >www/index.html; exec busybox httpd -f -p 127.0.0.1:3000 -h www",
        )
    }

    /// Runs `app.py` on 3000 and 8080, on 4000 of IPv4's loopback and on 6000 of IPv6's.
    #[track_caller]
    pub(crate) fn app(&self, name: &str) -> Sandbox<'_> {
        // The checkout may be closed to the sandbox's user.
        let app = std::fs::read_to_string(format!("{FIXTURES}/app.py")).unwrap();
        let listeners = "0.0.0.0:3000 0.0.0.0:8080 127.0.0.1:4000 [::1]:6000".split(' ');
        self.porthole(&format!("sandbox create {name} -- python3 -c")).arg(app).args(listeners).run().ok();
        let sandbox = self.sandbox(name);
        eventually("the app listens", || {
            self.cli(&format!("sandbox output {name}")).stdout.contains("listening")
        });
        sandbox
    }

    /// A process sandbox with no command, under a policy of these rules.
    #[track_caller]
    pub(crate) fn governed_by(&self, rules: &str) -> Sandbox<'_> {
        self.apply(rules);
        self.create("agent", Driver::Process, "--policy test", "")
    }

    /// One of three seconds, on a sandbox that is made for it.
    pub(crate) fn let_a_timer_run_out(&self) {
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

    /// Runs a Python script inside, with `socket` imported whole.
    pub(crate) fn python(&self, script: &str) -> Command {
        let lines = script.lines().map(|line| line.trim_start_matches(' '));
        let mut python = self.world.porthole(&format!("exec {} -- python3 -u -c", self.name));
        python.arg(format!("from socket import *\n{}", lines.collect::<Vec<_>>().join("\n")));
        python
    }

    /// From inside. The output is the body, a space and the status.
    pub(crate) fn curl(&self, arguments: &str) -> Outcome {
        self.sh(&format!("curl -sS -m 100 -w ' %{{http_code}}' {arguments}"))
    }

    /// `pause`, `stop`, `delete` and the like.
    #[track_caller]
    pub(crate) fn order(&self, verb: &str) {
        self.world.cli(&format!("sandbox {verb} {}", self.name)).ok();
    }

    pub(crate) fn show(&self) -> Value {
        self.world.cli(&format!("sandbox show {} --json", self.name)).json()
    }

    /// `flags` are those of `porthole sandbox set`.
    #[track_caller]
    pub(crate) fn set(&self, flags: &str) {
        self.world.cli(&format!("sandbox set {} {flags}", self.name)).ok();
    }

    #[track_caller]
    pub(crate) fn becomes(&self, state: &str) {
        eventually(&format!("{} is {state}", self.name), || self.show()["state"] == state);
    }

    /// Each as `paused by idleness`.
    pub(crate) fn events(&self) -> Vec<String> {
        let describe = |line: &str| {
            let event: Value = serde_json::from_str(line).unwrap();
            format!("{} by {}", event["event"].as_str().unwrap(), event["cause"].as_str().unwrap())
        };
        self.world.cli(&format!("events {} --json", self.name)).ok().lines().map(describe).collect()
    }

    /// Gives it a timer of one second, and shows that it stays awake for `reason` while a longer one runs out.
    #[track_caller]
    pub(crate) fn assert_kept_awake_by(&self, reason: &str) {
        let is_the_reason = || self.show()["awake_because"].as_array().unwrap().contains(&reason.into());
        eventually(&format!("it is awake for {reason}"), is_the_reason);
        let before = self.events();
        self.set("--pause-after 1s");
        self.world.let_a_timer_run_out();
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

    /// `arguments` are those of `porthole url`, after the name.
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

    /// The requests that `app.py` has had.
    pub(crate) fn requests(&self) -> Vec<String> {
        serde_json::from_value(self.sh("curl -sS localhost:3000/seen").json()).unwrap()
    }
}
