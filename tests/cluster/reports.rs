//! Control's validation of the reports that a gateway sends.

use std::error::Error;

use porthole_cluster::Membership;
use porthole_cluster::watch_client::{Follower, follow};
use porthole_config::settings::{self, Settings};
use porthole_runtime::StateDir;
use porthole_runtime::channel::Sender;
use porthole_wire::Role;
use porthole_wire::plugins::PluginChange;
use porthole_wire::watch::{GatewayChange, Report, Update};
use tokio::sync::Notify;

use super::*;

/// After its snapshot, tries to overwrite each secret in the snapshot and then sends the given reports. Notifies when
/// control has stored the batch.
struct MockGateway<'a>(Vec<Report>, &'a Notify);

impl Follower for MockGateway<'_> {
    type Change = GatewayChange;

    async fn apply(
        &mut self,
        update: Update<GatewayChange>,
        reports: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        if !update.is_snapshot {
            // Control handles reports in order, so the batch's receipt covers the earlier reports too.
            let has_receipt = |change: &_| matches!(change, GatewayChange::CollectLogs { stored } if stored.contains(&(7, 1)));
            update.changes.iter().filter(|change| has_receipt(change)).for_each(|_| self.1.notify_one());
            return Ok(());
        }
        for change in update.changes {
            if let GatewayChange::Plugins(PluginChange::Secret(mut secret)) = change {
                secret.value = porthole_config::Secret::new("replaced".into());
                reports.send(Report::Rotated(secret)).await?;
            }
        }
        for report in self.0.drain(..) {
            reports.send(report).await?;
        }
        Ok(())
    }
}

fn report_as_gateway_of(host: &Member, report: Value) {
    let settings = Settings { cluster: Some(settings::Cluster::default()), ..Settings::default() };
    let membership = Membership::open(&settings, &StateDir::new(host.path("state")), Role::Gateway).unwrap();
    let is_stored = Notify::new();
    let gateway = MockGateway(vec![serde_json::from_value(report).unwrap()], &is_stored);
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        tokio::select! {
            never = follow(gateway, membership.as_deref(), || {}) => never,
            stored = tokio::time::timeout(TIMEOUT, is_stored.notified()) => stored.unwrap(),
        }
    });
}

#[test]
fn a_gateway_can_report_only_for_its_own_hosts_sandboxes_and_their_final_log_entries_are_kept() {
    let cluster = Cluster::start_with("control", "");
    let [a, _b] = cluster.hosts(["a", "b"]);
    inject(&cluster);
    let [on_a, on_b] = ["a", "b"].map(|host| hello_on(&cluster, host, "--policy test"));
    let (own, other) = (on_a.id(), on_b.id());
    let page = |id: &str| {
        let entry = json!({
            "time": jiff::Timestamp::now(), "sandbox": "on-b", "sandbox_id": other, "count": 1,
            "verdict": "denied", "protocol": "dns", "host": "reported.test", "rule": "default",
        });
        let (name, traffic) =
            (json!({ "tenant": "default", "name": "on-b" }), json!({ "bytes_in": 77, "bytes_out": 0 }));
        json!({ "id": id, "name": name, "traffic": traffic, "entries": [entry] })
    };
    report_as_gateway_of(
        &a,
        json!({ "Batch": { "source": 7, "id": 1, "pages": [page(&own), page(&other)] } }),
    );
    let filed = cluster
        .log("--host reported.test")
        .into_iter()
        .map(|entry| json!([entry["sandbox"], entry["sandbox_id"]]));
    assert_eq!(Vec::from_iter(filed), [json!(["on-a", own])]);
    assert_eq!([&on_a, &on_b].map(|sandbox| sandbox.show()["bytes_in"].clone()), [77, 0]);

    // No injection marks the secret as writable, so control has ignored the mock gateway's new value.
    assert_gets_key(&on_b);
    on_b.act("delete");
    assert_eq!(cluster.log("on-b --secret example").len(), 1);

    let mut call = on_a.exec("curl -sS https://api.example.test/slow").in_background();
    eventually("the request is waiting for its response", || {
        cluster.internet.requests().contains(&"GET /slow".into())
    });
    on_a.act("delete");
    call.wait();
    cluster.wait_for_log_entry(json!({ "sandbox_id": own, "path": "/slow" }));
}
