//! git against git-http-backend, behind a check of credentials.

use serde_json::json;

use super::*;

const COMMIT: &str =
    "git -c user.name=agent -c user.email=agent@example.test commit -q --allow-empty -m next";
const GUARDED: &str = "[[inject]]\nhosts = ['git.example.test']\nplugin = 'git-guard'\nconfig = { branches = ['agent/*'] }
    [[inject]]\nhosts = ['git.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }\nenv = 'TOKEN'";

fn branches(world: &World) -> String {
    shell(&format!("git -C {:?} for-each-ref --format '%(refname:short)'", world.path("repo"))).ok()
}

#[test]
fn git_clones_and_pushes_with_a_placeholder_and_only_to_the_listed_branches() {
    let world = World::start();
    let _apis = apis(&world);
    let agent = with_tools(&world, GUARDED);
    let git = |script: &str| agent.sh(&format!("set -e; export GIT_TRACE_CURL=~/trace; cd repo; {script}"));
    agent.sh("git clone -q https://git:$TOKEN@git.example.test/repo").ok();
    git(&format!("head -c 3M /dev/urandom >large; git add large; {COMMIT}")).ok();

    let before = shell(&format!("git -C {:?} rev-parse main", world.path("repo"))).ok();
    git("git push origin main")
        .refused("! [remote rejected] main -> main (this sandbox may push only to the branches agent/*)");
    git("git push origin main:agent/b main")
        .refused("main -> agent/b (another part of this push is not allowed)");
    git("git push -q origin main:agent/a").ok();
    git("git push origin :agent/a").refused("! [remote rejected] agent/a (this sandbox may delete nothing)");
    git("git tag v1; git push origin v1").refused("may push no tags");

    assert_eq!(
        (branches(&world), shell(&format!("git -C {:?} rev-parse main", world.path("repo"))).ok()),
        ("agent/a\nmain\n".into(), before)
    );
    world.wait_for_log_entry(
        json!({ "verdict": "denied", "cause": "plugin", "path": "/repo/git-receive-pack" }),
    );
    assert_nowhere(&agent, API_KEY, "");
}

#[test]
fn jgit_pushes_with_gzip_and_only_to_the_listed_branches() {
    let world = World::start();
    let _apis = apis(&world);
    let agent = with_tools(&world, GUARDED);
    agent.sh(&format!("git clone -q https://git:$TOKEN@git.example.test/repo; cd repo; {COMMIT}")).ok();
    // JGit gzips a push only if that makes it smaller, as it does with several refs.
    let push = |branches: &str| {
        let jars = ["org.eclipse.jgit", "javaewah", "jsch", "slf4j-api", "slf4j-nop"];
        let jars = jars.map(|name| format!("/usr/share/java/{name}.jar")).join(":");
        let java =
            format!("cat >Push.java; /usr/lib/jvm/default-java/bin/java -cp {jars} Push.java {branches}");
        agent.exec(&java).feed(&read_fixture("Push.java")).ok()
    };
    assert_contains(&push("agent/x agent/y main"), "this sandbox may push only to the branches agent/*");
    let output = push("agent/a agent/b agent/c");
    assert_eq!(branches(&world), "agent/a\nagent/b\nagent/c\nmain\n", "{output}");
    assert_eq!(grants()["encodings"], json!(["gzip"]));
}

#[test]
fn a_forbidden_push_is_refused_however_it_is_compressed() {
    let world = World::start();
    let _apis = apis(&world);
    let agent = with_tools(&world, GUARDED);
    agent.sh("git clone -q https://git:$TOKEN@git.example.test/repo").ok();
    let output = agent.exec("cd repo; /opt/tools/venv/bin/python").feed(&read_fixture("gzip_push.py")).ok();
    assert_eq!(
        output,
        "long pushed\nforbidden-last rejected\nsecond-member 403\ntwice 403\ntwo-headers 403\ndeflate 403\n\
         not-gzip 403\nundeclared 403\ntruncated 403\ntoo-long 403\nbomb rejected\n"
    );
    assert_eq!((branches(&world).lines().count(), &grants()["encodings"]), (101, &json!(["x-gzip"])));
}

#[test]
fn a_github_app_gets_one_narrowed_token_for_git_and_the_api() {
    let world = World::start();
    let _apis = apis(&world);
    world.set_secret("app", &world.read("rsa.pem"));
    let agent = with_tools(
        &world,
        "[[inject]]\nhosts = ['git.example.test', 'model.example.test']\nplugin = 'github-app'\nsecrets = { private_key = 'app' }
         fetch = ['auth.example.test']
         [inject.config]\napp_id = 12\ninstallation_id = 7\napi_url = 'https://auth.example.test'
         repositories = ['repo']\npermissions = { contents = 'write' }",
    );
    let script =
        format!("git clone -q https://git.example.test/repo; cd repo; {COMMIT}; git push -q origin main:new");
    let output = agent
        .sh(&format!(
            "set -e; export GIT_TRACE_CURL=~/trace; {script}; curl -fsS https://model.example.test/whoami"
        ))
        .ok();

    let granted = grants();
    assert_eq!(
        granted["grants"],
        json!([{ "repositories": ["repo"], "permissions": { "contents": "write" } }])
    );
    assert_eq!(branches(&world), "main\nnew\n");
    assert_nowhere(&agent, granted["tokens"][0].as_str().unwrap(), &output);
}
