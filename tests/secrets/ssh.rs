//! OpenSSH's clients and git against OpenSSH's server, with the private key in the gateway.

use serde_json::json;

use super::*;

const COMMIT: &str =
    "git -c user.name=agent -c user.email=agent@example.test commit -q --allow-empty -m next";
const SSH: &str = "ssh -o BatchMode=yes git@ssh.example.test";

/// Starts a server whose user `git` has the test's folder as its home, and sets the secret `deploy`.
fn start_server(world: &World) -> Background {
    let (folder, openssh) = (world.path("").display().to_string(), format!("{}/openssh", tools()));
    world.sh(&format!(
        "for kind in ed25519 ecdsa rsa; do for owner in host user; do ssh-keygen -qN '' -t $kind -f $owner-$kind; done; done
         cat user-*.pub >authorized; printf 'git:*:0:0::{folder}:/bin/sh\\nsshd:*:65534:65534::/:/bin/false\\n' >passwd
         git init -qb main first; (cd first; {COMMIT}); for name in app secret; do git clone -q --bare first acme/$name.git; done"
    ));
    world.write(
        "sshd_config",
        &format!(
            "ListenAddress {SERVICES}\nAuthorizedKeysFile authorized\nStrictModes no\nPidFile none\nPerSourcePenalties no
             AcceptEnv *\nSubsystem sftp internal-sftp\nHostKey {folder}host-ed25519\nHostKey {folder}host-ecdsa\nHostKey {folder}host-rsa"
        ),
    );
    world.set_secret("deploy", &world.read("user-ed25519"));
    let script = format!(
        "mount --bind passwd /etc/passwd; mount -t tmpfs none /var; mkdir -m 755 /var/empty; exec {openssh}/bin/sshd -Def sshd_config"
    );
    let mut server = Command::new("unshare");
    world.internet.serve(
        server.args(["--mount", "sh", "-ec", &script]).current_dir(folder).stderr(world.log_file()),
        22,
    )
}

fn policy(host_key: &str, rest: &str) -> String {
    format!(
        "[[allow]]\nhosts = ['ssh.example.test']\nports = [22, 443]
         [[inject]]\nhosts = ['ssh.example.test']\nprotocol = 'ssh'\nsecrets = {{ private_key = 'deploy' }}\nhost_keys = [{:?}]\n{rest}\n",
        host_key.trim()
    )
}

/// A line of the private key, past the part that all keys share.
fn private_part(world: &World) -> String {
    world.read("user-ed25519").lines().nth(4).unwrap().into()
}

#[test]
fn ssh_scp_and_rsync_work_with_a_key_that_the_guest_never_holds() {
    let world = World::start();
    let _server = start_server(&world);
    let agent = world.agent_with_policy(&policy(&world.read("host-ed25519.pub"), ""));
    let outcome = agent.sh(&format!("echo input | {SSH} 'cat; echo error >&2; exit 7'"));
    assert_eq!((outcome.status, &*outcome.stdout, &*outcome.stderr), (7, "input\n", "error\n"));
    assert_contains(&agent.sh(&format!("{SSH} -tt tty")).ok(), "/dev/pts/");
    agent
        .sh(&format!(
            "set -e; head -c 20M /dev/urandom >large; scp -B large git@ssh.example.test:; rsync git@ssh.example.test:large copy
             cmp large copy; {SSH} cat <large | cmp large"
        ))
        .ok();
    let forwarded = agent.sh(&format!("{SSH} -W {PUBLIC}:2222"));
    assert!(forwarded.status == 255 && forwarded.stdout.is_empty(), "{forwarded:?}");

    let session = agent.exec(&format!("{SSH} 'echo $((6 * 7)) is the answer; cat'")).in_background();
    assert_not_in_memory(&agent, &private_part(&world), &session.line_with("answer"));
    world.wait_for_log_entry(json!({ "protocol": "ssh", "host": "ssh.example.test", "secrets": ["deploy"] }));
}

#[test]
fn the_servers_host_key_is_checked_and_keys_work_however_they_were_saved() {
    let world = World::start();
    let _server = start_server(&world);
    let agent = world.agent_with_policy(&policy(&world.read("user-ed25519.pub"), ""));
    let run = || agent.sh(&format!("{SSH} touch ran"));
    assert_contains(&run().stderr, "is not among `host_keys`");
    assert!(!world.path("ran").exists());
    for host_key in [world.read("host-rsa.pub"), format!("ssh.example.test {}", world.read("host-ecdsa.pub"))]
    {
        world.apply(&policy(&host_key, ""));
        run().ok();
    }

    let with_key = |script: &str| {
        world.porthole("secret set deploy").feed(world.sh(script).as_bytes()).ok();
        run()
    };
    let converted =
        |flags: &str| format!("cp user-rsa key; ssh-keygen -qp -f key {flags} >/dev/null; cat key");
    for script in [
        "cat user-ecdsa",
        "cat user-rsa",
        &converted("-N '' -m PEM"),
        &converted("-N '' -m PKCS8"),
        "printf '\\357\\273\\277'; sed 's/$/\\r/' user-ed25519",
        "echo; sed 's/^/  /; s/$/ /' user-ed25519",
    ] {
        assert_eq!(with_key(script).stderr, "", "{script}");
    }
    for (script, reason) in [
        ("cat host-ed25519", "the server refuses the key for the user \"git\""),
        ("cat user-rsa.pub", "is a public key"),
        (&converted("-N passphrase"), "is not a private key without a passphrase"),
    ] {
        assert_contains(&with_key(script).stderr, reason);
    }
}

#[test]
fn a_key_is_confined_to_git_on_its_repositories_and_branches() {
    let world = World::start();
    let _server = start_server(&world);
    let confined = "config = { user = 'git', repositories = ['acme/app'] }
        [[inject]]\nhosts = ['ssh.example.test']\nplugin = 'git-guard'\nconfig = { branches = ['agent/*'] }";
    let agent = world
        .agent_with_policy(&policy(&world.read("host-ed25519.pub"), confined).replace("[22, 443]", "[22]"));
    let git = |script: &str| agent.sh(&format!("set -e; cd app; {script}"));
    agent.sh("git clone -q anyone@ssh.example.test:acme/app.git").ok();
    git(&format!("head -c 5M /dev/urandom >large; git add large; {COMMIT}")).ok();
    git("git push origin main")
        .refused("! [remote rejected] main -> main (this sandbox may push only to the branches agent/*)");
    git("git push -q origin main:agent/a; git push -q origin main:agent/a; git fetch -q").ok();
    git("git push origin :agent/a").refused("this sandbox may delete nothing");
    assert_eq!(
        world.sh("git -C acme/app.git for-each-ref --format '%(refname:short) %(subject)'"),
        "agent/a next\nmain next\n"
    );
    assert_eq!(world.sh("git -C acme/app.git rev-list --count main"), "1\n");

    for (script, reason) in [
        ("git ls-remote git@ssh.example.test:acme/secret.git", "not one of the injection's `repositories`"),
        ("git ls-remote git@ssh.example.test:acme/app.git/../secret.git", "only git may use this key"),
        (&format!("{SSH} id"), "only git may use this key"),
        (SSH, "only git may use this key"),
        (&format!("{SSH} -s sftp"), "only git may use this key"),
    ] {
        let outcome = agent.sh(script);
        assert!(outcome.status != 0 && outcome.stdout.is_empty(), "{outcome:?}");
        assert_contains(&outcome.stderr, reason);
    }
    world.wait_for_log_entry(
        json!({ "protocol": "ssh", "verdict": "denied", "reason": "only git may use this key" }),
    );
}

#[test]
fn a_guard_for_one_repository_holds_under_its_other_names() {
    let world = World::start();
    let _server = start_server(&world);
    let guard = "[[inject]]\nhosts = ['ssh.example.test']\npaths = ['/acme/app.git/**']\nplugin = 'git-guard'\nconfig = { branches = ['agent/*'] }";
    let host_key = world.read("host-ed25519.pub");
    let agent = world.agent_with_policy(&policy(&host_key, guard));
    agent.sh(&format!("git clone -q git@ssh.example.test:acme/app.git; cd app; {COMMIT}")).ok();
    let push = |path: &str| agent.sh(&format!("git -C app push git@ssh.example.test:{path} HEAD:other"));
    for path in ["acme/app", "~/acme/app.git", &world.path("acme/app.git").display().to_string()] {
        push(path).refused("may push only to the branches agent/*");
    }
    world.apply(&policy(&host_key, &format!("config = {{ repositories = ['acme/*'] }}\n{guard}")));
    push("acme/app").refused("may push only to the branches agent/*");
    push("acme/secret").ok();
}

#[test]
fn pins_budgets_and_revocation_hold_for_ssh() {
    let world = World::start();
    let _server = start_server(&world);
    let host_key = world.read("host-ed25519.pub");
    let agent = world.agent_with_policy(&policy(&host_key, ""));
    let open = || {
        let session = agent.exec(&format!("{SSH} 'echo open; cat'")).in_background();
        session.line_with("open");
        session
    };
    let mut session = open();
    world.cli("secret pin deploy other.test").ok();
    assert_eq!(session.wait(), Some(255));
    assert_contains(&agent.sh(SSH).stderr, "pinned");
    world.cli("secret unpin deploy").ok();

    session = open();
    world.apply(&policy(&host_key, "budget = { requests = 1, per = '1h' }"));
    assert_eq!(session.wait(), Some(255));
    session = open();
    assert_contains(&agent.sh(SSH).stderr, "has reached a limit");
    agent.act("quarantine");
    assert_eq!(session.wait(), Some(255));
}
