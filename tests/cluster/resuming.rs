//! How roles catch up after a change of leader.

use super::*;

/// How many streams have begun from a position, and from a snapshot, under the present leader.
fn starts(cluster: &Cluster) -> [u64; 2] {
    cluster.wait_until_ready();
    ["position", "snapshot"].map(|from| cluster.metric(&format!("watch_starts_total{{from=\"{from}\"}}")))
}

#[test]
fn a_role_resumes_unless_it_has_missed_a_change() {
    let cluster = Cluster::start_with("control,edge", "");
    let (_standby, [a]) = (cluster.add("standby", "control", ""), cluster.hosts(["a"]));
    inject(&cluster);
    let sandbox = hello_on(&cluster, "a", "--policy test");
    let (known, unknown) = (sandbox.preview("3000"), cluster.app("app").preview("3000"));
    known.get("/").ok();

    cluster.kill("control");
    assert_eq!(starts(&cluster), [3, 0]);
    unknown.get("/").ok();
    assert_gets_key(&sandbox);
    cluster.set_secret("example", "replaced");
    assert_contains(&sandbox.curl("https://api.example.test/key").ok(), "401");
    sandbox.act("pause");
    assert_eq!(known.get("/").ok(), "hello");
    sandbox.assert_is("running", 1);

    a.partition();
    cluster.porthole("secret set example").feed(API_KEY.as_bytes()).refused("not confirmed by: gateway on a");
    a.reconnect();
    eventually("the gateway has taken a snapshot", || starts(&cluster)[1] == 1);
    assert_gets_key(&sandbox);
}
