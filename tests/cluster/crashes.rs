//! SIGKILL of roles and machines at random moments, with partitions and PostgreSQL failovers among them. `./dev
//! crash-test` raises the number of kills.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::FairMutex;

use super::*;

const DEFAULT_KILLS: u64 = 200;
/// Each round ends with a recovery, and a check of everything that has been acknowledged.
const KILLS_PER_ROUND: u64 = 100;
const LONGEST_PAUSE_MILLIS: u64 = 100;
/// Of this many rounds, one has a partition and one a failover.
const ROUNDS_PER_CYCLE: u64 = 4;
/// A number that is requested twice shows that two copies of the VM have run, or that it has lost its memory.
const TICK: &str =
    "while n=$((n + 1)); do timeout 3 wget -qO- http://api.example.test/tick/$n; sleep 1; done";

/// The acknowledged changes that must stay in force at the edge and the gateways.
#[derive(Default)]
struct Restrictions {
    revoked_tokens: Vec<String>,
    /// The policy allows one path, which has the number of its revision.
    attempted_revision: u32,
    confirmed_revision: u32,
    /// How often a role has itself refused something just after it was forbidden. Most other attempts merely fail.
    denied_paths: u32,
    denied_tokens: u32,
}

impl Restrictions {
    fn tighten(&mut self, world: &World, preview: &Preview<'_>) {
        self.attempted_revision += 1;
        let rules = format!(
            "[[allow]]\nhosts = ['api.example.test']\npaths = ['/revision/{}']",
            self.attempted_revision
        );
        world.write("numbered.toml", &format!("name = 'numbered'\n{rules}"));
        if world.cli("policy apply numbered.toml").status == 0 {
            let former = std::mem::replace(&mut self.confirmed_revision, self.attempted_revision);
            let (has_reached, response) = attempt(world, former);
            assert!(!has_reached, "the policy's revision {former} is still in force");
            self.denied_paths += u32::from(response.contains("egress_denied"));
        }
        let issued: Value =
            serde_json::from_str(&world.cli("url guarded 3000 --json").stdout).unwrap_or_default();
        let Some((id, token)) = issued["id"].as_str().zip(issued["token"].as_str()) else { return };
        // The edge of a cluster loads the route for this visit, and must then be told of the revocation.
        visit(preview, token);
        if world.cli(&format!("revoke guarded --token={id}")).status == 0 {
            let response = visit(preview, token);
            assert_ne!(response, "hello", "a revoked token works");
            self.denied_tokens += u32::from(response.contains("token_invalid"));
            self.revoked_tokens.push(token.into());
        }
    }

    fn assert_in_force(&self, world: &World, preview: &Preview<'_>) {
        for token in self.revoked_tokens.iter().rev().take(10) {
            eventually("a revoked token is refused", || {
                let response = visit(preview, token);
                assert_ne!(response, "hello");
                response.contains("token_invalid")
            });
        }
        let text = world.cli("policy show numbered").ok();
        let stored = text
            .split("/revision/")
            .nth(1)
            .and_then(|rest| rest.split('\'').next())
            .unwrap()
            .parse()
            .unwrap();
        assert!(stored >= self.confirmed_revision);
        eventually("the stored policy is in force", || attempt(world, stored).0);
    }
}

fn visit(preview: &Preview<'_>, token: &str) -> String {
    preview.anonymous("/").header(&format!("X-Porthole-Token: {token}")).0.run().stdout
}

/// Requests the path that a revision allows. Returns whether the server got the request, and the response.
fn attempt(world: &World, revision: u32) -> (bool, String) {
    let path = format!("/revision/{revision}");
    let count = || world.internet.requests().iter().filter(|request| request.ends_with(&path)).count();
    let before = count();
    let response = world.sandbox("guarded").curl(&format!("-i -m 5 http://api.example.test{path}")).stdout;
    (count() > before, response)
}

/// Every sandbox has its processes on its own host only, a deleted one is on none, and the VM has never repeated itself.
fn assert_nothing_runs_twice(world: &World, hosts: [&Member; 2], acknowledged: &Acknowledged) {
    eventually("each sandbox runs where the store says", || {
        let listed = acknowledged.assert_stored(world);
        let is_listed = |id: &str| listed.iter().any(|sandbox| sandbox["id"] == id);
        let folders = String::from_iter(
            hosts.map(|host| shell(&format!("ls {:?}", host.path("state/host/sandboxes"))).ok()),
        );
        folders.lines().all(is_listed)
            && listed.iter().all(|sandbox| {
                let (id, state) = (sandbox["id"].as_str().unwrap(), sandbox["state"].as_str().unwrap());
                let is_expected =
                    |host: &Member| matches!(state, "running" | "paused") && sandbox["host"] == host.name;
                hosts.iter().all(|host| host.runs(id) == is_expected(host))
            })
    });
    let ticks =
        || Vec::from_iter(world.internet.requests().into_iter().filter(|request| request.contains("/tick/")));
    let before = ticks().len();
    eventually("the VM ticks on", || ticks().len() > before);
    let ticks = ticks();
    assert_eq!(BTreeSet::from_iter(&ticks).len(), ticks.len(), "{ticks:?}");
}

#[test]
fn kills_partitions_and_failovers_lose_no_acknowledged_change_and_run_nothing_twice() {
    let total = std::env::var("PORTHOLE_TEST_KILLS")
        .ok()
        .and_then(|kills| kills.parse().ok())
        .unwrap_or(DEFAULT_KILLS);
    let mut cluster = Cluster::start_with("control,edge", "");
    let mut primary = cluster.postgres.take().unwrap();
    let mut standby = primary.add_standby();
    let (second, [a, b]) = (cluster.add("second", "control", ""), cluster.hosts(["a", "b"]));
    cluster.apply("[[allow]]\nhosts = ['api.example.test']");
    cluster.create("ticker", *VM, "--memory 128MiB --policy test --pause-after never", TICK);
    cluster.write(
        "numbered.toml",
        "name = 'numbered'\n[[allow]]\nhosts = ['api.example.test']\npaths = ['/revision/0']",
    );
    cluster.cli("policy apply numbered.toml").ok();
    let preview =
        cluster.create("guarded", Driver::Process, "--policy numbered", SERVE_HELLO).preview("3000");

    let (world, [mut killer, mut churner]) = (&*cluster, [0, 1].map(Rng::new));
    // The locks are fair, since each load takes its own again as soon as it has released it.
    let (acknowledged, restrictions, moves) =
        (FairMutex::new(Acknowledged::default()), FairMutex::new(Restrictions::default()), FairMutex::new(0));
    let loads: Vec<Box<dyn FnMut() + Send>> = vec![
        Box::new(|| acknowledged.lock().churn(world, &mut churner)),
        Box::new(|| restrictions.lock().tighten(world, &preview)),
        Box::new(|| {
            let mut moves = moves.lock();
            *moves += u32::from(world.cli("sandbox move ticker").status == 0);
        }),
    ];
    let mut roles = vec![(None, "control"), (None, "edge"), (Some(&second), "control")];
    roles.extend(
        [&a, &b].into_iter().flat_map(|host| ["gateway", "host", "tunnel"].map(|role| (Some(host), role))),
    );
    under_load(loads, |await_round| {
        for round in 0..total.div_ceil(KILLS_PER_ROUND) {
            let isolated = (round % ROUNDS_PER_CYCLE == 0).then(|| killer.pick(&[&second, &a, &b]));
            isolated.iter().for_each(|machine| machine.partition());
            let (mut kills, mut failover_at) =
                (0, (round % ROUNDS_PER_CYCLE == 1).then(|| killer.roll(KILLS_PER_ROUND)));
            while kills < KILLS_PER_ROUND {
                std::thread::sleep(Duration::from_millis(killer.roll(LONGEST_PAUSE_MILLIS)));
                if failover_at.take_if(|at| *at == kills).is_some() {
                    primary.crash();
                    standby.sql("SELECT pg_promote()");
                    let next = standby.add_standby();
                    primary = std::mem::replace(&mut standby, next);
                }
                let (machine, role) = killer.pick(&roles);
                let victims =
                    processes_in(role, machine.map_or_else(|| world.supervisor(), Member::supervisor));
                victims.iter().copied().for_each(kill_if_alive);
                if let Some(machine) = machine.filter(|_| killer.roll(50) == 0) {
                    machine.kill_all();
                    machine.spawn_supervisor();
                }
                kills += u64::from(!victims.is_empty());
            }
            isolated.iter().for_each(|machine| machine.reconnect());
            cluster.wait_until_ready();
            await_round();
            // Each lock stops its load.
            let (acknowledged, restrictions, _moves) =
                (acknowledged.lock(), restrictions.lock(), moves.lock());
            restrictions.assert_in_force(world, &preview);
            assert_nothing_runs_twice(world, [&a, &b], &acknowledged);
            eprintln!("{} kills", (round + 1) * KILLS_PER_ROUND);
        }
    });

    let Restrictions { revoked_tokens, denied_paths, denied_tokens, .. } = restrictions.into_inner();
    let moves = moves.into_inner();
    eprintln!("acknowledged: {moves} moves; refused at once: {denied_tokens} tokens, {denied_paths} paths");
    assert!(denied_paths > 0 && denied_tokens > 0 && moves > 0, "too little was acknowledged");
    revoked_tokens.iter().for_each(|token| assert_contains(&visit(&preview, token), "token_invalid"));
    acknowledged.into_inner().assert_in_force(world);
}
