//! SSH and forwarded ports, with OpenSSH's own clients, rsync and psql.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use porthole_config::sandbox::Driver;

use crate::harness::*;

on_both_drivers!(commands_and_terminals, files_are_copied_with_nothing_in_the_image);

/// Writes an ssh config that names the sandbox `box`, and trusts only the host key from the API.
fn configure(sandbox: &Sandbox<'_>, user: &str) {
    let world = sandbox.world;
    world.write("known_hosts", &format!("[127.0.0.1]:2222 {}", world.cli("ssh-key host").ok()));
    let options =
        "HostName 127.0.0.1\nPort 2222\nUserKnownHostsFile known_hosts\nBatchMode yes\nIdentityAgent none";
    world.write(
        "ssh_config",
        &format!("Host box\nUser {user}\n{options}\nIdentityFile key\nIdentitiesOnly yes\n"),
    );
}

fn with_token<'a>(world: &'a World, driver: Driver) -> Sandbox<'a> {
    let sandbox = world.web_server(driver, "");
    configure(&sandbox, &sandbox.preview("22").token);
    sandbox
}

fn client(world: &World, script: &str) -> Command {
    let mut shell = Command::new("sh");
    let script = ["ssh", "scp", "sftp"].iter().fold(script.to_owned(), |script, name| {
        script.replace(&format!("{name} "), &format!("{name} -F ssh_config "))
    });
    shell.args(["-ec", &script]).current_dir(world.path(""));
    shell
}

fn commands_and_terminals(driver: Driver) {
    let world = World::start();
    let web = with_token(&world, driver);
    web.act("pause");
    for _ in 0..20 {
        assert_eq!(client(&world, "exec ssh box 'exit 5'").run().status, 5);
    }
    web.assert_is("running", 1);
    let outcome = client(&world, "exec ssh box 'cat; echo err >&2; test -t 0 || kill -9 $$'").feed(b"in");
    assert_eq!((outcome.status, &*outcome.stdout, &*outcome.stderr), (137, "in", "err\n"));
    assert_contains(
        &client(&world, "TERM=vt220 exec ssh -tt box 'tty; echo $TERM'").run().ok(),
        "/dev/pts/0\r\nvt220\r\n",
    );

    let mut login = client(&world, "exec ssh -tt box").in_background();
    login.type_line("sh -c 'echo $((6 * 7)); exec sleep 1000'");
    login.line_with("42");
    web.set("--pause-after 1s");
    web.wait_for_state("paused");
    login.type_line("\x03");
    login.type_line("exit 7");
    assert_eq!(login.wait(), Some(7));
}

#[test]
fn a_terminal_follows_window_size_changes() {
    let world = World::start();
    with_token(&world, Driver::Process);
    let script = "import os, pty, subprocess, termios, signal
ours, theirs = pty.openpty()
termios.tcsetwinsize(ours, (30, 100))
guest = 'trap \"stty size; exit\" WINCH; stty size; while :; do sleep 0.05; done'
client = subprocess.Popen(['ssh', '-F', 'ssh_config', '-t', 'box', guest], stdin=theirs, stdout=subprocess.PIPE, text=True)
print(client.stdout.readline().strip())
termios.tcsetwinsize(ours, (40, 120))
client.send_signal(signal.SIGWINCH)
print(client.stdout.readline().strip())";
    assert_eq!(
        Command::new("/usr/bin/python3").args(["-c", script]).current_dir(world.path("")).run().ok(),
        "30 100\n40 120\n"
    );
}

fn files_are_copied_with_nothing_in_the_image(driver: Driver) {
    let world = World::start();
    let web = with_token(&world, driver);
    let copy = "mkdir -p tree/deep; head -c 3000000 /dev/urandom >'tree/deep/a b'; touch -d 2024-02-29T12:00Z tree/empty; chmod 750 tree/empty
                scp -rp tree box:; scp -rp box:tree back; diff -r tree back; stat -c '%a %Y' back/empty";
    assert_eq!(client(&world, copy).run().ok(), "750 1709208000\n");

    let batch = "mkdir made\nrename tree/empty made/moved\nln -s moved made/link\nls -l made\ndf\nrm 'tree/deep/a b'\nrmdir tree/deep\n-get absent\n";
    let outcome = client(&world, "exec sftp -b - box").feed(batch.as_bytes());
    assert_contains(&outcome.stderr, "not found");
    assert_contains(&outcome.ok(), "Feb 29  2024 moved");
    assert_eq!(web.sh("readlink made/link; ls tree").ok(), "moved\n");
}

#[test]
fn rsync_and_a_large_echo_flow_both_ways_at_once() {
    let world = World::start();
    with_token(&world, Driver::Process);
    let script = "mkdir tree; head -c 60000000 /dev/urandom >tree/large; seq 100 | xargs -I{} touch tree/{}
                  rsync -a -e 'ssh ' tree box:; rsync -a -e 'ssh ' box:tree/ back; diff -r tree back
                  timeout 100 ssh box cat <tree/large | cmp - tree/large; timeout 100 ssh box true <tree/large";
    client(&world, script).run().ok();
}

#[test]
fn only_a_port_22_token_or_a_registered_key_logs_in_and_both_can_be_revoked() {
    let world = World::start();
    let (web, other) =
        (world.web_server(Driver::Process, ""), world.create("other", Driver::Process, "", ""));
    let log_in = || client(&world, "exec ssh box 'hostname; cat'").in_background();
    for kind in ["rsa", "ecdsa", "ed25519"] {
        shell(&format!("cd {}; rm -f key; ssh-keygen -q -t {kind} -N '' -f key", world.path("").display()))
            .ok();
        world.cli("ssh-key add other key.pub").ok();
        configure(&other, "other");
        log_in().line_with("other");
    }
    world.cli("ssh-key add other key").refused("is a private key");
    world.cli("port web 22 --public").ok();
    web.act("pause");
    for user in ["web", &web.preview("3000").token, &format!("{}x", web.preview("22").token)] {
        configure(&web, user);
        assert_contains(&client(&world, "exec ssh box true").run().stderr, "Permission denied");
    }
    web.assert_is("paused", 0);

    let fingerprint =
        world.cli("ssh-key add web key.pub --json").json()["fingerprint"].as_str().unwrap().to_owned();
    let remove = format!("ssh-key remove web {fingerprint}");
    for (user, command) in
        [(&*web.preview("22").token, "revoke web"), (&web.id(), "sandbox quarantine web"), ("web", &remove)]
    {
        configure(&web, user);
        let mut session = log_in();
        session.line_with("web");
        world.cli(command).ok();
        assert_eq!((session.wait(), log_in().wait()), (Some(255), Some(255)), "{command}");
        web.act("release");
    }
}

#[test]
fn ssh_forwards_to_the_sandboxs_own_ports_only() {
    let world = World::start();
    let web = with_token(&world, Driver::Process);
    let _tunnel = client(&world, "exec ssh -N -L 127.0.0.1:9000:localhost:3000 box").in_background();
    eventually("the tunnel is open", || shell("curl -s 127.0.0.1:9000").stdout == "hello");
    web.act("pause");
    assert_eq!(shell("curl -sS 127.0.0.1:9000").ok(), "hello");
    assert_contains(
        &client(&world, "exec ssh -W localhost:3001 box").run().stderr,
        "Nothing listens on 3001",
    );
    assert_contains(
        &client(&world, &format!("exec ssh -W {PUBLIC}:80 box")).run().stderr,
        "only the sandbox's own ports",
    );
}

#[test]
fn psql_wakes_a_paused_postgresql_and_a_slow_query_keeps_it_awake() {
    let world = World::start();
    let bin = fs::read_dir("/usr/lib/postgresql").unwrap().next().unwrap().unwrap().path().join("bin");
    let script =
        format!("{0}/initdb -N -U app -A trust data && exec {0}/postgres -D data -k /tmp", bin.display());
    let db = world.create("db", Driver::Process, "", &script);
    eventually("it is ready", || world.cli("sandbox output db").stdout.contains("ready to accept"));
    let forward = world.porthole("forward db 5432 --listen 127.0.0.1:6543").in_background();
    forward.line_with("forwarding");

    db.act("pause");
    let mut psql = Command::new(bin.join("psql"))
        .args("-XAt -h 127.0.0.1 -p 6543 -U app postgres".split(' '))
        .in_background();
    for wakes in [1, 2] {
        psql.type_line("select 6 * 7;");
        psql.line_with("42");
        db.assert_is("running", wakes);
        db.act("pause");
    }
    psql.type_line("select pg_sleep(1000);");
    db.wait_for_state("running");
    db.assert_kept_awake_by("request");
}

#[test]
fn forwarding_takes_a_token_and_ends_with_it() {
    let world = World::start();
    let web = world.web_server(Driver::Process, "");
    world.cli("port web 3000 --public").ok();
    let upgrade =
        web.preview("3000").anonymous("/").flags("--http1.1 -H Connection:upgrade -H Upgrade:porthole-tcp");
    upgrade.send().assert_refused(401, "token_missing");
    world.cli("forward nobody 3000").refused("there is no sandbox");

    let forward = world.porthole("forward web 3000").in_background();
    forward.line_with("127.0.0.1:3000");
    let mut open = TcpStream::connect("127.0.0.1:3000").unwrap();
    open.write_all(b"GET / HT").unwrap();
    web.assert_kept_awake_by("request");
    world.cli("revoke web").ok();
    assert!(open.peek(&mut [0]).is_err());
    assert_eq!(shell("curl -sS 127.0.0.1:3000").ok(), "hello");
}

#[test]
fn a_guests_ports_are_listed_without_waking_it() {
    let world = World::start();
    let app = world.app("app");
    world.cli("port app 9 --public").ok();
    app.act("pause");
    for state in ["paused", "running"] {
        let ports = world.cli("ports app --json").json();
        let ports: Vec<_> = ports
            .as_array()
            .unwrap()
            .iter()
            .map(|port| format!("{} {}", port["port"], port["listening"]))
            .collect();
        assert_eq!(ports, ["9 false", "3000 true", "4000 true", "6000 true", "8080 true"]);
        app.assert_is(state, 0);
        app.act("resume");
    }
}

#[test]
fn a_session_whose_program_reads_nothing_still_ends_with_its_token() {
    let world = World::start();
    let web = with_token(&world, Driver::Process);
    // The output comes after the unread input has stalled the connection.
    let session =
        client(&world, "exec ssh box 'sleep 1; echo begun; exec sleep 1000' </dev/zero").in_background();
    session.line_with("begun");
    web.assert_kept_awake_by("exec");
    world.cli("revoke web").ok();
    web.wait_for_state("paused");
}
