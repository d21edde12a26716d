//! A rolling upgrade of a cluster, so that new roles run against the last release's roles.

use super::*;

#[test]
#[ignore = "it needs the release's program"]
fn with_the_release_a_reload_of_each_machine_in_turn_fails_no_request() {
    let released = std::env::var("PORTHOLE_TEST_RELEASED").unwrap();
    let world = World::on_postgres();
    world.install(&released);
    let mut cluster = Cluster::from_world(world, "control,edge", "");
    cluster.up();
    let install = |machine: &Member, program: &str| {
        shell(&format!("cp --remove-destination '{program}' {:?}", machine.path(INSTALLED))).ok();
    };
    let [early, late] = ["early", "late"].map(|name| {
        let mut machine = cluster.machine(name, "edge,host");
        install(&machine, &released);
        let script = format!("exec {:?} \"$@\"", machine.path(INSTALLED));
        machine.launcher = vec!["sh".into(), "-c".into(), script];
        cluster.admit(&machine, "--roles edge,host");
        machine
    });
    cluster.set_secret("example", API_KEY);
    cluster.apply(INJECT_API_KEY);
    // A gateway is sent only the policies that its sandboxes use.
    cluster.write("new.toml", "name = 'new'");
    cluster.cli("policy apply new.toml").ok();
    cluster.create("bystander", Driver::Process, "--host late --policy new", "");
    cluster.write("new.toml", &format!("name = 'new'\n{INJECT_API_KEY}\nguest_credentials = true"));
    let serve = "mkdir www; printf hello >www/index.html; exec busybox httpd -f -p 3000 -h www";
    let sandboxes = ["early", "late"]
        .map(|host| cluster.create(host, Driver::Process, &format!("--host {host} --policy test"), serve));
    let previews = sandboxes.each_ref().map(|sandbox| sandbox.preview("3000"));
    let visit = || {
        previews.iter().for_each(|preview| assert_eq!(preview.get("/").ok(), "hello"));
        Ok(())
    };
    let edges = [early.network(), late.network()];

    let loads: Vec<Box<dyn FnMut() + Send>> = vec![
        Box::new(|| visit().unwrap()),
        Box::new(|| edges.iter().for_each(|edge| edge.enter(visit).unwrap())),
        Box::new(|| sandboxes.iter().for_each(assert_gets_key)),
    ];
    under_load(loads, |await_round| {
        await_round();
        install(&early, PORTHOLE);
        early.cli("reload").ok();
        await_round();
        cluster.apply(INJECT_API_KEY);

        cluster.install(PORTHOLE);
        cluster.cli("reload").ok();
        await_round();
        cluster.apply(INJECT_API_KEY);
        cluster.cli("policy apply new.toml").refused("not confirmed by: gateway on late.");

        install(&late, PORTHOLE);
        late.cli("reload").ok();
        await_round();
    });
    eventually("every gateway reads the new key", || cluster.cli("policy apply new.toml").status == 0);
    for log in [cluster.read("log"), early.read("log"), late.read("log")] {
        assert!(
            ["hanging up", "cannot load", "ignored", "panicked"].iter().all(|fault| !log.contains(fault)),
            "{log}"
        );
    }
}
