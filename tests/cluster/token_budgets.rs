//! Token budgets of sandboxes that move between hosts.

use super::*;

#[test]
fn a_budget_is_shared_between_hosts_and_survives_a_move() {
    let cluster = Cluster::start_with("control,edge", "");
    let _hosts = cluster.hosts(["a", "b"]);
    let _api = serve_model_api(&cluster);
    cluster.apply(&model_service("openai", "budget = { tokens = 300, per = '1d' }"));
    let parent = cluster.create("parent", *VM, "--host a --memory 192MiB --policy test", "");
    assert_eq!(chat_status(&parent), 200);
    cluster.cli("sandbox fork parent child").ok();
    cluster.cli("sandbox move parent b").ok();

    let child = cluster.sandbox("child");
    assert_eq!([&child, &parent].map(chat_status), [200, 200]);
    eventually("every call is counted", || tokens_used(&cluster) == 360);
    assert_eq!([&child, &parent].map(chat_status), [429, 429]);
}
