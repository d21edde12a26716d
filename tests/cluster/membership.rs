//! Joining and leaving a cluster, certificate renewal, and the secrets that a machine is granted.

use super::*;

#[test]
fn a_join_token_works_once_and_an_unauthenticated_client_gets_nothing() {
    let cluster = Cluster::start_with("control,edge", "");
    let [a, impostor] = ["a", "copycat"].map(|name| cluster.machine(name, "host"));
    a.cli("up --config porthole.toml").refused("run `porthole join` first");
    a.join("porthole_join_e30").refused("not a whole token");
    a.join(&cluster.cli("host invite a --roles edge").ok()).refused("the token is for other roles");
    let expiring = cluster.cli("host invite late --ttl 1s").ok();
    let [replaced, token] = [(); 2].map(|()| cluster.cli("host invite a").ok());
    a.join(&replaced).refused("has been replaced");
    a.join(&token).ok();
    impostor.join(&token).refused("the token has been used");
    impostor.join(&cluster.cli("host invite a").ok()).refused("another machine is `a`");
    cluster.start(&a);
    a.cli("status").refused("set PORTHOLE_URL");
    cluster.wait_for_timers();
    impostor.join(&expiring).refused("has expired");

    let ask = format!("curl -sSk -m 60 --http2-prior-knowledge -d '' https://{}:7072/messages", a.address);
    assert_ne!(impostor.enter(|| shell(&ask)).status, 0);
    shell(&format!(
        "cd {:?}; openssl req -x509 -newkey ed25519 -nodes -subj /CN=edge -out own.pem -keyout own.pem",
        cluster.path("")
    ))
    .ok();
    assert_ne!(impostor.enter(|| shell(&format!("{ask} --cert {:?}", cluster.path("own.pem")))).status, 0);
    assert_eq!(hello_on(&cluster, "a", "").preview("3000").get("/").ok(), "hello");
}

#[test]
fn a_machine_that_has_run_alone_joins_once_it_has_no_sandboxes_and_loses_nothing() {
    let cluster = Cluster::start_with("control,edge", "");
    let a = cluster.machine("a", "host");
    let alone = |command: &str| {
        let mut up = a.enter(|| a.porthole("up").in_background());
        a.cli("status --wait 2m").ok();
        let printed = a.cli(command).ok();
        signal(up.pid(), Signal::TERM);
        up.wait();
        printed
    };
    let token = cluster.cli("host invite a").ok();
    alone("sandbox create box");
    a.join(&token).refused("with sandboxes or snapshots");
    alone("sandbox delete box");
    let root = alone("ca");
    a.join(&cluster.cli("host invite b --roles edge").ok()).refused("the token is for other roles");
    assert_eq!(alone("ca"), root);

    let key = a.read("state/control/api-key");
    let kept = a.join(&token).stderr;
    let kept = kept.trim().rsplit_once("kept in ").unwrap().1;
    assert_eq!(std::fs::read_to_string(format!("{kept}/control/api-key")).unwrap(), key);
    cluster.start(&a);
    assert_eq!(hello_on(&cluster, "a", "").preview("3000").get("/").ok(), "hello");
}

#[test]
fn certificates_renew_automatically_and_an_expired_certificate_needs_a_new_token() {
    let cluster = Cluster::start_with("control,edge", "certificate_lifetime = '6s'");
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
    a.spawn_supervisor();
    eventually("it says why it is not let in", || a.read("log").contains("porthole host invite"));
    a.kill_all();
    cluster.admit(&a, "");
    eventually("its sandbox is served again", || preview.get("/").body == "hello");
}

#[test]
fn a_host_has_only_its_own_sandboxes_secrets_and_policies() {
    let cluster = Cluster::start_with("control,edge", "");
    let hosts = cluster.hosts(["a", "b"]);
    let theirs = "sk-test-only-for-b-77c0de";
    inject(&cluster);
    cluster.set_secret("theirs", theirs);
    assert_gets_key(&hello_on(&cluster, "a", "--policy test"));
    let marker = "only-in-their-policy";
    cluster.write("theirs.toml", &format!("name = 'theirs'\n# {marker}\n{INJECT_API_KEY}"));
    cluster.cli("policy apply theirs.toml").ok();
    hello_on(&cluster, "b", "--policy theirs --secret example=theirs");
    // The first round delivers them as changes. The second, after the gateways' restart, delivers a snapshot.
    for _ in 0..2 {
        cluster.set_secret("example", API_KEY);
        let found = hosts.each_ref().map(|host| {
            Search::in_memory_of(vec![host.pid_of("gateway")], [API_KEY, theirs, marker].map(String::from))
                .found
        });
        assert_eq!(found, [[true, false, false], [false, true, true]]);
        hosts.iter().for_each(|host| _ = host.cli("reload").ok());
    }
}

#[test]
fn a_removed_machine_is_refused_and_its_sandboxes_start_elsewhere_under_the_same_url() {
    let cluster = Cluster::start_with("control,edge", "");
    let ([a, _b], edge) = (cluster.hosts(["a", "b"]), cluster.add("edge", "edge", ""));
    let sandbox = hello_on(&cluster, "a", "");
    let (id, preview) = (sandbox.id(), sandbox.preview("3000"));
    let app = cluster.app("app").preview("3000");
    let mut kept = edge.enter(|| app.socket());
    cluster.cli("host remove first").refused("the leader is on");
    cluster.cli("host remove nobody").refused("nobody");
    cluster.cli("host remove edge").ok();
    eventually("the edge has closed its connections", || !echoes(&mut kept));
    assert_ne!(edge.enter(|| preview.get("/")).status, 200);

    a.partition();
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
fn a_single_machine_on_sqlite_becomes_a_cluster_and_keeps_its_data() {
    let mut world = World::on_sqlite();
    world.up();
    world.cli("host invite a").refused("is not a cluster");
    world.set_secret("example", API_KEY);
    world.apply(INJECT_API_KEY);
    let Preview { origin, token, link, .. } =
        world.web_server(Driver::Process, "--policy test").preview("3000");
    world.end(Signal::TERM);
    world.postgres = Some(Postgres::start(&world.path("internet.pem")));
    let mut cluster = Cluster::from_world(world, "control,edge,host", "");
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
    // Every control must be able to decrypt a backup that another control made.
    eventually("both have the keys", || {
        second.read("state/control/backup-keys") == cluster.read("state/control/backup-keys")
    });
    let visit = || assert_eq!(preview.get("/").ok(), "hello");
    let far = cluster.sandbox("on-second").preview("3000");
    under_load(
        vec![Box::new(|| _ = far.get("/").ok()), on_machine(second.network(), visit)],
        |await_round| {
            for reload in
                [&|| cluster.cli("reload").ok(), &|| second.cli("reload").ok()] as [&dyn Fn() -> String; 2]
            {
                await_round();
                reload();
            }
            await_round();
        },
    );
    let revoked = cluster.read("state/control/api-key");
    cluster.cli("key revoke first").ok();
    cluster.end(Signal::TERM);
    eventually("the second machine is the leader, with the new key", || {
        second.cli("secret list").stdout.contains("example")
    });
    second.cli("url on-second 3000").ok();
    let status = cluster
        .curl("http://127.0.0.1:7070/v1/status")
        .header(&format!("Authorization: Bearer {}", revoked.trim()));
    assert_eq!(second.enter(|| status.send()).status, 401);
}
