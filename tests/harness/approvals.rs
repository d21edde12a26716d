//! Requests that wait for approval.

use serde_json::Value;

use super::{Background, Run, Sandbox, World, eventually, has_fields};

/// A request from a guest, which the gateway holds.
pub(crate) struct Held {
    pub(crate) id: String,
    /// Its entry in `porthole approvals`.
    pub(crate) shown: Value,
    client: Background,
}

impl World {
    #[track_caller]
    pub(crate) fn approvals(&self) -> Vec<Value> {
        serde_json::from_value(self.cli("approvals --json").json()).unwrap()
    }

    /// Waits until exactly one approval is pending that has all of `fields`, and returns it.
    #[track_caller]
    pub(crate) fn wait_for_approval(&self, fields: Value) -> Value {
        let mut found = Vec::new();
        eventually(&format!("one approval has {fields}"), || {
            found = self.approvals();
            found.retain(|approval| has_fields(approval, &fields));
            found.len() == 1
        });
        found.remove(0)
    }
}

impl Sandbox<'_> {
    /// Starts curl. It prints the body and then a line such as `status 200`.
    pub(crate) fn start_curl(&self, arguments: &str) -> Background {
        self.exec(&format!("curl -sS -w '\\nstatus %{{http_code}}\\n' {arguments}")).in_background()
    }

    /// Starts curl, and waits until its request is the only new one that is held.
    #[track_caller]
    pub(crate) fn held_curl(&self, arguments: &str) -> Held {
        let before = self.world.approvals();
        let (mut client, mut new) = (self.start_curl(arguments), None);
        eventually("the request is held", || {
            assert!(!client.has_ended(), "it was not held: {}", client.line_with(""));
            new = self
                .world
                .approvals()
                .into_iter()
                .find(|new| before.iter().all(|old| old["id"] != new["id"]));
            new.is_some()
        });
        let shown = new.unwrap();
        Held { id: shown["id"].as_str().unwrap().into(), shown, client }
    }
}

impl Held {
    /// Waits for the response, asserts its status, and returns the first line of its body.
    #[track_caller]
    pub(crate) fn ends_with(self, status: u16) -> String {
        let body = self.client.line_with("");
        assert_eq!(self.client.line_with("status "), format!("status {status}"), "{body}");
        body
    }
}
