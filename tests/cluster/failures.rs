//! Failures and network partitions in a cluster that is serving traffic.

use super::*;

fn says_hello<'a>(preview: &'a Preview<'_>) -> impl FnMut() + Send + 'a {
    || assert_eq!(preview.get("/").ok(), "hello")
}

#[test]
fn a_single_failure_affects_only_its_own_machine() {
    let mut cluster = Cluster::start_with("control,edge", "");
    let mut primary = cluster.postgres.take().unwrap();
    let mut standby = primary.add_standby();
    let (standby_control, edge) = (cluster.add("standby", "control", ""), cluster.add("edge", "edge", ""));
    let [_a, _b, c] = cluster.hosts(["a", "b", "c"]);
    inject(&cluster);
    let [on_a, on_b, on_c] = ["a", "b", "c"].map(|host| hello_on(&cluster, host, "--policy test"));
    let [to_a, to_b, to_c] = [&on_a, &on_b, &on_c].map(|sandbox| sandbox.preview("3000"));
    let assert_is_whole = |name: &str| {
        cluster.wait_until_ready();
        let new = cluster.create(name, Driver::Process, "--policy test", SERVE_HELLO);
        edge.enter(says_hello(&new.preview("3000")));
        assert_gets_key(&new);
        new.act("delete");
    };

    under_load(
        vec![on_machine(edge.network(), says_hello(&to_a)), on_machine(edge.network(), says_hello(&to_b))],
        |await_round| {
            await_round();
            cluster.kill("edge");
            says_hello(&to_c)();
            [&edge, &standby_control, &c].iter().for_each(|machine| _ = machine.cli("reload").ok());
            await_round();

            cluster.kill("control");
            assert_eq!(cluster.entry_of("standby")["in_office"], true);
            assert_is_whole("after-control");
            standby_control.partition();
            eventually("the first machine is the leader again", || {
                cluster.entry_of("first")["in_office"] == true
            });
            assert_eq!(standby_control.cli("secret delete example").status, 1);
            standby_control.reconnect();
            assert_is_whole("after-partition");
            await_round();

            c.kill_all();
            to_c.get("/").assert_refused(503, "host_unavailable");
            assert_eq!((host_of(&on_c), &cluster.entry_of("c")["ready"]), (json!("c"), &json!(false)));
            cluster.cli("sandbox create refused --host c").refused("is unavailable");
            cluster.start(&c);
            eventually("its sandbox is served again", || to_c.get("/").body == "hello");
            await_round();

            on_c.act("pause");
            primary.crash();
            says_hello(&to_c)();
            assert_contains(&cluster.api("GET", "/v1/sandboxes").send().body, "_unavailable");
            await_round();
            primary.resume();
            assert_is_whole("after-restart");
            on_c.assert_is("running", 1);

            standby.crash();
            assert_eq!(
                cluster.api("PUT", "/v1/secrets/late").data(r#"{"value": "late"}"#).send().status,
                503
            );
            standby.resume();
            assert_is_whole("after-standby");

            cluster.cli("revoke on-c").ok();
            primary.crash();
            standby.sql("SELECT pg_promote()");
            assert_is_whole("after-failover");
            to_c.get("/").assert_refused(401, "token_invalid");
            await_round();
        },
    );
    assert_contains(&standby_control.cli("sandbox list").ok(), "on-a");
}

#[test]
fn with_every_control_down_known_previews_wakes_and_egress_still_work() {
    let mut cluster = Cluster::start_with("control", "");
    let (_host, edge) = (cluster.hosts(["a"]), cluster.add("edge", "edge", ""));
    inject(&cluster);
    let call = "mkdir -p www/cgi-bin; printf '#!/bin/sh\\necho; curl -sS https://api.example.test/key' >www/cgi-bin/call
        chmod +x www/cgi-bin/call";
    let sandbox =
        cluster.create("agent", Driver::Process, "--policy test", &format!("{call}; {SERVE_HELLO}"));
    let Preview { origin, token, link, .. } = sandbox.preview("3000");
    let call = |world: &World| {
        let preview = Preview { world, origin: origin.clone(), token: token.clone(), link: link.clone() };
        assert_eq!(edge.enter(|| preview.get("/cgi-bin/call")).ok(), "accepted");
    };
    call(&cluster);
    sandbox.act("stop");

    cluster.end(Signal::KILL);
    call(&cluster);
    cluster.up();
    cluster.sandbox("agent").assert_is("running", 1);
    let calls = cluster.log("--secret example");
    assert_eq!(calls.iter().map(|entry| entry["count"].as_u64().unwrap_or(1)).sum::<u64>(), 2);
}

#[test]
fn a_partitioned_machine_keeps_its_sandboxes_fails_closed_after_max_silence_and_catches_up() {
    let cluster = Cluster::start_with("control,edge", "max_silence = '10s'");
    let (lone, _b) = (cluster.add("lone", "edge,host", ""), cluster.hosts(["b"]));
    inject(&cluster);
    // The sandbox calls in a loop, because `exec` cannot reach it during the partition.
    let call = "while sleep 0.3; do echo $(curl -s -m 2 https://api.example.test/key) >>/out/calls; done &";
    let out = tempfile::tempdir().unwrap();
    shell(&format!("chmod 777 {:?}", out.path())).ok();
    let flags = format!("--host lone --policy test --mount {}:/out:rw", out.path().display());
    let agent = cluster.create("agent", Driver::Process, &flags, &format!("{call} {SERVE_HELLO}"));
    let (doomed, other) = (hello_on(&cluster, "lone", ""), hello_on(&cluster, "b", "").preview("3000"));
    let (id, doomed_id, revoked) = (agent.id(), doomed.id(), agent.preview("3000"));
    let last_call = || shell(&format!("tail -1 {:?}/calls", out.path())).stdout;
    eventually("it calls with the key", || last_call() == "accepted\n");
    says_hello(&revoked)();
    lone.enter(says_hello(&revoked));

    under_load(vec![Box::new(says_hello(&other))], |await_round| {
        lone.partition();
        lone.enter(says_hello(&revoked));
        revoked.get("/").assert_refused(503, "host_unavailable");
        let response = cluster.api("DELETE", "/v1/sandboxes/agent/tokens").send();
        assert_eq!(response.status, 202);
        assert_contains(&response.body, "edge on lone");
        cluster.cli("sandbox move agent b").refused("process");
        cluster.cli("sandbox delete on-lone");
        cluster.porthole("secret set example").feed(b"replaced").refused("not confirmed by: gateway on lone");

        eventually("its edge refuses all", || {
            lone.enter(|| revoked.request("/").flags("-k").send()).status == 503
        });
        eventually("its gateway refuses all", || !last_call().contains("accepted"));
        assert!(lone.runs(&id) && lone.runs(&doomed_id) && host_of(&agent) == "lone");
        await_round();
        lone.reconnect();
        cluster.wait_until_ready();
    });
    lone.enter(|| revoked.get("/")).assert_refused(401, "token_invalid");
    eventually("it is served again", || agent.preview("3000").get("/").body == "hello");
    eventually("what was deleted is gone", || !lone.has_files_of(&doomed_id));
    assert_contains(&agent.curl("https://api.example.test/key").ok(), "401");
    cluster.set_secret("example", API_KEY);
    assert_gets_key(&agent);
}
