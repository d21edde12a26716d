//! E2B's API, through its two SDKs and through plain requests.

mod access;
mod network;
mod sdks;

use serde_json::Value;

use crate::harness::*;

const API: &str = "http://127.0.0.1:7070";

/// Calls the control API with this key.
fn call(world: &World, key: &str, method: &str, path: &str, body: Value) -> Reply {
    let curl = world.curl(&format!("{API}/e2b{path}")).flags(&format!("-X {method}"));
    curl.header(&format!("X-API-Key: {key}")).data(&body.to_string()).send()
}

/// A sandbox as E2B's API has returned it.
struct Created<'a> {
    world: &'a World,
    body: Value,
}

impl<'a> Created<'a> {
    /// `options` need no template.
    #[track_caller]
    fn new(world: &'a World, key: &str, mut options: Value) -> Self {
        options.as_object_mut().unwrap().entry("templateID").or_insert("base".into());
        let reply = call(world, key, "POST", "/v2/sandboxes", options);
        assert_eq!(reply.status, 201, "{}", reply.body);
        Self { world, body: serde_json::from_str(&reply.body).unwrap() }
    }

    fn field(&self, name: &str) -> &str {
        self.body[name].as_str().unwrap()
    }

    fn path(&self) -> String {
        format!("/sandboxes/{}", self.field("sandboxID"))
    }

    fn in_porthole(&self) -> Sandbox<'a> {
        self.world.sandbox(self.field("sandboxID"))
    }

    /// The status of a call of the guest API.
    fn stat_with(&self, token: &str) -> u16 {
        let curl = self.world.curl(&format!("{API}/filesystem.Filesystem/Stat")).data(r#"{"path": "/"}"#);
        let curl = curl.header(&format!("E2b-Sandbox-Id: {}", self.field("sandboxID")));
        curl.header(&format!("X-Access-Token: {token}")).send().status
    }
}
