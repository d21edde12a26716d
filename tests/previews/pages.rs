//! The edge's error pages and waking page.

use porthole_config::sandbox::Driver;

use crate::harness::*;

#[test]
fn a_closed_port_lists_only_the_open_ports_that_the_token_grants() {
    let world = World::start();
    let servers = "busybox httpd -p 5174; exec busybox httpd -f -p 5173";
    let preview = world.create("web", Driver::Process, "", servers).preview("3000 5173");

    let page = preview.by_cookie("/%3Cscript%3E").header("Accept: text/html").send();
    page.assert_refused(502, "port_closed");
    assert_eq!(page.header("content-type"), ["text/html; charset=utf-8"]);
    assert_contains(&page.body, "Nothing listens on 3000; 5173 is open.");
    assert!(
        !page.body.contains("<script") && !page.body.contains("//"),
        "nothing is echoed, and nothing is loaded"
    );
    assert_eq!(preview.get("/").header("content-type"), ["application/problem+json"]);

    world.cli("port web 3000 --public").ok();
    let anonymous = preview.anonymous("/").send();
    anonymous.assert_refused(502, "port_closed");
    assert!(!anonymous.body.contains("5173"));
}

#[test]
fn only_a_navigation_gets_the_waking_page_and_only_once() {
    let world = World::start();
    let script = "mkdir -p www; printf hello >www/index.html; until test -e /tmp/go; do sleep 0.05; done; busybox httpd -f -p 3000 -h www";
    let web = world.create("web", Driver::Process, "", script);
    let preview = web.preview("3000");
    web.act("stop");

    let held = [
        preview.by_cookie("/").fetched("same-origin", "cors", "empty"),
        preview.request("/").navigated().header("Cookie: __Host-porthole-waking=1"),
    ];
    let held = held.map(|request| request.flags("-w \\n").0.in_background());
    let page = preview.by_cookie("/").navigated().send();
    page.assert_refused(503, "waking");
    assert_contains(&page.body, "location.reload()");
    assert!(page.header("set-cookie")[0].starts_with("__Host-porthole-waking=1"));

    web.sh("touch /tmp/go").ok();
    for request in held {
        assert_eq!(request.line_with(""), "hello");
    }
}

#[test]
fn the_operator_can_replace_the_page() {
    let mut world = World::new();
    world.configure("error_page = 'page.html'");
    world.write("page.html", "<h1>Acme\n{{titel}}</h1>");
    world.cli("up --config porthole.toml").refused("page.html:2: unknown field `titel`");

    world.write("page.html", "<h1>Acme {{status}} {{code}}</h1>");
    world.up();
    assert_eq!(
        world.curl("https://1-a.preview.test:8443/").navigated().send().body,
        "<h1>Acme 401 token_missing</h1>"
    );
}
