//! The store: shared tests for SQLite and PostgreSQL, and tests of PostgreSQL alone.

use porthole_config::sandbox::Driver;
use porthole_runtime::authority::Authority;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const INJECTING: &str = "[[allow]]\nhosts = ['api.example.test']
    [[inject]]\nhosts = ['api.example.test']\nplugin = 'own'\nsecrets = { key = 'example' }
    config = { header = 'authorization', prefix = 'Bearer ' }";

macro_rules! on_both_stores {
    ($($test:ident),*) => {
        mod sqlite {
            $(#[test] fn $test() { super::$test(super::World::on_sqlite()) })*
        }
        mod postgres {
            $(#[test] fn $test() { super::$test(super::World::on_postgres()) })*
        }
    };
}

on_both_stores!(
    all_stored_data_survives_a_restart_and_can_be_removed,
    searches_agree_and_the_log_is_trimmed_fairly
);

/// Writes to every table except ACME's, and returns a preview's origin and token.
fn fill(world: &World) -> [String; 2] {
    world.set_secret("example", "replaced");
    world.set_secret("example", API_KEY);
    for plugin in ["oauth2", "api-key", "api-key"] {
        world
            .cli(&format!("plugin add {}/plugins/dist/{plugin}.wasm --name own", env!("CARGO_MANIFEST_DIR")))
            .ok();
    }
    world.apply("");
    world.apply(INJECTING);
    let web = world.web_server(Driver::Process, "--policy test --label team=a");
    web.curl("https://api.example.test/key").ok();
    world.create("vm", Driver::Qemu, "", "");
    shell(&format!("ssh-keygen -q -t ed25519 -N '' -f {}", world.path("key").display())).ok();
    let Preview { origin, token, .. } = web.preview("3000");
    for command in [
        "policy ceiling test",
        "snapshot create vm template",
        "sandbox stop vm",
        "ssh-key add web key.pub",
        "ssh-key add web key.pub",
        "key create ci --role sandboxes --for-tenant acme",
        "signing-key rotate",
        "url web 8080",
        "master-key rotate",
    ] {
        world.cli(command).ok();
    }
    world.cli("snapshot create vm template").refused("already a snapshot");
    let plugin = json!({"plugin": "own", "secrets": {"key": "example"}, "config": {"header": "x-key"}});
    let port = json!({"add_domains": ["shop.customer.test"], "plugins": [plugin]});
    world.api("PATCH", "/v1/sandboxes/web/ports/8080").data(&port.to_string()).send().ok();
    [origin, token]
}

fn contents(world: &World) -> Vec<String> {
    let lists = "secrets plugins policies policies/test/revisions ceiling snapshots keys signing-keys events census ca \
                 ssh-host-key sandboxes/web/tokens sandboxes/web/ssh-keys sandboxes/web/ports/8080 audit log";
    lists.split_whitespace().map(|list| world.api("GET", &format!("/v1/{list}")).send().ok()).collect()
}

fn bytes_out(world: &World) -> u64 {
    world.sandbox("web").show()["bytes_out"].as_u64().unwrap()
}

#[track_caller]
fn assert_works(world: &World, [origin, token]: [String; 2]) {
    assert_eq!(Preview { world, origin, token, link: String::new() }.get("/").ok(), "hello");
    assert_eq!(world.sandbox("web").curl("https://api.example.test/key").ok(), "accepted 200");
}

fn all_stored_data_survives_a_restart_and_can_be_removed(mut world: World) {
    world.up();
    let (link, before) = (fill(&world), contents(&world));
    world.end(Signal::KILL);
    world.up();
    assert_eq!(contents(&world), before);
    assert_eq!(world.path("state/control/log.db").exists(), world.postgres.is_none());
    let (last, since) = (world.log("--last 1").remove(0), "log --follow --json --secret example --after");
    let follower = world.porthole(&format!("{since} {}", last["id"])).in_background();
    assert_works(&world, link);
    follower.line_with("/key");
    let address = world.log("--secret example")[0]["address"].as_str().unwrap().to_owned();
    for (filter, found) in [
        ("web --since 1h --verdict allowed --secret example", 2),
        ("--host api.example.test", 2),
        ("--host *.example.test", 2),
        (&format!("--host {address}"), 2),
        ("--host *.exampl_.test", 0),
        ("--secret exam", 0),
        ("--verdict denied", 0),
    ] {
        assert_eq!(
            world.log(filter).iter().filter(|entry| entry["path"] == "/key").count(),
            found,
            "{filter}"
        );
    }
    world.write("closed.toml", "name = 'test'");
    assert_contains(&world.cli("policy apply closed.toml --dry-run").stdout, "api.example.test");
    world.api("GET", "/v1/tenants").send().ok();
    assert_eq!(world.cli("plugin list --json").ok().matches("\"own\"").count(), 1);

    world.cli("plugin delete own").refused("uses the plugin");
    world.cli("policy delete test").refused("is under the policy");
    world.api("PUT", "/v1/ceiling").data(r#"{"policy": null}"#).send().ok();
    let removals = "policy rollback test, revoke web, sandbox delete web, sandbox delete vm, snapshot delete template, \
                    policy delete test, plugin delete own, secret delete example, key revoke ci";
    removals.split(',').for_each(|command| _ = world.cli(command).ok());
    for list in ["sandboxes", "snapshots", "policies", "secrets"] {
        assert_eq!(world.api("GET", &format!("/v1/{list}")).send().ok(), "[]");
    }
    let usage = world.cli("usage --json").json();
    assert!(usage[1]["bytes_out"].as_u64() > Some(0) && usage[1]["deleted_at"].is_string(), "{usage}");
}

fn searches_agree_and_the_log_is_trimmed_fairly(mut world: World) {
    world.restart_with_gateway("[log]\nmax_size = '150kB'");
    for (name, labels) in
        [("ab", "team=x"), ("a-c", "team=x --label tier=?1%"), ("a0", "team=é"), ("b", "tier=?1%")]
    {
        world.create(name, Driver::Process, &format!("--label {labels}"), "");
    }
    world.sandbox("a0").act("pause");
    world.sandbox("b").set("--label tier=gold");
    for (query, found) in [
        ("", "a-c a0 ab b"),
        ("after=a-c&limit=2", "a0 ab"),
        ("label=team%3Dx", "a-c ab"),
        ("label=team%3Dx&after=a0", "ab"),
        ("label=team%3Dx&label=tier%3D%3F1%25", "a-c"),
        ("label=team%3Dx&label=team%3D%C3%A9", ""),
        ("label=team%3D%C3%A9&state=paused", "a0"),
        ("label=team%3Dx&label=team%3Dx&search=b&state=running&limit=1", "ab"),
        ("label=tier%3D%3F1%25", "a-c"),
        ("search=b&state=running", "ab b"),
        ("search=%25", ""),
    ] {
        let list: Value = world.api("GET", &format!("/v1/sandboxes?{query}")).send().json();
        let names = Vec::from_iter(list.as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap()));
        assert_eq!(names.join(" "), found, "{query}");
    }
    assert!(world.api("GET", "/v1/sandboxes?search=%00").send().status < 500);

    world.sandbox("b").curl("http://early.example.test/");
    world.sandbox("ab").sh(&format!("curl -s 'http://{PUBLIC}/{}[1-400]' >/dev/null", "x".repeat(450))).ok();
    eventually("the log has been trimmed", || world.log("ab").len() < 250);
    assert_contains(&world.log("ab --last 1")[0]["path"].to_string(), "x400");
    assert!(!world.log("--host early.example.test").is_empty());
}

#[test]
fn a_store_moves_to_postgres_intact_and_a_restored_backup_moves_again() {
    let mut world = World::on_sqlite();
    world.up();
    let (link, before) = (fill(&world), contents(&world));
    let (entries, billed) = (world.log(""), bytes_out(&world));
    let [log, moved] =
        ["log", "log-moved-to-postgres"].map(|name| world.path(&format!("state/control/{name}.db")));
    // `bytes_out` may grow slightly at any time, when a pooled connection closes.
    let assert_has_the_log = |world: &World| {
        assert!(
            world.log("") == entries && (billed..2 * billed).contains(&bytes_out(world)) && !log.exists()
        );
    };
    let on_sqlite = world.read("porthole.toml");
    let postgres = Postgres::start(&world.path("internet.pem"));
    let settle_in = |world: &World, database| {
        world.write("porthole.toml", &(on_sqlite.clone() + &Postgres::settings(database)))
    };
    settle_in(&world, "postgres");
    world.cli("reload").refused("takes a restart");
    world.cli("move-store --config porthole.toml").refused("stop `porthole up` first");
    world.end(Signal::TERM);
    world.cli("up --config porthole.toml").refused("`porthole move-store`");

    world.cli("move-store --config porthole.toml").ok();
    // Imitate a move that was interrupted just before it renamed the SQLite log file.
    std::fs::rename(&moved, &log).unwrap();
    world.write("old.toml", &on_sqlite);
    world.cli("up --config old.toml").refused("this store is in PostgreSQL");
    world.up();
    assert_eq!(contents(&world), before);
    assert_has_the_log(&world);
    world.cli("reload").ok();
    world.cli("recovery-key new").ok();
    world.cli("backup saved").ok();
    world.cli("restore saved").refused("with Porthole stopped");

    world.end(Signal::TERM);
    world.cli("restore saved").ok();
    world.cli("move-store --config porthole.toml").refused("holds a store already");
    postgres.sql("CREATE DATABASE again");
    settle_in(&world, "again");
    world.cli("move-store --config porthole.toml").ok();
    // Put the SQLite log file back, because the new database has not imported the log.
    std::fs::rename(&moved, &log).unwrap();
    world.up();
    assert_has_the_log(&world);
    assert_works(&world, link);
}

#[test]
fn previews_and_wakes_work_while_postgres_is_down_and_nothing_is_missed() {
    let mut world = World::on_postgres();
    world.up();
    let Preview { origin, token, link, .. } = world.web_server(Driver::Process, "").preview("3000");
    world.sandbox("web").act("pause");
    world.postgres.as_mut().unwrap().crash();

    assert_eq!(Preview { world: &world, origin, token, link }.get("/").ok(), "hello");
    assert_contains(&world.api("GET", "/v1/status").send().body, "store_unavailable");
    assert_contains(&world.api("GET", "/v1/sandboxes").send().body, "store_unavailable");
    assert_eq!(world.curl("http://127.0.0.1:7070/readyz").send().status, 503);
    world.postgres.as_mut().unwrap().resume();
    world.cli("status --wait 120s").ok();
    world.sandbox("web").assert_is("running", 1);
    world.sandbox("web").curl("http://late.example.test/");
    world.wait_for_log_entry(json!({"host": "late.example.test"}));
    world.sandbox("web").act("delete");
}

#[test]
fn a_failing_call_does_not_fail_others_in_its_group_commit() {
    let mut world = World::on_postgres();
    world.up();
    let names = ["a", "b", "c", "d"];
    names.into_iter().chain(["owner"]).for_each(|name| _ = world.create(name, Driver::Process, "", ""));
    let claim = r#"{"add_domains": ["shop.customer.test"]}"#;
    world.api("PATCH", "/v1/sandboxes/owner/ports/80").data(claim).send().ok();
    // Slow commits make concurrent calls queue, and so share a transaction.
    world.postgres.as_ref().unwrap().sql(
        "ALTER SYSTEM SET commit_delay = 100000; ALTER SYSTEM SET commit_siblings = 0; SELECT pg_reload_conf()",
    );

    let statuses = |method, path: &str, body: &dyn Fn(u32) -> String| {
        Vec::from_iter((0..6).map(|round| world.api(method, path).data(&body(round)).send().status))
    };
    std::thread::scope(|scope| {
        for name in names {
            let path = move |rest| format!("/v1/sandboxes/{name}{rest}");
            let label = |round| json!({"labels": {format!("round{round}"): "done"}}).to_string();
            scope.spawn(move || assert_eq!(statuses("PATCH", &path(""), &label), [200; 6]));
            // Control refuses the domain claim after writing. PostgreSQL itself refuses the NUL in the search below.
            scope.spawn(move || {
                assert_eq!(statuses("PATCH", &path("/ports/80"), &|_| claim.into()), [409; 6])
            });
            scope.spawn(move || {
                assert_eq!(statuses("GET", "/v1/sandboxes?search=%00", &|_| String::new()), [400; 6])
            });
        }
    });
    let counts = "SELECT count(*) FROM labels; SELECT count(*) FROM domains; SELECT count(*) FROM audit WHERE status = 409";
    assert_eq!(world.postgres.as_ref().unwrap().sql(counts), "24\n1\n24\n");
}

#[test]
fn postgres_is_verified_and_serves_one_control() {
    let mut world = World::on_sqlite();
    let authority = Authority::generate("db").unwrap();
    world.write("db-root.pem", &authority.certificate);
    world.write("db.pem", &identity(&authority, "localhost").concat());
    let postgres = Postgres::start(&world.path("db.pem"));
    let store = format!(
        "[store]\nurl = 'postgres://test:{POSTGRES_PASSWORD}@localhost/postgres?sslmode=verify-full'"
    );
    world.configure(&store);
    world.cli("up --config porthole.toml").refused("certificate");
    world.configure(&format!("{store}\nroots = ['db-root.pem']"));
    world.up();
    assert_eq!(postgres.sql("SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name LIKE 'porthole%'"), "t\n");

    world.write("second.toml", &format!("api.listen = '127.0.0.1:7071'\n{}", Postgres::settings("postgres")));
    world.cli("control --dir second --config second.toml").refused("another control is serving it");
    assert!(!world.read("log").contains(POSTGRES_PASSWORD));

    world.end(Signal::TERM);
    world.configure("");
    world.cli("up --config porthole.toml").refused("this store is in PostgreSQL");
}

#[test]
fn a_postgres_url_names_its_roots_and_checks_as_in_libpq() {
    let mut world = World::on_sqlite();
    let authority = Authority::generate("db").unwrap();
    world.write("db root.pem", &authority.certificate);
    world.write("db.pem", &identity(&authority, "localhost").concat());
    let postgres = Postgres::start(&world.path("db.pem"));
    // The certificate is for `localhost`, and not for 127.0.0.1.
    for (host, query, are_system_roots_right, refusal) in [
        ("127.0.0.1", "sslmode=verify-ca&sslrootcert=db%20root.pem", false, None),
        ("localhost", "sslrootcert=db%20root.pem&sslmode=verify-full", false, None),
        ("localhost", "sslrootcert=system", true, None),
        ("127.0.0.1", "sslmode=verify-full&sslrootcert=db%20root.pem", false, Some("not valid for name")),
        ("127.0.0.1", "sslmode=require&sslrootcert=db%20root.pem", false, Some("not valid for name")),
        ("127.0.0.1", "sslmode=verify-ca", true, Some("not valid for name")),
        ("localhost", "sslmode=verify-ca&sslrootcert=internet-root.pem", true, Some("UnknownIssuer")),
        ("localhost", "sslmode=verify-full&sslrootcert=internet-root.pem", true, Some("UnknownIssuer")),
        ("localhost", "sslmode=verify-ca&sslrootcert=absent.pem", true, Some("absent.pem")),
    ] {
        world.configure(&format!(
            "[store]\nurl = 'postgres://test:{POSTGRES_PASSWORD}@{host}/postgres?{query}'"
        ));
        let mut up = world.porthole("up --config porthole.toml");
        up.envs(are_system_roots_right.then(|| ("SSL_CERT_FILE", world.path("db root.pem"))));
        if let Some(reason) = refusal {
            up.run().refused(reason);
            continue;
        }
        world.up_with(up);
        let uses_tls = "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'porthole'";
        assert_eq!(postgres.sql(uses_tls), "t\n", "{query}");
        world.end(Signal::TERM);
    }
}
