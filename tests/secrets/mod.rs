//! Key injection, secret storage and plugins.

mod client_certificates;
mod clients;
mod credentials;
mod git;
mod injection;
mod issued;
mod places;
mod plugins;
mod postgres;
mod s3;
mod scrubbing;
mod ssh;
mod storage;
mod tokens;

use std::process::Command;

use porthole_config::sandbox::Driver;

use crate::harness::*;

const ALLOW: &str =
    "[[allow]]\nhosts = ['*.example.test']\nports = [80, 443, 444, 2222, 8080, 8443, 5000, 9000]\n";
const INJECT: &str = "[[inject]]\nhosts = ['api.example.test', 'model.example.test', 'rpc.example.test']\nplugin = 'api-key'
    secrets = { key = 'example' }\nenv = 'API_KEY'\nconfig = { header = 'authorization', prefix = 'Bearer ' }\n";

fn agent(world: &World) -> Sandbox<'_> {
    with_tools(world, INJECT)
}

/// Creates the sandbox `agent`, with `injections`, access to `*.example.test`, and the test tools at /opt/tools.
fn with_tools<'a>(world: &'a World, injections: &str) -> Sandbox<'a> {
    world.set_secret("example", API_KEY);
    world.agent_with_tools(&format!("{ALLOW}{injections}"))
}

/// Starts `apis.py` with the git repository `repo`. The server accepts JWTs signed with `rsa.pem`.
fn apis(world: &World) -> Background {
    let folder = world.path("");
    let git = "git -c user.name=test -c user.email=test@example.test";
    shell(&format!(
        "cd {folder:?}; openssl genrsa -traditional -out rsa.pem 2048; openssl rsa -in rsa.pem -pubout -out rsa.pub
         git init -qb main first; {git} -C first commit -q --allow-empty -m one; git clone -q --bare first repo"
    ))
    .ok();
    let mut server = fixture("apis.py");
    server
        .arg(format!("{SERVICES}:443:{}", world.path("internet.pem").display()))
        .env("GIT_PROJECT_ROOT", folder);
    world.internet.serve(&mut server, 443)
}

/// The grants and tokens that `apis.py` has issued, fetched directly rather than through the gateway.
fn grants() -> serde_json::Value {
    shell(&format!("curl -sSk https://{SERVICES}/grants")).json()
}

/// Asserts that `secret` is not in `output`, the guest's environment or files, either log, or the state folder.
#[track_caller]
fn assert_nowhere(agent: &Sandbox<'_>, secret: &str, output: &str) {
    let world = agent.world;
    let inside = agent.sh("env; find /tmp /run/porthole -type f -exec cat {} +").ok();
    for text in [output, &inside, &world.read("log"), &world.cli("log --json").ok()] {
        assert!(!text.contains(secret), "{text}");
    }
    // tar skips the holes of sparse disks, which grep would read and buffer.
    let mut tar = Command::new("tar");
    let state = tar.args(["-cS", "--exclude=slots", "."]).current_dir(world.path("state")).output().unwrap();
    let holds = |text: &str| memchr::memmem::find(&state.stdout, text.as_bytes()).is_some();
    assert!(holds("control/master-key") && !holds(secret));
}

/// Asserts that `secret` is not in the guest's memory, nor anywhere that [`assert_nowhere`] looks. `held` is something
/// that a running client has received, and shows that the search reaches that client's memory.
#[track_caller]
fn assert_not_in_memory(agent: &Sandbox<'_>, secret: &str, held: &str) {
    let (state, id) = (agent.world.path("state"), agent.id().parse().unwrap());
    let search = Search::run(&state, &id, [secret, held].map(String::from)).unwrap();
    assert_eq!(search.found, [false, true], "the secret and {held:?}, in {} bytes", search.bytes_read);
    assert_nowhere(agent, secret, held);
}

/// Starts a script from the fixtures in the sandbox. Its stdin stays open.
fn start_script(agent: &Sandbox<'_>, interpreter: &str, fixture: &str) -> Background {
    let mut command = agent.exec(&format!("{interpreter} \"$0\" 2>&1"));
    command.arg(String::from_utf8(read_fixture(fixture)).unwrap()).in_background()
}

/// A policy with `api-key` for `hosts`, which has `config`, and its placeholder in `KEY`.
fn api_key(hosts: &[&str], config: &str) -> String {
    let hosts = Vec::from_iter(hosts.iter().map(|name| format!("{name}.example.test")));
    format!(
        "[[inject]]\nhosts = {hosts:?}\nplugin = 'api-key'\nsecrets = {{ key = 'example' }}\nenv = 'KEY'\nconfig = {{ {config} }}\n"
    )
}

/// As the echo server reports a body.
fn sha256(text: &str) -> serde_json::Value {
    Command::new("sha256sum").feed(text.as_bytes()).ok()[..64].into()
}
