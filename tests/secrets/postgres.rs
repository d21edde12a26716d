//! psql, psycopg and node-postgres against PostgreSQL, with the password in the gateway.

use serde_json::json;

use super::*;

const PASSWORD: &str = "pässword of the agent";
const POLICY: &str = "[[allow]]\nhosts = ['db.example.test']\nports = [5432]
    [[inject]]\nhosts = ['db.example.test']\nprotocol = 'postgres'\nsecrets = { password = 'db' }\nenv = 'PGPASSWORD'
    config = { user = 'agent', database = 'app' }\n";

struct Database<'a>(&'a World, Postgres);

impl<'a> Database<'a> {
    /// Also creates the sandbox `agent`.
    fn start(world: &'a World, identity: &str) -> (Self, Sandbox<'a>) {
        let database = Self(world, world.internet.enter(|| Postgres::start(&world.path(identity))));
        database.sql(&format!("CREATE USER agent PASSWORD '{PASSWORD}'; CREATE DATABASE app OWNER agent"));
        world.set_secret("db", PASSWORD);
        let agent = world.agent_with_tools(POLICY);
        agent.set("--env PGHOST=db.example.test --env PGUSER=agent --env PGDATABASE=app");
        (database, agent)
    }

    fn sql(&self, statement: &str) -> String {
        self.0.internet.enter(|| self.1.sql(statement))
    }

    /// Lets the gateway in only by this line of `pg_hba.conf`.
    fn admit(&self, line: &str) {
        let loaded = self.sql("SELECT pg_conf_load_time()");
        self.sql(&format!(
            "COPY (VALUES ('host all test 127.0.0.1/32 trust'), ('{line}')) TO PROGRAM 'cat >pg_hba.conf'; SELECT pg_reload_conf()"
        ));
        eventually("the server has reloaded", || self.sql("SELECT pg_conf_load_time()") != loaded);
    }
}

fn psql(arguments: &str) -> String {
    format!("{}/psql -XAtqw {arguments}", postgres_programs())
}

fn current_user(agent: &Sandbox<'_>, options: &str) -> Outcome {
    agent.sh(&psql(&format!("-c 'SELECT current_user, current_database()' '{options}'")))
}

#[test]
fn psql_psycopg_and_node_postgres_copy_cancel_and_prepare() {
    let world = World::start();
    let (database, agent) = Database::start(&world, "internet.pem");
    for (interpreter, script) in [
        ("/opt/tools/venv/bin/python -uc", "postgres_client.py"),
        (
            "cd /opt/tools; node/bin/node --no-deprecation --input-type module -e",
            "../browser/postgres-client.js",
        ),
    ] {
        let client = start_script(&agent, interpreter, script);
        for expected in ["copied 100000", "prepared 1 2 3", "57014", "agent"] {
            assert_eq!(client.line_with(""), expected, "{script}");
        }
        assert_not_in_memory(&agent, PASSWORD, "canceling statement due to user request");
    }

    let copy = psql(r"-c 'CREATE TABLE n (n int)' -c '\copy n FROM pstdin' -c '\copy n TO pstdout'");
    assert_eq!(agent.sh(&format!("seq 100000 | {copy} | wc -l")).ok(), "100000\n");
    let mut sleeper =
        agent.exec(&format!("echo $$ >pid; exec {} 2>&1", psql("-c 'SELECT pg_sleep(999)'"))).in_background();
    eventually("the query runs", || {
        database
            .sql("SELECT ssl FROM pg_stat_activity JOIN pg_stat_ssl USING (pid) WHERE wait_event = 'PgSleep'")
            == "t\n"
    });
    assert_not_in_memory(&agent, PASSWORD, "server_version");
    agent.sh("kill -INT $(cat pid)").ok();
    sleeper.line_with("canceling statement due to user request");
    sleeper.wait();
    world.wait_for_log_entry(json!({ "protocol": "postgres", "host": "db.example.test", "secrets": ["db"] }));
}

#[test]
fn a_guest_gets_only_the_configured_user_and_database() {
    let world = World::start();
    let (_database, agent) = Database::start(&world, "internet.pem");
    let as_superuser = format!("user=test password={POSTGRES_PASSWORD}");
    for options in [
        "sslmode=disable",
        "sslmode=verify-full sslrootcert=/run/porthole/ca-bundle.pem",
        "user=other dbname=other",
        &as_superuser,
    ] {
        let outcome = current_user(&agent, options);
        assert_eq!(outcome.ok(), "agent|app\n", "{options}");
    }
    for (options, reason) in [
        ("dbname=postgres", "only the database \"app\" may be used"),
        ("replication=database", "replication is not allowed"),
    ] {
        assert_contains(&current_user(&agent, options).stderr, reason);
    }
    assert_contains(&current_user(&agent, "options=--role=test").stderr, "permission denied");
    assert_eq!(
        world.cli("policy explain agent postgres://db.example.test --json").json()["secrets"],
        json!(["db"])
    );
}

#[test]
fn the_password_goes_only_to_a_verified_server_and_no_error_quotes_it() {
    let world = World::start();
    let (database, agent) = Database::start(&world, "untrusted.pem");
    assert_contains(&current_user(&agent, "").stderr, "invalid peer certificate");

    world.apply(&format!("{POLICY}plaintext = true"));
    current_user(&agent, "").ok();
    database.admit("host all all samenet password");
    assert_contains(&current_user(&agent, "").stderr, "without TLS, the gateway signs in only by SCRAM");
    database.admit("host all all samenet scram-sha-256");
    world.set_secret("db", "the wrong password");
    let error = current_user(&agent, "").stderr;
    assert_contains(&error, "password authentication failed for user \"agent\"");
    assert_nowhere(&agent, "the wrong password", &error);
}

#[test]
fn the_gateway_signs_in_by_md5_a_plain_password_or_a_certificate_over_tls() {
    let world = World::start();
    let (database, agent) = Database::start(&world, "internet.pem");
    database.sql(&format!("SET password_encryption = md5; ALTER USER agent PASSWORD '{PASSWORD}'"));
    for method in ["md5", "password"] {
        database.admit(&format!("hostssl all all samenet {method}"));
        current_user(&agent, "").ok();
    }
    world.set_secret("identity", &world.sh("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=agent -keyout - -out agent.crt 2>/dev/null; cat agent.crt"));
    database.sql(&format!(
        "COPY (SELECT string_to_table('{}', E'\\n')) TO PROGRAM 'cat >clients.pem'; ALTER SYSTEM SET ssl_ca_file = 'clients.pem'",
        world.read("agent.crt")
    ));
    database.admit("hostssl all all samenet cert");
    assert_contains(&current_user(&agent, "").stderr, "requires a valid client certificate");
    world.apply(&POLICY.replace("secrets = { password = 'db' }", "client_certificate = 'identity'"));
    current_user(&agent, "").ok();
}

#[test]
fn rotation_pins_budgets_and_revocation_hold_for_sessions() {
    let world = World::start();
    let (database, agent) = Database::start(&world, "internet.pem");
    let open = || {
        let mut session = agent.exec(&format!("{} 2>&1", psql(""))).in_background();
        session.type_line("SELECT 'open';");
        assert_eq!(session.line_with(""), "open");
        session
    };
    let is_open = |session: &mut Background| {
        session.type_line("SELECT 'open';");
        session.line_with("") == "open"
    };
    let mut session = open();
    database.sql("ALTER USER agent PASSWORD 'the next password'");
    world.set_secret("db", "the next password");
    world.apply(&format!("{POLICY}{ALLOW}"));
    assert!(is_open(&mut session) && is_open(&mut open()));

    world.cli("secret pin db other.test").ok();
    assert!(!is_open(&mut session));
    assert_contains(&current_user(&agent, "").stderr, "pinned");
    world.cli("secret unpin db").ok();

    session = open();
    world.apply(&format!("{POLICY}budget = {{ requests = 1, per = '1h' }}"));
    assert!(!is_open(&mut session));
    session = open();
    assert_contains(&current_user(&agent, "").stderr, "has reached a limit");
    world.cli("secret delete db").ok();
    assert!(!is_open(&mut session));
}
