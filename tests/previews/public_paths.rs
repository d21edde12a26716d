//! Paths that need no token on a private port.

use crate::harness::*;

#[test]
fn only_the_named_paths_are_public_however_a_server_reads_them() {
    let world = World::start();
    let web = world.app("web");
    let preview = web.preview("3000");
    world.cli("port web 3000 --public-path /hooks/** --public-path /socket").ok();
    web.act("pause");
    for target in
        ["/", "/hooksx", "/hooks/../admin", "/hooks/%2e%2e/admin", "/hooks/..%2fadmin", "/hooks/..;/admin"]
    {
        preview.anonymous(target).send().assert_refused(401, "token_missing");
    }
    preview.at(8080).anonymous("/hooks/a").send().assert_refused(401, "token_missing");
    assert_eq!(preview.socket_with(&[]).err(), Some(401));
    web.assert_is("paused", 0);

    let seen = preview.anonymous("/hooks/a?b").header("X-Original-URL: /admin").data("event").send().json();
    assert_eq!((seen["length"].as_u64(), seen_header(&seen, "x-original-url")), (Some(5), vec![]));
    for closing in ["--remove-public-path /hooks/**", "--private"] {
        world.cli("port web 3000 --public-path /hooks/**").ok();
        world.cli(&format!("port web 3000 {closing}")).ok();
        preview.anonymous("/hooks/a").send().assert_refused(401, "token_missing");
    }
}

#[test]
fn a_share_needs_a_provider_and_a_principal() {
    let world = World::start();
    world.app("web");
    world.cli("share web 3000 --with ada@example.test").refused("[edge.oidc]");
    assert_contains(&world.cli("share web 3000 --with example.test").stderr, "group:");
}
