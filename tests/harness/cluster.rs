//! A cluster of machines, each a network namespace, on one bridge. The [`World`]'s machine is named `first` and runs
//! PostgreSQL.

use std::cell::{Cell, RefCell};
use std::fs::{self, File, Permissions};
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use porthole_netd::Namespace;
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::internet::{path_of, start_resolver};
use super::resolver::Resolver;
use super::world::porthole_in;
use super::{
    Background, Outcome, PORTHOLE, POSTGRES_PASSWORD, Run, World, eventually, kernel_resources_of,
    process_status, processes_in, shell, signal,
};

const NETWORK: &str = "10.77.0";

pub(crate) struct Cluster {
    world: World,
    /// TOML appended to the `[cluster]` table of every machine.
    settings: String,
    machines: Cell<u8>,
}

/// A machine other than the first.
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) address: String,
    /// The command prefix under which `porthole up` runs.
    pub(crate) launcher: Vec<String>,
    up: RefCell<Option<Background>>,
    namespace: Namespace,
    _resolver: Resolver,
    folder: TempDir,
}

impl Cluster {
    /// Starts a cluster whose first machine has `roles`, such as `control,edge`. `settings` is appended to its
    /// `[cluster]` table.
    pub(crate) fn start_with(roles: &str, settings: &str) -> Self {
        let mut cluster = Self::from_world(World::on_postgres(), roles, settings);
        cluster.up();
        cluster
    }

    /// Configures `world` as the first machine of a cluster, without starting Porthole.
    pub(crate) fn from_world(world: World, roles: &str, settings: &str) -> Self {
        let switch = format!(
            "ip link add switch type bridge; ip address add {NETWORK}.254/24 dev switch; ip link set switch up"
        );
        world.internet.enter(|| shell(&switch).ok());
        let cluster = Self { world, settings: settings.into(), machines: Cell::new(0) };
        let (own, number) = (cluster.read("porthole.toml"), cluster.connect_to_bridge());
        let own = own.split("[store]").next().unwrap();
        cluster.write("porthole.toml", &format!("{own}\n{}", cluster.settings_for(number, roles)));
        cluster
    }

    /// Adds a machine, joins it to the cluster and waits until it is ready. `flags` go to `porthole host invite`.
    #[track_caller]
    pub(crate) fn add(&self, name: &str, roles: &str, flags: &str) -> Member {
        let member = self.machine(name, roles);
        self.admit(&member, &format!("--roles {roles} {flags}"));
        member
    }

    pub(crate) fn hosts<const N: usize>(&self, names: [&str; N]) -> [Member; N] {
        names.map(|name| self.add(name, "host", ""))
    }

    #[track_caller]
    pub(crate) fn admit(&self, member: &Member, flags: &str) {
        member.join(&self.cli(&format!("host invite {} {flags}", member.name)).ok()).ok();
        self.start(member);
    }

    #[track_caller]
    pub(crate) fn start(&self, member: &Member) {
        member.spawn_supervisor();
        eventually(&format!("{} is ready", member.name), || {
            assert!(!member.has_ended(), "porthole up has ended on {}", member.name);
            self.entry_of(&member.name)["ready"] == true
        });
    }

    /// Creates a machine that has not joined the cluster.
    pub(crate) fn machine(&self, name: &str, roles: &str) -> Member {
        let namespace = Namespace::new().unwrap();
        let connect = || {
            let number = self.connect_to_bridge();
            shell(&format!("ip link set lo up; ip route add default via {NETWORK}.254")).ok();
            Ok((number, start_resolver()))
        };
        let (number, _resolver) = namespace.enter(connect).unwrap();
        let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().unwrap();
        let (address, up) = (format!("{NETWORK}.{number}"), RefCell::new(None));
        let member = Member {
            name: name.into(),
            address,
            launcher: vec!["env".into()],
            up,
            namespace,
            _resolver,
            folder,
        };
        let (root, uid) = (self.path("internet-root.pem"), 0x7000_0000 + u32::from(number) * 0x20_0000);
        let own = format!(
            "edge.domain = 'preview.test'\ngateway = {{ resolvers = ['127.0.0.1:53'], extra_roots = [{root:?}] }}\n\
             [host]\nfirst_uid = {uid}"
        );
        fs::write(member.path("porthole.toml"), format!("{own}\n{}", self.settings_for(number, roles)))
            .unwrap();
        member
    }

    /// The machine's row in `porthole host list`, or null while the API is unavailable.
    pub(crate) fn entry_of(&self, name: &str) -> Value {
        let all: Vec<Value> = serde_json::from_str(&self.cli("host list --json").stdout).unwrap_or_default();
        all.into_iter().find(|machine| machine["name"] == name).unwrap_or_default()
    }

    /// The value of a series, such as `log_entries_total{by="leader"}`.
    pub(crate) fn metric(&self, series: &str) -> u64 {
        let (text, start) = (self.api("GET", "/metrics").send().ok(), format!("porthole_{series} "));
        text.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
    }

    pub(crate) fn wait_until_ready(&self) {
        eventually("every role is ready", || self.cli("status").status == 0);
    }

    /// Connects this thread's network namespace to the bridge. Returns the last octet of its address.
    fn connect_to_bridge(&self) -> u8 {
        let (number, outside) = (self.machines.get() + 1, path_of(&self.internet.outside));
        self.machines.set(number);
        shell(&format!(
            "ip link add lan type veth peer name port{number} netns {outside}
             ip address add {NETWORK}.{number}/24 dev lan; ip link set lan up
             nsenter --net={outside} ip link set port{number} master switch up"
        ))
        .ok();
        number
    }

    fn settings_for(&self, number: u8, roles: &str) -> String {
        let servers = format!("{NETWORK}.1:5432,{NETWORK}.1:5433");
        let store = format!(
            "[store]\nurl = 'postgres://test:{POSTGRES_PASSWORD}@{servers}/postgres?sslmode=disable'"
        );
        let (store, roles) =
            (if roles.contains("control") { &store } else { "" }, Vec::from_iter(roles.split(',')));
        format!("{store}\n[cluster]\nroles = {roles:?}\naddress = '{NETWORK}.{number}'\n{}", self.settings)
    }
}

impl Deref for Cluster {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

impl Member {
    /// Runs `work` in this machine's network namespace, so preview requests reach this machine's edge.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        self.namespace.enter(|| Ok(work())).unwrap()
    }

    /// The machine's network namespace. Unlike a `Member`, it can be shared with other threads.
    pub(crate) fn network(&self) -> &Namespace {
        &self.namespace
    }

    pub(crate) fn cli(&self, arguments: &str) -> Outcome {
        self.enter(|| self.porthole(arguments).run())
    }

    pub(crate) fn join(&self, token: &str) -> Outcome {
        self.enter(|| self.porthole("join --config porthole.toml").feed(token.as_bytes()))
    }

    pub(crate) fn spawn_supervisor(&self) {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut up = Command::new(&self.launcher[0]);
        up.args(&self.launcher[1..]).args([PORTHOLE, "up", "--dir", "state", "--config", "porthole.toml"]);
        let up = self.enter(|| up.current_dir(&self.folder).stderr(log).in_background());
        self.up.replace(Some(up));
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.up.borrow_mut().as_mut().is_none_or(Background::has_ended)
    }

    /// Kills the supervisor and every role. Sandboxes keep running.
    pub(crate) fn kill_all(&self) {
        let mut up = self.up.take().unwrap();
        let roles = ["control", "edge", "gateway", "host", "tunnel"].map(|role| processes_in(role, up.pid()));
        signal(up.pid(), Signal::KILL);
        up.wait();
        eventually("its roles have ended", || {
            roles.concat().iter().all(|pid| process_status(*pid, "Uid").is_none())
        });
    }

    pub(crate) fn supervisor(&self) -> u32 {
        self.up.borrow().as_ref().unwrap().pid()
    }

    pub(crate) fn pid_of(&self, role: &str) -> u32 {
        let mut pids = Vec::new();
        eventually(&format!("{} has one {role}", self.name), || {
            pids = processes_in(role, self.supervisor());
            pids.len() == 1
        });
        pids[0]
    }

    /// Partitions this machine from the rest of the cluster. The mock internet stays reachable.
    pub(crate) fn partition(&self) {
        self.drop_packets(&format!("{NETWORK}.0/24"));
    }

    /// Drops all packets from and to `addresses`.
    pub(crate) fn drop_packets(&self, addresses: &str) {
        let rules = format!(
            "table ip partition {{
                 chain in {{ type filter hook input priority 0; iifname lan ip saddr {addresses} drop; }}
                 chain out {{ type filter hook postrouting priority 0; oifname lan ip daddr {addresses} drop; }}
             }}\n"
        );
        self.enter(|| Command::new("nft").args(["-f", "-"]).feed(rules.as_bytes())).ok();
    }

    pub(crate) fn reconnect(&self) {
        self.enter(|| shell("nft delete table ip partition")).ok();
    }

    /// Whether the sandbox has a process on this machine.
    pub(crate) fn runs(&self, id: &str) -> bool {
        kernel_resources_of(&format!("{id}-on-{}", self.name)).iter().any(|cgroup| {
            fs::read_to_string(format!("{cgroup}/cgroup.procs")).is_ok_and(|pids| !pids.is_empty())
        })
    }

    pub(crate) fn has_files_of(&self, id: &str) -> bool {
        self.path(&format!("state/host/sandboxes/{id}")).exists()
    }

    /// Replaces `old` with `new` in the machine's settings file.
    pub(crate) fn configure(&self, old: &str, new: &str) {
        fs::write(self.path("porthole.toml"), self.read("porthole.toml").replace(old, new)).unwrap();
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub(crate) fn porthole(&self, arguments: &str) -> Command {
        porthole_in(self.folder.path(), arguments)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.up.take();
        if std::thread::panicking() {
            eprintln!("--- the log of porthole up on {}\n{}", self.name, self.read("log"));
        }
        self.cli("down");
    }
}
