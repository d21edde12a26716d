//! Metrics, logs, traces, and the doctor.

use std::collections::BTreeMap;

use porthole_runtime::authority::Authority;

use super::*;

/// The metrics, parsed by Prometheus's own Python client.
fn metrics(world: &World) -> BTreeMap<String, f64> {
    let parse = "import json, sys; from prometheus_client.parser import text_string_to_metric_families as read
print(json.dumps({' '.join([s.name, *s.labels.values()]): s.value for f in read(sys.stdin.read()) for s in f.samples}))";
    serde_json::from_value(
        venv_python().args(["-c", parse]).feed(world.api("GET", "/metrics").send().ok().as_bytes()).json(),
    )
    .unwrap()
}

#[test]
fn metrics_count_across_a_roles_restart_and_gain_no_series() {
    let world = World::start();
    let (series, app) = (Vec::from_iter(metrics(&world).into_keys()), agent(&world, "app"));
    let preview = app.preview("3000");
    app.act("pause");
    preview.get("/respond").ok();
    preview.anonymous("/").send();
    app.curl("https://api.example.test/key https://denied.example.test/");
    let has = |expected: &[(&str, f64)]| {
        let metrics = metrics(&world);
        expected.iter().all(|(name, value)| metrics[&format!("porthole_{name}")] == *value)
    };
    eventually("all is counted", || {
        has(&[
            ("preview_seconds_count 2xx", 1.0),
            ("preview_refusals_total 4xx", 1.0),
            ("wake_seconds_count paused", 1.0),
            ("plugin_seconds_count done", 1.0),
            ("sandboxes running", 1.0),
            ("role_ready edge", 1.0),
        ])
    });
    world.kill("edge");
    preview.get("/respond").ok();
    eventually("it counts on", || has(&[("preview_seconds_count 2xx", 2.0)]));
    let metrics = metrics(&world);
    for name in
        ["preview_bytes_total in", "preview_bytes_total out", "egress_bytes_total in", "egress_total denied"]
    {
        assert!(metrics[&format!("porthole_{name}")] > 0.0, "{name}");
    }
    assert_eq!(Vec::from_iter(metrics.into_keys()), series);
}

#[test]
fn a_request_can_be_followed_through_logs_and_traces_which_hold_no_token() {
    const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
    let world = World::with_edge(
        "[telemetry]\nlogs = 'json'\naccess_log = true\ntraces = 'http://127.0.0.1:4318/v1/traces'",
    );
    let collector = venv_python().arg(format!("{FIXTURES}/collector.py")).in_background();
    collector.line_with("listening");
    let app = agent(&world, "app");
    let preview = app.preview("3000");
    app.act("pause");
    let visit = preview.anonymous(&format!("/a\"b?porthole_token={}", preview.token));
    let reply = visit
        .header(&format!("traceparent: 00-{TRACE}-b7ad6b7169203331-01"))
        .header("Porthole-Request-Id: forged")
        .send();
    let id = reply.header("porthole-request-id")[0].to_owned();
    assert_eq!(seen_header(&reply.json(), "porthole-request-id"), [&id]);
    app.curl("https://api.example.test/key?private=1").ok();

    let mut spans = BTreeMap::new();
    while !["preview", "wake", "egress", "plugin"].iter().all(|name| spans.contains_key(*name)) {
        let span: Value = serde_json::from_str(&collector.line_with("name")).unwrap();
        spans.insert(span["name"].as_str().unwrap().to_owned(), span);
    }
    assert_eq!([&spans["preview"]["trace"], &spans["preview"]["request_id"]], [TRACE, &id]);
    assert_eq!(
        [&spans["wake"]["parent"], &spans["plugin"]["parent"]],
        [&spans["preview"]["id"], &spans["egress"]["id"]]
    );
    assert_eq!(spans["egress"]["http.response.status_code"], 200);

    let log = world.read("log");
    let lines = Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).expect(line)));
    let line = lines.iter().find(|line| line["request_id"] == id).unwrap();
    assert_eq!(json!([line["path"], line["status"], line["client"]]), json!(["/a\"b", 200, "127.0.0.1"]));
    for secret in [&preview.token, API_KEY, "private=1"] {
        assert!(!log.contains(secret) && !json!(spans).to_string().contains(secret));
    }
}

#[test]
fn control_is_healthy_alone_and_ready_with_all_roles() {
    let world = World::new();
    let alone = |role| world.porthole(&format!("{role} --config porthole.toml")).in_background();
    let _control = alone("control");
    eventually("control responds", || !world.cli("status").stdout.is_empty());
    let status = |path| world.curl(&format!("http://127.0.0.1:7070/{path}")).send().status;
    assert_eq!(["healthz", "readyz"].map(status), [200, 503]);
    let _others = ["edge", "gateway", "host"].map(alone);
    eventually("it is ready", || status("readyz") == 200);
}

#[test]
fn the_doctor_warns_of_dns_certificates_and_limits() {
    let world = World::new();
    let lack = |need: &str| {
        let doctor = format!(
            "ulimit -n 1000; cd {}; {PORTHOLE} doctor --json --config porthole.toml",
            world.path("").display()
        );
        let needs = shell(&doctor).json();
        needs.as_array().unwrap().iter().find(|each| each["name"] == need).unwrap()["lack"]
            .as_str()
            .unwrap_or("none")
            .to_owned()
    };
    assert_eq!(["kernel", "nftables", "resolver", "wildcard in DNS"].map(lack), ["none"; 4]);
    assert_contains(&lack("open files"), "LimitNOFILE");

    world.write("own.pem", &identity(&Authority::generate("own").unwrap(), "*.preview.test").concat());
    let certificate = "certificates = [{ chain = 'own.pem', key = 'own.pem' }]";
    world.configure(certificate);
    assert_eq!(lack("certificate"), "none");
    world.configure(&format!("domain = 'elsewhere.test'\n{certificate}"));
    assert_contains(&lack("certificate"), "only the local certificate authority covers *.elsewhere.test");
    assert_contains(&lack("wildcard in DNS"), "add a record for *.elsewhere.test");
    world.write("porthole.toml", "gateway.resolvers = ['127.0.0.1:54']");
    assert_contains(&lack("resolver"), "none of [127.0.0.1:54] responds");
}
