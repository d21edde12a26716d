//! Runs plugins on the messages of a guest's WebSocket, for as long as their injections are in force.

use std::io;
use std::sync::Arc;

use porthole_config::log::Event;
use porthole_config::policy::Attempt;
use porthole_plugin_host::Invocation;

use crate::gateway::sandbox::{Rules, Sandbox};

pub(crate) struct MessageEditor {
    pub(super) plugins: Vec<Arc<Invocation>>,
    pub(crate) sandbox: Arc<Sandbox>,
    /// The rules, injections, attempt and log entry of the handshake.
    pub(super) rules: Arc<Rules>,
    pub(super) fingerprints: Vec<Arc<str>>,
    pub(super) attempt: Attempt,
    pub(super) event: Event,
}

impl MessageEditor {
    /// An error closes the WebSocket.
    pub(crate) async fn edit(self: Arc<Self>, mut text: String) -> io::Result<String> {
        for plugin in &self.plugins {
            let edited = plugin.on_message(text).await;
            text = edited.map_err(|_| {
                self.close(&format!(
                    "the plugin `{}` failed on a message, and the gateway's output says why",
                    plugin.name()
                ))
            })?;
        }
        match self.sandbox.rules().has_same_injections(&self.rules, &self.attempt, &self.fingerprints) {
            true => Ok(text),
            false => Err(self.close("its injection has changed")),
        }
    }

    fn close(&self, reason: &str) -> io::Error {
        let event = Event {
            reason: Some(format!("closed, since {reason}")),
            secrets: Vec::new(),
            ..self.event.clone()
        };
        self.sandbox.record(event, 1);
        io::Error::other(reason)
    }
}
