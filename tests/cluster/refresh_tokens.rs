//! A single-use OAuth refresh token that several gateways share.

use super::*;

const REFRESHING: &str = "[[allow]]\nhosts = ['model.example.test']
    [[inject]]\nhosts = ['model.example.test']\nplugin = 'oauth2'\nfetch = ['auth.example.test']
    secrets = { refresh_token = 'refresh' }\nwritable = ['refresh_token']
    config = { grant = 'refresh_token', client_id = 'agent', token_url = 'https://auth.example.test/token' }";

fn start_server(world: &World) -> Background {
    world.set_secret("refresh", "refresh-0");
    world.apply(REFRESHING);
    let mut server = fixture("rotating_oauth.py");
    world.internet.serve(server.arg(format!("{SERVICES}:443:{}", world.path("internet.pem").display())), 443)
}

fn ask_server(path: &str) -> Outcome {
    shell(&format!("curl -sSk https://{SERVICES}/{path}"))
}

fn begin_call(sandbox: &Sandbox<'_>) -> Background {
    let call = sandbox.exec("echo begun; curl -fsS https://model.example.test/respond").in_background();
    call.line_with("begun");
    call
}

/// Starts a call, and returns once the OAuth server has consumed the refresh token but has not yet sent the next token.
fn begin_first_refresh(sandbox: &Sandbox<'_>) -> Background {
    let call = begin_call(sandbox);
    eventually("the token is spent", || ask_server("presented").json() == json!(["refresh-0"]));
    call
}

#[test]
fn two_hosts_never_spend_the_same_refresh_token() {
    let cluster = Cluster::start_with("control", "");
    let (_hosts, _server) = (cluster.hosts(["a", "b", "c"]), start_server(&cluster));
    let [on_a, on_b, on_c] = ["a", "b", "c"].map(|host| hello_on(&cluster, host, "--policy test"));
    let _first = begin_first_refresh(&on_a);
    // The new token must reach the other hosts, even though no sandbox on host `a` needs the token any more.
    on_a.act("delete");
    let calls = [&on_b, &on_c].map(begin_call);
    ask_server("release").ok();
    assert_eq!(calls.map(|mut call| call.wait()), [Some(0); 2]);
    assert_eq!(ask_server("presented").json(), json!(["refresh-0", "refresh-1", "refresh-2"]));
}

#[test]
fn a_gateway_and_its_successor_never_spend_the_same_refresh_token() {
    let world = World::start();
    let _server = start_server(&world);
    let agent = world.create("agent", Driver::Process, "--policy test", "");
    let first = begin_first_refresh(&agent);
    world.cli("reload").ok();
    let second = begin_call(&agent);
    ask_server("release").ok();
    assert_eq!([first, second].map(|mut call| call.wait()), [Some(0); 2]);
    assert_eq!(ask_server("presented").json(), json!(["refresh-0", "refresh-1"]));
}
