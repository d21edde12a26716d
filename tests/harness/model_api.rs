//! The mock of the model APIs, at `model.example.test`. Each call costs 120 tokens.

use super::{API_KEY, Background, Sandbox, World, fixture};

pub(crate) const CHAT: &str = "https://model.example.test/v1/chat/completions";

/// Also sets the secret `example` to the key that the mock accepts.
pub(crate) fn serve_model_api(world: &World) -> Background {
    world.set_secret("example", API_KEY);
    world.internet.serve_https(&mut fixture("token_apis.py"))
}

/// A `[[service]]` table for the mock.
pub(crate) fn model_service(name: &str, more: &str) -> String {
    format!("[[service]]\nname = '{name}'\nsecret = 'example'\nhosts = ['model.example.test']\n{more}\n")
}

#[track_caller]
pub(crate) fn chat_status(sandbox: &Sandbox<'_>) -> u16 {
    sandbox
        .curl(&format!(r#"-o /dev/null --json '{{"model": "gpt-x"}}' {CHAT}"#))
        .ok()
        .trim()
        .parse()
        .unwrap()
}

/// The tokens of all sandboxes, according to `porthole usage`.
#[track_caller]
pub(crate) fn tokens_used(world: &World) -> u64 {
    let rows = world.cli("usage --json").json();
    rows.as_array().unwrap().iter().map(|row| row["tokens"].as_u64().unwrap()).sum()
}
