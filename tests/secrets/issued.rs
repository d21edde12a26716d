//! Credentials that an API hands out, which the guest gets sealed.

use serde_json::json;

use super::*;

const SIGN_IN: &str =
    "curl -sS https://auth.example.test/token -d grant_type=client_credentials -d client_secret=$KEY";

fn whoami(agent: &Sandbox<'_>, host: &str, token: &str) -> String {
    agent.curl(&format!("-H 'Authorization: Bearer {token}' https://{host}.example.test/whoami")).ok()
}

fn issued() -> Vec<String> {
    serde_json::from_value(grants()["tokens"].clone()).unwrap()
}

#[test]
fn oauth_tokens_are_sealed_and_work_until_the_secret_is_set_again() {
    let world = World::start();
    let _apis = apis(&world);
    let agent = with_tools(&world, &api_key(&["auth", "model"], "form = 'client_secret'"));
    let mut answer = json!({ "refresh_token": "first-refresh-token" });
    for _ in 0..2 {
        answer = agent.sh(&format!("{SIGN_IN} -d refresh_token={}", answer["refresh_token"])).json();
    }
    let token = answer["access_token"].as_str().unwrap();
    assert!(whoami(&agent, "model", token).ends_with(" 200"));
    world.kill("gateway");
    let output = whoami(&agent, "model", token);
    assert!(output.ends_with(" 200"), "{output}");
    issued().iter().for_each(|secret| assert_nowhere(&agent, secret, &format!("{answer} {output}")));

    assert!(whoami(&agent, "git", token).ends_with(" 401"));
    let entry = world.log("--host git.example.test").pop().unwrap();
    assert_contains(entry["reason"].as_str().unwrap(), "its sealed token was dropped");
    world.set_secret("example", API_KEY);
    assert!(whoami(&agent, "model", token).ends_with(" 401"));
}

#[test]
fn tokens_are_sealed_under_their_other_usual_names() {
    let world = World::start();
    let _apis = apis(&world);
    let agent = with_tools(&world, &api_key(&["auth", "model"], "form = 'client_secret'"));
    let answer = agent.sh(&SIGN_IN.replace("/token", "/accessToken")).json();
    for token in [&answer["accessToken"], &answer["data"]["token"]].map(|token| token.as_str().unwrap()) {
        assert!(token.starts_with("porthole-sealed-") && whoami(&agent, "model", token).ends_with(" 200"));
    }
}

#[test]
fn a_sealed_token_opens_only_in_its_own_place() {
    let world = World::start();
    let _apis = apis(&world);
    let agent = with_tools(&world, &api_key(&["auth", "api"], "form = 'client_secret'"));
    let answer = agent.sh(&format!("{SIGN_IN} -d refresh_token=first-refresh-token")).json();
    let [access, refresh] = ["access_token", "refresh_token"].map(|name| answer[name].as_str().unwrap());
    for (method, path, token) in [
        ("POST", "/token", access),
        ("PUT", "/token", refresh),
        ("POST", "/files/token", refresh),
        ("POST", "/token/x", refresh),
    ] {
        let body = format!("refresh_token={token}");
        let echoed =
            agent.sh(&format!("curl -sS -X {method} https://api.example.test{path} -d {body}")).json();
        assert_eq!(echoed["sha256"], sha256(&body), "{method} {path}");
    }
    // The echo of an unsealed token would be scrubbed.
    for (header, token) in
        [("Cookie: lang=", access), ("X-CSRF-Token: ", access), ("Authorization: Bearer ", refresh)]
    {
        assert_contains(
            &agent.curl(&format!("-H '{header}{token}' https://api.example.test/echo")).ok(),
            token,
        );
    }
    let crowd = format!("-H 'X-Note: {}' -H 'X-Api-Key: own,{access}'", format!("{refresh} ").repeat(64));
    assert_contains(
        &agent.curl(&format!("{crowd} https://api.example.test/echo")).ok(),
        "more than 64 sealed placeholders",
    );
}

#[test]
fn a_guest_that_signs_in_by_itself_keeps_its_tokens() {
    let world = World::start();
    let _apis = apis(&world);
    let agent = with_tools(
        &world,
        &format!("{}guest_credentials = ['authorization']", api_key(&["auth"], "form = 'client_secret'")),
    );
    let token = agent.sh(SIGN_IN).json()["access_token"].clone();
    assert_eq!(token, issued()[0]);
    assert!(whoami(&agent, "auth", token.as_str().unwrap()).ends_with(" 200"));
}

#[test]
fn a_session_cookie_is_sealed_and_signs_the_guest_in() {
    let world = World::start();
    let _apis = apis(&world);
    let agent = with_tools(&world, &api_key(&["auth"], "json = '/password'"));
    let script = "import os, requests
        session = requests.Session()
        session.post('https://auth.example.test/login', json={'password': os.environ['KEY']})
        reply = session.get('https://auth.example.test/account', headers={'X-CSRFToken': session.cookies['csrftoken']})
        print(reply.status_code, reply.text, session.cookies['session'], flush=True); input()";
    let client = agent
        .exec("/opt/tools/venv/bin/python -c \"$0\" 2>&1")
        .arg(script.replace("        ", ""))
        .in_background();
    let line = client.line_with("");
    assert!(line.starts_with("200 signed in from europe with ***"), "{line}");
    assert_not_in_memory(&agent, &issued()[0], line.rsplit(' ').next().unwrap());
}

#[test]
fn skopeo_pulls_and_pushes_with_a_registrys_sealed_token() {
    let world = World::start();
    let _apis = apis(&world);
    world.make_busybox_image();
    let open = world.start_registry(false);
    world.push("busybox", "private:1", "");
    drop(open);
    world.sh("openssl req -x509 -key rsa.pem -subj /CN=tokens -out rsa.crt");
    let _registry = world.start_registry_with(
        "auth: {token: {realm: 'https://auth.example.test/auth', service: test, issuer: test, rootcertbundle: rsa.crt}}",
    );
    let agent = with_tools(&world, &api_key(&["auth", "registry"], ""));
    let script = format!(
        "set -e; export REGISTRY_AUTH_FILE=~/auth.json; copy='skopeo --insecure-policy --tmpdir /tmp --debug copy'
         skopeo login -u agent -p $KEY {REGISTRY}
         $copy docker://{REGISTRY}/private:1 dir:image; $copy dir:image docker://{REGISTRY}/private:2
         skopeo list-tags docker://{REGISTRY}/private"
    );
    let outcome = agent.sh(&script);
    assert_nowhere(&agent, API_KEY, &outcome.stderr);
    assert_nowhere(&agent, &issued()[0], &outcome.stderr);
    assert_contains(&outcome.ok(), "\"2\"");
}

#[test]
fn npm_and_pip_install_from_private_registries() {
    let world = World::start();
    let _apis = apis(&world);
    let agent = with_tools(&world, &api_key(&["npm", "pypi", "files"], ""));
    let npm = "printf '//%s.example.test/:_authToken=${KEY}\\n' npm files >.npmrc; PATH=/opt/tools/node/bin:/opt/tools/node_modules/.bin:$PATH
        npm install tiny --registry https://npm.example.test --allow-remote all --fetch-retries 0 --no-audit --silent && node node_modules/tiny";
    let pip = "printf \"machine %s.example.test login __token__ password $KEY\\n\" pypi files >.netrc
        /opt/tools/venv/bin/python -m pip install tiny -i https://pypi.example.test/simple -t . -q --no-input --disable-pip-version-check && python3 tiny.py";
    for script in [npm, pip] {
        assert_ne!(agent.sh(&format!("KEY=; {script}")).status, 0);
        assert_eq!(agent.sh(script).ok(), "tiny\n");
    }
    assert_not_in_memory(&agent, API_KEY, &agent.sh("printf $KEY").ok());
}
