//! Calls the API with a key, as a remote user would.

use std::process::Command;

use super::{API_KEY, Outcome, Reply, Run, World};

pub(crate) struct ApiKey<'a>(&'a World, pub(crate) String);

impl<'a> ApiKey<'a> {
    /// Creates an API key. `flags` go to `porthole key create`.
    pub(crate) fn new(world: &'a World, flags: &str) -> Self {
        Self(world, world.cli(&format!("key create {flags}")).ok().trim().into())
    }

    pub(crate) fn porthole(&self, arguments: &str) -> Command {
        let mut command = self.0.porthole(arguments);
        command.env("PORTHOLE_URL", "http://127.0.0.1:7070").env("PORTHOLE_API_KEY", &self.1);
        command
    }

    pub(crate) fn cli(&self, arguments: &str) -> Outcome {
        self.porthole(arguments).feed(API_KEY.as_bytes())
    }

    pub(crate) fn apply(&self, name: &str, rules: &str) -> Outcome {
        self.0.write("theirs.toml", &format!("name = '{name}'\n{rules}"));
        self.cli("policy apply theirs.toml")
    }

    pub(crate) fn call(&self, method: &str, path: &str) -> Reply {
        self.send(method, path, "")
    }

    pub(crate) fn send(&self, method: &str, path: &str, body: &str) -> Reply {
        let curl = self.0.curl(&format!("http://127.0.0.1:7070{path}")).flags(&format!("-X {method}"));
        curl.header(&format!("Authorization: Bearer {}", self.1)).data(body).send()
    }
}
