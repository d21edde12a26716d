//! Real podman containers behind the `external` driver, with the hook that the package ships.

use super::*;

const HOOK: &str = "/usr/share/doc/porthole/examples/podman-hook";

#[test]
#[ignore = "./dev hosts runs it"]
fn a_container_is_previewed_woken_confined_and_given_its_key() {
    let world = Service::start();
    shell(&format!(
        "cd {:?}; mkdir tree; debugfs -R 'rdump / tree' {}/root.img; rm tree/etc/ssl/certs/*
         echo '{SERVE_HELLO}' | sed 's/127.0.0.1://' >tree/serve
         tar -C tree -c . | podman import --change 'CMD [\"/bin/sh\", \"/serve\"]' --change 'STOPSIGNAL SIGKILL' - web",
        world.path(""),
        *IMAGE
    ))
    .ok();
    world.set_secret("example", API_KEY);
    world.apply(INJECT_API_KEY);
    let web = world.create(
        "web",
        Driver::External,
        &format!("--veth --hook {HOOK} --label image=web --policy test"),
        "",
    );
    world.cli("sandbox report web gone").ok();
    let (preview, container) = (web.preview("3000"), format!("porthole-{}", web.id()));
    let inside = |script: &str| shell(&format!("podman exec {container} sh -c '{script}'")).ok();
    assert_eq!(preview.get("/").ok(), "hello");
    inside("printf kept >www/note");

    for (action, state) in [("pause", "paused\n"), ("stop", "exited\n")] {
        web.act(action);
        assert_eq!(
            shell(&format!("podman inspect --format '{{{{.State.Status}}}}' {container}")).ok(),
            state
        );
        assert_eq!(preview.get("/note").ok(), "kept");
    }
    assert_eq!(
        inside("curl -sS -H \"Authorization: Bearer $API_KEY\" https://api.example.test/key"),
        "accepted"
    );
    assert_contains(&inside(&format!("curl -sS http://{PUBLIC}/")), "egress_denied");
    web.act("delete");
    shell(&format!("podman rm {container}")).ok();
}
