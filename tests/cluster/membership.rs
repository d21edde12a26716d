//! Joining, staying and leaving, and what a machine is trusted with.

use super::*;

#[test]
fn a_token_admits_one_machine_once_and_a_stranger_gets_nothing() {
    let cluster = Cluster::found("control,edge", "");
    let [a, copycat] = ["a", "copycat"].map(|name| cluster.machine(name, "host"));
    a.cli("up --config porthole.toml").refused("run `porthole join` first");
    a.join("porthole_join_e30").refused("not a whole token");
    a.join(&cluster.cli("host invite a --roles edge").ok()).refused("the token is for other roles");
    let expiring = cluster.cli("host invite late --ttl 1s").ok();
    let [replaced, token] = [(); 2].map(|()| cluster.cli("host invite a").ok());
    a.join(&replaced).refused("has been replaced");
    a.join(&token).ok();
    copycat.join(&token).refused("the token has been used");
    copycat.join(&cluster.cli("host invite a").ok()).refused("another machine is `a`");
    cluster.start(&a);
    a.cli("status").refused("set PORTHOLE_URL");
    cluster.let_a_timer_run_out();
    copycat.join(&expiring).refused("has expired");

    let ask = format!("curl -sSk -m 60 --http2-prior-knowledge -d '' https://{}:7072/messages", a.address);
    assert_ne!(copycat.enter(|| shell(&ask)).status, 0);
    shell(&format!(
        "cd {:?}; openssl req -x509 -newkey ed25519 -nodes -subj /CN=edge -out own.pem -keyout own.pem",
        cluster.path("")
    ))
    .ok();
    assert_ne!(copycat.enter(|| shell(&format!("{ask} --cert {:?}", cluster.path("own.pem")))).status, 0);
    assert_eq!(hello_on(&cluster, "a", "").preview("3000").get("/").ok(), "hello");
}

#[test]
fn certificates_renew_themselves_and_one_that_has_expired_takes_a_new_token() {
    let cluster = Cluster::found("control,edge", "certificate_lifetime = '6s'");
    let [a] = cluster.hosts(["a"]);
    let preview = hello_on(&cluster, "a", "").preview("3000");
    let await_renewals = |read: &dyn Fn() -> String| {
        for _ in 0..5 {
            let before = read();
            eventually("the certificate is renewed", || read() != before);
        }
    };
    await_renewals(&|| a.read("state/tunnel/membership.json"));
    cluster.kill("edge");
    a.kill_all();
    cluster.start(&a);
    assert_eq!(preview.get("/").ok(), "hello");

    a.kill_all();
    await_renewals(&|| cluster.read("state/edge/membership.json"));
    a.switch_on();
    eventually("it says why it is not let in", || a.read("log").contains("porthole host invite"));
    a.kill_all();
    cluster.admit(&a, "");
    eventually("its sandbox is served again", || preview.get("/").body == "hello");
}

#[test]
fn a_host_has_only_its_own_sandboxes_secrets() {
    let cluster = Cluster::found("control,edge", "");
    let hosts = cluster.hosts(["a", "b"]);
    let theirs = "sk-test-only-for-b-77c0de";
    inject(&cluster);
    cluster.set_secret("theirs", theirs);
    assert_gets_key(&hello_on(&cluster, "a", "--policy test"));
    hello_on(&cluster, "b", "--policy test --secret example=theirs");
    // Both as a change and in a snapshot.
    for _ in 0..2 {
        cluster.set_secret("example", API_KEY);
        let found = hosts.each_ref().map(|host| {
            Search::in_memory_of(vec![host.pid_of("gateway")], [API_KEY, theirs].map(String::from)).found
        });
        assert_eq!(found, [[true, false], [false, true]]);
        cluster.kill("control");
    }
}

#[test]
fn a_removed_machine_is_shut_out_and_its_sandboxes_start_elsewhere_under_the_same_url() {
    let cluster = Cluster::found("control,edge", "");
    let ([a, _b], edge) = (cluster.hosts(["a", "b"]), cluster.add("edge", "edge", ""));
    let sandbox = hello_on(&cluster, "a", "");
    let (id, preview) = (sandbox.id(), sandbox.preview("3000"));
    let app = cluster.app("app").preview("3000");
    let mut kept = edge.enter(|| app.socket());
    cluster.cli("host remove first").refused("the leader is on");
    cluster.cli("host remove nobody").refused("nobody");
    cluster.cli("host remove edge").ok();
    eventually("the edge has let its visitors go", || !echoes(&mut kept));
    assert_ne!(edge.enter(|| preview.get("/")).status, 200);

    a.cut_off();
    cluster.cli("host remove a").refused("still has sandboxes");
    cluster.cli("host remove a --force").ok();
    assert_contains(&sandbox.show().to_string(), "its host `a` was removed");
    assert_eq!((preview.get("/").ok(), host_of(&sandbox)), ("hello".into(), json!("b")));

    a.reconnect();
    eventually("it has stopped what was its own", || !a.runs(&id));
    a.kill_all();
    a.cli("up --config porthole.toml").refused("has been removed from its cluster");
    assert_eq!(cluster.entry_of("a"), Value::Null);
}

#[test]
fn one_machine_on_sqlite_grows_into_a_cluster_and_keeps_what_it_has() {
    let mut world = World::on_sqlite();
    world.up();
    world.cli("host invite a").refused("is not a cluster");
    world.set_secret("example", API_KEY);
    world.apply(INJECTING);
    let Preview { origin, token, link, .. } =
        world.web_server(Driver::Process, "--policy test").preview("3000");
    world.end(Signal::TERM);
    world.postgres = Some(Postgres::start(&world.path("internet.pem")));
    let mut cluster = Cluster::around(world, "control,edge,host", "");
    cluster.cli("move-store --config porthole.toml").ok();
    cluster.up();

    let second = cluster.add("second", "control,edge,host", "");
    let preview = Preview { world: &cluster, origin, token, link };
    assert_eq!([preview.get("/").ok(), second.enter(|| preview.get("/").ok())], ["hello"; 2]);
    assert_gets_key(&cluster.sandbox("web"));
    assert_gets_key(&hello_on(&cluster, "second", "--policy test"));
    assert_contains(&second.cli("sandbox list").ok(), "web");

    cluster.cli("master-key rotate").ok();
    cluster.cli("recovery-key new").ok();
    cluster.cli("backup saved").ok();
    // Any control can open a backup, whichever has made it.
    eventually("both have the keys", || {
        second.read("state/control/backup-keys") == cluster.read("state/control/backup-keys")
    });
    let visit = || assert_eq!(preview.get("/").ok(), "hello");
    let far = cluster.sandbox("on-second").preview("3000");
    under_load(vec![Box::new(|| _ = far.get("/").ok()), at(second.network(), visit)], |go_on| {
        for reload in
            [&|| cluster.cli("reload").ok(), &|| second.cli("reload").ok()] as [&dyn Fn() -> String; 2]
        {
            go_on();
            reload();
        }
        go_on();
    });
    let revoked = cluster.read("state/control/api-key");
    cluster.cli("key revoke first").ok();
    cluster.end(Signal::TERM);
    eventually("the second has taken office, with the new key", || {
        second.cli("secret list").stdout.contains("example")
    });
    second.cli("url on-second 3000").ok();
    let status = cluster
        .curl("http://127.0.0.1:7070/v1/status")
        .header(&format!("Authorization: Bearer {}", revoked.trim()));
    assert_eq!(second.enter(|| status.send()).status, 401);
}
