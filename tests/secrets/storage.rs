//! Where a secret's value comes from, and how it is kept.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use aws_lc_rs::digest::{SHA256, digest};
use porthole_api::client::Client;
use porthole_api::model::{Named, SecretChange};
use porthole_config::Secret;

use super::*;

fn is_accepted(agent: &Sandbox<'_>) -> bool {
    agent.curl("https://api.example.test/key").ok() == "accepted 200"
}

#[test]
fn a_secret_is_encrypted_at_rest_and_never_returned() {
    let world = World::start();
    let agent = agent(&world);
    assert!(is_accepted(&agent));
    assert_eq!(world.api("GET", "/v1/secrets/example").send().status, 405);
    let listed = world.api("GET", "/v1/secrets").send().ok();
    assert_contains(&listed, "example");
    assert_nowhere(&agent, API_KEY, &listed);
}

#[test]
fn a_secret_that_has_just_been_set_is_always_the_one_used() {
    let world = World::start();
    let (_apis, agent) = (apis(&world), agent(&world));
    let script = "import http.client, sys; api = http.client.HTTPSConnection('model.example.test')
                  for _ in sys.stdin: api.request('GET', '/digest'); print('got', api.getresponse().read().decode(), end='')";
    let mut guest = agent.python(script).in_background();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let client = Client::local(&porthole_runtime::StateDir::new(world.path("state"))).unwrap();
    for round in 0..1000 {
        let value = format!("value-number-{round}");
        let change = SecretChange { value: Some(Secret::new(value.clone())), ..SecretChange::default() };
        let _: Named =
            runtime.block_on(client.send(http::Method::PUT, "/v1/secrets/example", &change)).unwrap();
        guest.type_line("");
        let expected: String =
            digest(&SHA256, value.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(guest.line_with("got"), format!("got {expected}"), "round {round}");
    }
}

#[test]
fn a_secret_follows_its_file_or_command_and_keeps_its_value_when_they_fail() {
    let mut world = World::start();
    agent(&world);
    let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
    let file = folder.path().join("key");
    for source in [format!("--file {}", file.display()), format!("--refresh 1s -- cat {}", file.display())] {
        let set = format!("secret set example {source}");
        world.cli(&set).refused("No such file");
        fs::write(&file, "not yet the key\n").unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
        world.cli(&set).ok();
        assert!(!is_accepted(&world.sandbox("agent")));

        world.restart_with_gateway("");
        fs::write(&file, format!("{API_KEY}\n")).unwrap();
        eventually("the new value is used", || is_accepted(&world.sandbox("agent")));
        fs::remove_file(&file).unwrap();
        eventually("the failure shows", || world.cli("secret list").ok().contains("No such file"));
        assert!(is_accepted(&world.sandbox("agent")));
    }
    assert_nowhere(&world.sandbox("agent"), API_KEY, &world.cli("secret list --json").ok());
}

#[test]
fn after_a_rotation_only_the_new_master_key_decrypts_the_store() {
    let mut world = World::start();
    agent(&world);
    let (link, root) = (world.app("app").preview("3000").link, world.read("root.pem"));
    let key = world.path("state/control/master-key");
    let former = fs::read(&key).unwrap();
    assert_eq!(world.cli("master-key rotate --json").json()["values"], 8);

    world.restart_with_gateway("");
    assert!(is_accepted(&world.sandbox("agent")) && world.read("root.pem") == root);
    world.curl(&link).send().ok();
    world.end(rustix::process::Signal::TERM);
    fs::write(&key, former).unwrap();
    world.cli("up --config porthole.toml").refused("the master key cannot decrypt");
}
