//! What happens to a fork's children while it is under way.

use super::*;

#[test]
fn deleting_a_child_during_a_fork_leaves_its_siblings() {
    let world = World::start();
    world.create("vm", *VM, "--memory 192MiB", "");
    let mut host = mock_role(&world, "host", "control.sock", Some("doomed"));
    let fork = || world.porthole("sandbox fork vm doomed kept --json");
    let mut first = fork().in_background();

    // The mock host reports the expiry, because a real timer cannot be made to fire for one child at this moment.
    let update: Value = serde_json::from_str(&host.line_with("doomed")).unwrap();
    let doomed = &update["changes"][0]["Sandbox"];
    let expired = json!({ "Expired": { "id": doomed["id"], "cause": "idleness", "sleep": doomed["sleep"] } });
    host.type_line(&expired.to_string());
    assert_eq!(first.wait(), Some(0));
    assert_eq!(names(&world.cli("sandbox list --json").json()), ["kept", "vm"]);
    assert_eq!(names(&fork().run().json()["sandboxes"]), ["kept"]);
    world.sandbox("kept").sh("true").ok();
}
