//! Which host name an app gets, when nobody has set one.

use std::fs::read_to_string;

use porthole_config::sandbox::Driver;

use crate::harness::*;

/// Runs `pages.py`, which behaves as the guest's file `mode` says.
fn app_in_mode<'a>(world: &'a World, mode: &str) -> (Sandbox<'a>, Preview<'a>) {
    let source = read_to_string(format!("{FIXTURES}/pages.py")).unwrap();
    world.porthole("sandbox create web -- python3 -c").arg(source).run().ok();
    let web = world.sandbox("web");
    web.sh(&format!("printf {mode} >mode")).ok();
    let preview = web.preview("3000");
    (web, preview)
}

fn load(preview: &Preview<'_>, target: &str) -> Reply {
    // The cookie spares the test the waking page.
    preview
        .request(target)
        .navigated()
        .header("Cookie: __Host-porthole-waking=1")
        .flags("--compressed")
        .send()
}

#[track_caller]
fn wait_for_choice(world: &World, choice: &str) {
    eventually(choice, || world.cli("port web 3000").ok().contains(choice));
}

#[test]
fn the_name_follows_the_app_and_outlasts_the_edge() {
    let world = World::start();
    let (web, preview) = app_in_mode(&world, "writes");
    assert_contains(&load(&preview, "/").ok(), &format!("src='{}/app.js'", preview.origin));
    wait_for_choice(&world, "public (the app builds URLs from the request's host)");
    world.kill("edge");
    assert_contains(&preview.get("/").ok(), &preview.origin);

    web.sh("printf refuses >mode").ok();
    assert_contains(&load(&preview, "/").ok(), "http://localhost:3000");
    wait_for_choice(&world, "localhost (the app refuses the public name");
}

#[test]
fn a_page_that_only_mentions_localhost_keeps_it_and_is_checked_once() {
    let world = World::start();
    let (web, preview) = app_in_mode(&world, "mentions");
    for _ in 0..3 {
        assert_contains(&load(&preview, "/").ok(), "http://localhost:3000");
    }
    assert_eq!(web.sh("wc -l <requests").ok().trim(), "4");
    wait_for_choice(&world, "localhost (the app has shown no need");
}

#[test]
fn a_form_is_never_sent_twice() {
    let world = World::start();
    let (web, preview) = app_in_mode(&world, "writes");
    assert_contains(&preview.request("/").navigated().data("pay=1").send().ok(), "http://localhost:3000");
    assert_eq!(web.sh("cat requests").ok(), "POST /\n");
}

#[test]
fn a_link_that_works_only_once_works() {
    let world = World::start();
    let (web, preview) = app_in_mode(&world, "writes");
    for target in ["/once/0123456789abcdef", "/once/?code=1", "/once/short"] {
        assert!(!load(&preview, target).ok().contains("used"), "{target}");
    }
    assert_eq!(web.sh("uniq -d requests").ok(), "GET /once/short\n");
    wait_for_choice(&world, "public");
}

#[test]
fn an_app_that_writes_http_urls_has_them_upgraded() {
    let world = World::start();
    let (_web, preview) = app_in_mode(&world, "http");
    let page = load(&preview, "/deep");
    assert_eq!(page.header("content-security-policy"), ["upgrade-insecure-requests"]);
    let plain = preview.origin.replace("https", "http");
    assert_contains(&page.body, &plain);
    let followed = world.curl(&format!("{plain}/a?b")).send();
    assert_eq!(
        (followed.status, followed.header("location")),
        (308, vec![&*format!("{}/a?b", preview.origin)])
    );
}

#[test]
fn a_host_that_is_set_stays_until_it_is_auto_again() {
    let world = World::start();
    let (web, preview) = app_in_mode(&world, "writes");
    assert_contains(&world.cli("port web 3000 --host localhost").ok(), "set with --host");
    assert_contains(&load(&preview, "/").ok(), "http://localhost:3000");
    assert_eq!(web.sh("cat requests").ok(), "GET /\n");
    world.cli("port web 3000 --host auto").ok();
    assert_contains(&load(&preview, "/").ok(), &preview.origin);
}

#[test]
fn a_server_that_speaks_only_https_is_served_until_a_plain_one_replaces_it() {
    let world = World::start();
    let web = world.create("web", Driver::Process, "", "");
    let preview = web.preview("3000");
    let app = read_to_string(format!("{FIXTURES}/app.py")).unwrap();
    web.exec("cat >app.py").feed(app.as_bytes()).ok();
    web.sh("openssl req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own -keyout own.pem -out own.pem").ok();
    for listener in ["127.0.0.1:3000:own.pem", "127.0.0.1:3000"] {
        let server = web.exec(&format!("echo $$ >pid; exec python3 app.py {listener}")).in_background();
        server.line_with("listening");
        assert_eq!(preview.request("/").data("body").send().json()["length"], 4, "{listener}");
        assert!(echoes(&mut preview.socket()));
        web.sh("kill $(cat pid); while kill -0 $(cat pid); do sleep 0.05; done").ok();
    }
}
