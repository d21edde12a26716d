//! Real clients against real servers: each is allowed by name, and then denied.

use std::os::unix::process::CommandExt;
use std::process::Command;

use porthole_config::sandbox::Driver;
use serde_json::json;

use super::*;

const NOBODY: u32 = 65_534;

#[track_caller]
fn allowed_then_denied(agent: &Sandbox<'_>, rule: &str, script: &str, expected: &str) {
    let run = || agent.sh(&format!("set -e; cd $(mktemp -d); {script}"));
    agent.world.apply(&format!("[[allow]]\n{rule}"));
    assert_contains(&run().ok(), expected);
    agent.world.apply(&format!("[[allow]]\n{rule}\n[[deny]]\nhosts = ['*.example.test']"));
    assert_ne!(run().status, 0);
}

fn registries(world: &World) -> (Background, Sandbox<'_>) {
    let mut server = fixture("registry.py");
    server
        .arg(format!("{SERVICES}:443:{}", world.path("internet.pem").display()))
        .env("GIT_PROJECT_ROOT", world.path(""));
    world.apply("");
    let flags = format!("--policy test --mount {}:/opt/tools:ro", tools());
    (world.internet.serve(&mut server, 443), world.create("agent", Driver::Process, &flags, ""))
}

const NPM: &str = "PATH=/opt/tools/node/bin:/opt/tools/node_modules/.bin:$PATH
    npm install tiny --registry https://npm.example.test --cache ./cache --fetch-retries 0 --no-audit \
        --no-update-notifier --replace-registry-host never --allow-remote all
    node node_modules/tiny";
const PIP: &str =
    "/opt/tools/venv/bin/python -m pip install tiny --index-url https://pypi.example.test/simple --target . \
        --no-cache-dir --retries 0 --disable-pip-version-check --quiet
    python3 tiny.py";

#[test]
fn npm_and_pip_install() {
    let world = World::start();
    let (_server, agent) = registries(&world);
    allowed_then_denied(&agent, "hosts = ['npm.example.test', 'files.example.test']", NPM, "tiny\n");
    allowed_then_denied(&agent, "hosts = ['pypi.example.test', 'files.example.test']", PIP, "tiny\n");
}

#[test]
fn a_policy_for_registries_is_learned_from_one_install() {
    let world = World::start();
    let (_server, agent) = registries(&world);
    let install = || agent.sh(&format!("set -e; cd $(mktemp -d); {NPM}; {PIP}")).ok();
    world.apply("mode = 'audit'");
    install();
    let learned = world.cli("policy learn agent").ok();
    let hosts = r#"["files.example.test", "npm.example.test", "pypi.example.test"]"#;
    assert_eq!(learned, format!("name = \"agent\"\n\n[[allow]]\nhosts = {hosts}\n"));

    world.write("learned.toml", &learned);
    world.cli("policy apply learned.toml").ok();
    world.cli("sandbox set agent --policy agent").ok();
    install();
    assert_eq!(agent.curl("http://www.example.test/").status, 6);
}

#[test]
fn git_clones() {
    let world = World::start();
    let (_server, agent) = registries(&world);
    let identity = "-c user.name=test -c user.email=test@example.test";
    shell(&format!(
        "cd {}; git init -q repo; cd repo; echo cloned >file; git add file; git {identity} commit -qm one",
        world.path("").display()
    ))
    .ok();
    let clone = "git clone -q https://git.example.test/repo; cat repo/file";
    allowed_then_denied(&agent, "hosts = ['git.example.test']", clone, "cloned");

    let read_only = "hosts = ['git.example.test']\npaths = ['/repo/info/refs', '/repo/git-upload-pack']";
    let push = format!(
        "git clone -q https://git.example.test/repo; cd repo; git {identity} commit -q --allow-empty -m two; ! git push origin HEAD:new 2>&1"
    );
    allowed_then_denied(&agent, read_only, &push, "403");
}

#[test]
fn psql_reaches_postgresql_with_and_without_tls() {
    let world = World::start();
    let data = tempfile::tempdir().unwrap();
    let (folder, programs) = (data.path().display(), postgres_programs());
    shell(&format!(
        "install -m 600 {} {folder}/server.pem; chown -R {NOBODY} {folder}",
        world.path("internet.pem").display()
    ))
    .ok();
    let script = format!(
        "PATH={}:$PATH; initdb --no-sync -U test data >/dev/null; echo 'host all all all trust' >data/pg_hba.conf
         exec postgres -D data -h {SERVICES} -k '' -l -c ssl_cert_file={folder}/server.pem -c ssl_key_file={folder}/server.pem 2>log",
        programs
    );
    let _server = world
        .internet
        .serve(Command::new("sh").args(["-ec", &script]).current_dir(&data).uid(NOBODY).gid(NOBODY), 5432);
    eventually("PostgreSQL is ready", || shell(&format!("pg_isready -h {SERVICES}")).status == 0);

    let agent = world.agent_with_policy("");
    for (mode, has_tls) in [("disable", "f"), ("verify-full", "t")] {
        let psql = format!(
            "{}/psql \"postgres://test@db.example.test/postgres?sslmode={mode}&sslrootcert=$SSL_CERT_FILE\" \
             -Atc 'SELECT 6 * 7, ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()'",
            programs
        );
        allowed_then_denied(
            &agent,
            "hosts = ['db.example.test']\nports = [5432]",
            &psql,
            &format!("42|{has_tls}"),
        );
    }
    world.wait_for_log_entry(
        json!({ "verdict": "allowed", "host": "db.example.test", "port": 5432, "protocol": "tcp" }),
    );
}

#[test]
fn ssh_logs_in() {
    let world = World::start();
    let agent = world.agent_with_policy("");
    let key = agent.sh("ssh-keygen -q -t ed25519 -N '' -f key; cat key.pub").ok();
    let home = world.path("home").display().to_string();
    shell(&format!("umask 077; mkdir -p {home}/.ssh; echo '{key}' >{home}/.ssh/authorized_keys; dropbearkey -t ed25519 -f {home}/key")).ok();
    // bwrap mounts a temporary home over /root for the server.
    let mut server = Command::new("bwrap");
    server.args(["--die-with-parent", "--dev-bind", "/", "/", "--bind", &home, "/root"]);
    let _server = world.internet.serve(
        server.args(format!("dropbear -F -s -r /root/key -P /root/pid -p {SERVICES}:22").split(' ')),
        22,
    );

    let ssh =
        "ssh -i ~/key -o StrictHostKeyChecking=no -o BatchMode=yes root@ssh.example.test 'echo $((6 * 7))'";
    allowed_then_denied(&agent, "hosts = ['ssh.example.test']\nports = [22]", ssh, "42");
}
