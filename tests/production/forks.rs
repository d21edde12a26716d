//! What happens to a fork's children while it is under way.

use super::*;

#[test]
fn a_child_that_is_deleted_meanwhile_leaves_its_siblings() {
    let world = World::start();
    world.create("vm", Driver::Qemu, "--memory 192MiB", "");
    let mut host = mock_role(&world, "host", "control.sock", Some("doomed"));
    let fork = || world.porthole("sandbox fork vm doomed kept --json");
    let mut first = fork().in_background();

    // A real timer could not be made to run out for one child alone, and at this moment.
    let update: Value = serde_json::from_str(&host.line_with("doomed")).unwrap();
    let doomed = &update["changes"][0]["Sandbox"];
    let expired = json!({ "Expired": { "id": doomed["id"], "cause": "idleness", "sleep": doomed["sleep"] } });
    host.type_line(&expired.to_string());
    assert_eq!(first.wait(), Some(0));
    assert_eq!(names(&world.cli("sandbox list --json").json()), ["kept", "vm"]);
    assert_eq!(names(&fork().run().json()["sandboxes"]), ["kept"]);
    world.sandbox("kept").sh("true").ok();
}
