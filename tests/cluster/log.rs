//! The egress log of a cluster: stored by a standby, and exported by OTLP.

use std::collections::BTreeSet;

use super::*;

#[test]
fn each_entry_is_stored_once_across_a_standbys_crash_and_exported_when_the_receiver_is_up() {
    const REQUESTS: usize = 20;
    let cluster =
        Cluster::start_with("control,edge", "[telemetry]\negress_log = 'http://10.77.0.1:4318/v1/logs'");
    let (standby, _hosts) = (cluster.add("standby", "control", ""), cluster.hosts(["a"]));
    cluster.apply("[[allow]]\nhosts = ['api.example.test']");
    let sandbox = hello_on(&cluster, "a", "--policy test");
    let stored_by = |control: &str| cluster.metric(&format!("log_entries_total{{by=\"{control}\"}}"));
    let await_standby = || {
        let before = stored_by("standby");
        eventually("the gateway logs to the standby", || {
            sandbox.curl("http://denied.example.test/");
            stored_by("standby") > before
        })
    };
    let mut expected = Vec::new();
    let mut call_and_read = |round: &str| {
        sandbox.curl(&format!("'http://api.example.test/{round}/[1-{REQUESTS}]'")).ok();
        expected.extend((1..=REQUESTS).map(|number| json!(format!("/{round}/{number}"))));
        let logged = || {
            Vec::from_iter(
                cluster.log("--host api.example.test").iter().filter_map(|entry| entry.get("path").cloned()),
            )
        };
        eventually("the log has the entries", || logged().len() >= expected.len());
        assert_eq!(logged(), expected);
    };

    await_standby();
    let by_leader = stored_by("leader");
    call_and_read("first");
    assert_eq!(stored_by("leader"), by_leader);
    standby.kill_all();
    call_and_read("second");
    assert!(stored_by("leader") >= by_leader + REQUESTS as u64);
    cluster.start(&standby);
    await_standby();
    call_and_read("third");

    let receiver = venv_python().args([&format!("{FIXTURES}/collector.py"), "10.77.0.1"]).in_background();
    receiver.line_with("listening");
    let mut uids = BTreeSet::new();
    for path in expected {
        let record: Value = serde_json::from_str(&receiver.line_with("allowed GET")).unwrap();
        let fields = json!({
            "url.path": path, "server.address": "api.example.test", "server.port": 80, "porthole.verdict": "allowed",
            "porthole.tenant": "default", "porthole.sandbox": "on-a", "porthole.count": 1,
        });
        assert!(has_fields(&record, &fields), "{record}");
        assert!(uids.insert(record["log.record.uid"].as_str().unwrap().to_owned()));
    }
}
