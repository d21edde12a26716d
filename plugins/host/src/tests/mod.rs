//! Runs the shipped plugins, and some that misbehave, in the real plugin host.

mod api_key;
mod git_guard;
mod instances;
mod limits;
mod sigv4;
mod tokens;
mod wat;

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use porthole_config::Secret;
use porthole_config::document::Document;
use porthole_config::policy::Policy;

use super::*;

fn load(wasm: &[u8]) -> Result<Plugin, Error> {
    let runtime = Runtime::get()?;
    runtime.load(&runtime.compile(wasm)?)
}

fn plugin(name: &'static str) -> Plugin {
    static LOADED: Mutex<Option<HashMap<&str, Plugin>>> = Mutex::new(None);
    LOADED
        .lock()
        .get_or_insert_default()
        .entry(name)
        .or_insert_with(|| load(shipped(name).unwrap()).unwrap())
        .clone()
}

/// The grant of an injection that has `secrets`. `rest` is more TOML for that injection.
fn grant(rest: &str, secrets: &[(&str, &str)]) -> Grant {
    let granted: String = secrets.iter().map(|(name, _)| format!("secrets.{name} = 's'\n")).collect();
    let text = format!("name = 'p'\n[[inject]]\nhosts = ['api.test']\nplugin = 'p'\n{granted}{rest}");
    let policy = Policy::compile(&Document { file: "p.toml".into(), text }, |_| None).unwrap();
    let secrets: HashMap<_, _> =
        secrets.iter().map(|(name, value)| (name.to_string(), Secret::new(value.to_string()))).collect();
    let injection = policy.injections().next().unwrap();
    Grant { services: Arc::new(secrets), ..Grant::of(injection, injection.setup.as_ref().unwrap()) }
}

fn request(line: &str, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Request<Body> {
    let (method, target) = line.split_once(' ').unwrap();
    let request =
        headers.iter().fold(Request::builder().method(method).uri(target), |request, (name, value)| {
            request.header(*name, *value)
        });
    request.body(Full::new(body.into()).map_err(BoxError::from).boxed_unsync()).unwrap()
}

async fn forwarded(invocation: &Arc<Invocation>, request: Request<Body>) -> Result<Request<Body>, String> {
    match invocation.on_request(request).await.map_err(|error| error.to_string())? {
        Outcome::Forward(request) => Ok(request),
        Outcome::Refuse { reason, .. } => Err(reason),
        Outcome::Answer(answer) => Err(answer.status().to_string()),
    }
}

fn values<'a>(request: &'a Request<Body>, name: &str) -> Vec<&'a str> {
    request.headers().get_all(name).iter().map(|value| value.to_str().unwrap()).collect()
}

#[tokio::test]
async fn each_shipped_plugin_checks_its_own_settings() {
    let oauth2 = "config = { grant = 'refresh_token', client_id = 'a', token_url = 'https://id.test/token' }";
    let github = "fetch = ['api.github.com']\nconfig = { app_id = 1, installation_id = 2, permissions = { contents = 'read' }, repositories =";
    for (name, rest, secrets, expected) in [
        ("api-key", "env = 'KEY'", &[][..], "it needs a secret"),
        ("api-key", "", &["key"], "it needs `env`"),
        ("api-key", "config = { heder = 'a' }", &["key"], "unknown field `heder`, expected"),
        ("api-key", "config = { header = 'a', query = 'b' }", &["key"], "give only one of"),
        ("oauth2", oauth2, &["refresh_token"], "it needs writable = [\"refresh_token\"]"),
        (
            "oauth2",
            &format!("writable = ['refresh_token']\n{oauth2}"),
            &["refresh_token"],
            "add fetch = [\"id.test\"]",
        ),
        ("github-app", &format!("{github} [] }}"), &["private_key"], "cannot be empty"),
        ("github-app", &format!("{github} ['acme/site'] }}"), &["private_key"], "write \"site\""),
        ("git-guard", "config = { branches = ['refs/heads/a'] }", &[], "without its refs/heads/"),
        ("aws-sigv4", "", &["access_key_id"], "add secret_access_key ="),
    ] {
        let secrets: Vec<_> = secrets.iter().map(|name| (*name, "value")).collect();
        let error =
            Invocation::new(plugin(name), grant(rest, &secrets)).check().await.unwrap_err().to_string();
        assert!(error.contains(expected), "{name}: {error}");
    }
}
