//! Routing from any edge to a sandbox on any host.

use std::process::Command;

use super::*;

#[test]
fn every_edge_reaches_and_wakes_a_sandbox_on_another_machine_and_obeys_a_revocation() {
    let cluster = Cluster::start_with("control,edge", "");
    let (_host, edge) = (cluster.hosts(["a"]), cluster.add("edge", "edge", ""));
    let app = cluster.app("app");
    let preview = app.preview("3000");
    let mut sockets = [preview.socket(), edge.enter(|| preview.socket())];
    app.act("pause");
    edge.enter(|| preview.anonymous("/").send()).assert_refused(401, "token_missing");
    app.assert_is("paused", 0);
    edge.enter(|| preview.get("/").ok());
    app.act("pause");
    assert!(sockets.iter_mut().all(echoes));
    app.assert_is("running", 2);
    app.preview("3001").get("/").assert_refused(502, "port_closed");

    let bytes = Vec::from_iter((0..3_000_000_u32).map(|number| b'a' + (number % 23) as u8));
    assert!(app.exec("cat").feed(&bytes).ok().as_bytes() == bytes);
    assert_eq!(app.sh("exit 7").status, 7);
    let key = cluster.path("key");
    shell(&format!("ssh-keygen -q -t ed25519 -N '' -f {key:?}")).ok();
    cluster.cli("ssh-key add app key.pub").ok();
    let mut ssh = Command::new("ssh");
    ssh.args("-F none -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -p 2222 -i".split(' '))
        .arg(key);
    assert!(edge.enter(|| ssh.args(["app@127.0.0.1", "cat"]).feed(&bytes)).ok().as_bytes() == bytes);

    cluster.cli("revoke app").ok();
    for refused in [preview.get("/"), edge.enter(|| preview.get("/"))] {
        refused.assert_refused(401, "token_invalid");
    }
    assert!(!sockets.iter_mut().any(echoes));

    let preview = app.preview("3000");
    let socket = edge.enter(|| preview.socket());
    app.set("--pause-after 1s");
    under_load(vec![on_machine(edge.network(), || _ = preview.get("/").ok())], |await_round| {
        await_round();
        let events = app.events();
        cluster.wait_for_timers();
        assert_eq!(app.events(), events);
    });
    drop(socket);
    app.wait_for_state("paused");
    app.act("delete");
    edge.enter(|| preview.get("/")).assert_refused(404, "sandbox_not_found");
}

#[test]
fn an_edge_caches_routes_only_for_recently_visited_sandboxes() {
    let mut cluster = Cluster::start_with("control,edge", "keep_routes = '3s'");
    let (_host, edge) = (cluster.hosts(["a"]), cluster.add("edge", "edge", ""));
    let [busy, once, never] = ["busy", "once", "never"].map(|name| {
        let Preview { origin, token, .. } =
            cluster.create(name, Driver::Process, "", SERVE_HELLO).preview("3000");
        (origin, token)
    });
    let visit = |world: &World, (origin, token): &(String, String)| {
        Preview { world, origin: origin.clone(), token: token.clone(), link: String::new() }.get("/")
    };
    let world = &*cluster;
    edge.enter(|| visit(world, &once).ok());
    under_load(vec![on_machine(edge.network(), || _ = visit(world, &busy).ok())], |await_round| {
        (0..4).for_each(|_| world.wait_for_timers());
        await_round();
    });

    cluster.end(Signal::TERM);
    assert_eq!(edge.enter(|| visit(&cluster, &busy)).ok(), "hello");
    for unknown in [once, never] {
        edge.enter(|| visit(&cluster, &unknown)).assert_refused(503, "control_unavailable");
    }
}

#[test]
fn all_edges_present_the_same_acme_certificate() {
    let mut cluster = Cluster::from_world(World::on_postgres(), "control,edge,host", "");
    let _pebble = Pebble::serve(&mut cluster, 86_400, DNS_HOOK);
    let (edge, preview) = (cluster.add("edge", "edge", ""), hello_on(&cluster, "first", "").preview("3000"));
    eventually("the other edge has the wildcard", || {
        edge.enter(|| preview.request("/").0.run().stdout == "hello")
    });
    assert_eq!(edge.enter(|| serial("a.preview.test")), serial("a.preview.test"));
}
