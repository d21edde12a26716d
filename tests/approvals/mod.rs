//! Requests that a policy holds until a person decides.

mod authority;
mod decisions;
mod waiting;
mod webhook;

use serde_json::{Value, json};

use crate::harness::*;

/// Allows the mock API, but asks about its `DELETE` and `POST` requests.
const ASK_BEFORE_WRITING: &str = "[[allow]]\nhosts = ['api.example.test']
    [[ask]]\nhosts = ['api.example.test']\nmethods = ['DELETE', 'POST']\n";
const DELETE: &str = "-X DELETE https://api.example.test/items/1";

/// The audit's entries about approvals, newest first, each as `KEY: DETAIL`.
fn decisions(world: &World) -> Vec<String> {
    let entries = world.api("GET", "/v1/audit").send().json();
    let describe = |entry: &Value| Some(format!("{}: {}", entry["key"].as_str()?, entry["detail"].as_str()?));
    entries.as_array().unwrap().iter().filter_map(describe).collect()
}
