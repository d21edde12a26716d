//! One test's Porthole installation, with its machine and mock internet.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{
    Background, Internet, Outcome, Postgres, Run, enter_new_machine, eventually, has_fields, shell, signal,
    tools,
};

pub(crate) const PORTHOLE: &str = env!("CARGO_BIN_EXE_porthole");

/// If the test's folder has a file of this name, commands run that file instead of [`PORTHOLE`].
pub(crate) const INSTALLED: &str = "installed";

pub(crate) const ROLES: [&str; 4] = ["control", "edge", "gateway", "host"];

pub(crate) struct World {
    pub(crate) internet: Internet,
    up: Option<Background>,
    /// The store's database server. `None` with SQLite.
    pub(crate) postgres: Option<Postgres>,
    /// Mode 0700, like a folder under /root.
    folder: TempDir,
}

impl World {
    pub(crate) fn start() -> Self {
        Self::with_edge("")
    }

    /// Starts Porthole with `settings` appended to the `[edge]` table.
    pub(crate) fn with_edge(settings: &str) -> Self {
        let mut world = Self::new();
        world.configure(settings);
        world.up();
        world
    }

    /// Does not start Porthole. The store is SQLite, or PostgreSQL if `PORTHOLE_TEST_POSTGRES` is set.
    pub(crate) fn new() -> Self {
        if std::env::var_os("PORTHOLE_TEST_POSTGRES").is_some() {
            Self::on_postgres()
        } else {
            Self::on_sqlite()
        }
    }

    pub(crate) fn on_postgres() -> Self {
        let mut world = Self::on_sqlite();
        world.postgres = Some(Postgres::start(&world.path("internet.pem")));
        world.configure("");
        world
    }

    pub(crate) fn on_sqlite() -> Self {
        enter_new_machine();
        let folder = tempfile::Builder::new()
            .prefix("porthole-test-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .unwrap();
        let world = Self { internet: Internet::start(folder.path()), up: None, postgres: None, folder };
        world.configure("");
        world
    }

    /// Restarts Porthole with `settings` appended to the `[gateway]` table.
    pub(crate) fn restart_with_gateway(&mut self, settings: &str) {
        self.up = None;
        self.configure("");
        self.write(
            "porthole.toml",
            &self.read("porthole.toml").replace("[edge]", &format!("{settings}\n[edge]")),
        );
        self.up();
    }

    pub(crate) fn configure(&self, edge: &str) {
        let domain = if edge.contains("domain =") { "" } else { "domain = 'preview.test'" };
        let store = self.postgres.as_ref().map(|_| Postgres::settings("postgres")).unwrap_or_default();
        let resolver = self.internet.resolver.address;
        let gateway = format!("[gateway]\nresolvers = ['{resolver}']\nextra_roots = ['internet-root.pem']");
        self.write("porthole.toml", &format!("{gateway}\n[edge]\n{domain}\n{edge}\n{store}"));
    }

    pub(crate) fn up(&mut self) {
        self.up_with(self.porthole("up --config porthole.toml"));
    }

    pub(crate) fn up_with(&mut self, mut command: Command) {
        let mut up = command.stderr(self.log_file()).in_background();
        eventually("every role is ready", || {
            assert!(!up.has_ended(), "porthole up has ended");
            self.cli("status").status == 0
        });
        self.up = Some(up);
        self.write("root.pem", &self.cli("ca").ok());
    }

    /// Copies `program` to [`INSTALLED`], which later commands run. A Porthole that was started from that file runs the
    /// new copy after a reload.
    pub(crate) fn install(&self, program: &str) {
        shell(&format!("cp '{program}' {0:?}.new; mv {0:?}.new {0:?}", self.path(INSTALLED))).ok();
    }

    pub(crate) fn log_file(&self) -> File {
        File::options().create(true).append(true).open(self.path("log")).unwrap()
    }

    pub(crate) fn supervisor(&self) -> u32 {
        self.up.as_ref().unwrap().pid()
    }

    /// Ends `porthole up` with a signal, and returns its exit status.
    pub(crate) fn end(&mut self, how: Signal) -> Option<i32> {
        let mut up = self.up.take().unwrap();
        signal(up.pid(), how);
        up.wait()
    }

    /// A `porthole` command that runs in the test's folder. `arguments` is split at whitespace.
    pub(crate) fn porthole(&self, arguments: &str) -> Command {
        porthole_in(self.folder.path(), arguments)
    }

    /// A command that runs tests/browser/`scenario`.test.js against this installation.
    pub(crate) fn browser_test(&self, scenario: &str) -> Command {
        let mut node = Command::new(format!("{}/node/bin/node", tools()));
        node.arg("--test-reporter=spec")
            .arg(format!("{}/tests/browser/{scenario}.test.js", env!("CARGO_MANIFEST_DIR")));
        node.env("PORTHOLE", PORTHOLE).env("PORTHOLE_DIR", self.path("state")).env_remove("PORTHOLE_URL");
        node
    }

    pub(crate) fn cli(&self, arguments: &str) -> Outcome {
        self.porthole(arguments).run()
    }

    /// Applies the policy `rules`, under the name `test`.
    #[track_caller]
    pub(crate) fn apply(&self, rules: &str) {
        self.write("policy.toml", &format!("name = 'test'\n{rules}"));
        self.cli("policy apply policy.toml").ok();
    }

    #[track_caller]
    pub(crate) fn set_secret(&self, name: &str, value: &str) {
        self.porthole(&format!("secret set {name}")).feed(format!("{value}\n").as_bytes()).ok();
    }

    /// The egress log's entries. `arguments` go to `porthole log`.
    #[track_caller]
    pub(crate) fn log(&self, arguments: &str) -> Vec<Value> {
        self.cli(&format!("log --json {arguments}"))
            .ok()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Waits for an egress log entry that has all of `fields`.
    #[track_caller]
    pub(crate) fn wait_for_log_entry(&self, fields: Value) {
        eventually(&format!("the log has {fields}"), || {
            self.log("").iter().any(|entry| has_fields(entry, &fields))
        });
    }

    pub(crate) fn pid_of(&self, role: &str) -> u32 {
        let status = self.cli("status --json").json();
        let is_own = |entry: &&Value| {
            entry["role"] == role && entry["host"].as_str().is_none_or(|host| host == "first")
        };
        let role = status["roles"].as_array().unwrap().iter().find(is_own).unwrap();
        role["pid"].as_u64().unwrap().try_into().unwrap()
    }

    /// Kills a role, and waits until the supervisor has restarted the role.
    pub(crate) fn kill(&self, role: &str) {
        let pid = self.pid_of(role);
        signal(pid, Signal::KILL);
        eventually("the role is back", || {
            let status = self.cli("status --json");
            status.status == 0 && !status.stdout.contains(&format!("\"pid\":{pid},"))
        });
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let entries = if std::thread::panicking() { self.cli("log --last 30").stdout } else { String::new() };
        self.up = None;
        if std::thread::panicking() {
            eprintln!(
                "--- the log of porthole up\n{}",
                fs::read_to_string(self.path("log")).unwrap_or_default()
            );
            eprintln!("--- the end of porthole log\n{entries}");
        }
        self.cli("down");
    }
}

pub(super) fn porthole_in(folder: &Path, arguments: &str) -> Command {
    let installed = Some(folder.join(INSTALLED)).filter(|program| program.exists());
    let mut command = Command::new(installed.unwrap_or(PORTHOLE.into()));
    command.args(arguments.split_whitespace()).current_dir(folder);
    command.env("PORTHOLE_DIR", folder.join("state")).env_remove("PORTHOLE_URL").env_remove("RUST_BACKTRACE");
    command
}

/// The paths of the cgroups and mounts that the kernel still holds for a sandbox.
pub(crate) fn kernel_resources_of(id: &str) -> Vec<String> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let places = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    let traces = places.flat_map(|mount| match mount[2] {
        "cgroup2" => {
            fs::read_dir(mount[1]).unwrap().map(|entry| entry.unwrap().path().display().to_string()).collect()
        }
        _ => vec![mount[1].to_owned()],
    });
    traces.filter(|place| place.contains(id)).collect()
}

/// A small tmpfs mounted on the state folder. It must outlive the [`World`].
pub(crate) struct SmallDisk(PathBuf);

impl SmallDisk {
    pub(crate) fn under(world: &World, size: &str) -> Self {
        let disk = Self(world.path("state"));
        shell(&format!("mkdir {0}; mount -t tmpfs -o size={size},mode=755 disk {0}", disk.0.display())).ok();
        disk
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        shell(&format!("umount --lazy {0}; rmdir {0} $(dirname {0})", self.0.display()));
    }
}
