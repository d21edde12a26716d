//! Pulls from a registry.

use std::process::Command;

use super::*;

/// The environment of a command that uses a new admin key of the tenant.
fn key_of(world: &World, tenant: &str) -> [(&'static str, String); 1] {
    let key = world.cli(&format!("key create {tenant} --role admin --tenant {tenant} --json")).json();
    [("PORTHOLE_API_KEY", key["key"].as_str().unwrap().into())]
}

/// Tags an index as `multi`, whose second entry is `busybox` and whose first is for another platform.
const MAKE_INDEX: &str = r#"
    umoci config --image layout:busybox --tag foreign --architecture riscv64
    jq -c '{schemaVersion: 2, mediaType: "application/vnd.oci.image.index.v1+json", manifests: [.manifests[1, 0]
        | .platform = {os: "linux", architecture: (if .annotations[] == "foreign" then "riscv64" else $own end)}
        | del(.annotations)]}' --arg own $(dpkg --print-architecture) layout/index.json >index
    hex=$(sha256sum index | cut -c -64); cp index layout/blobs/sha256/$hex
    jq '.manifests += [{mediaType: "application/vnd.oci.image.index.v1+json", digest: $digest, size: $size,
        annotations: {"org.opencontainers.image.ref.name": "multi"}}]' --arg digest sha256:$hex \
        --argjson size $(stat -c %s index) layout/index.json >new; mv new layout/index.json"#;

#[test]
fn an_image_is_pulled_by_tag_or_digest_for_this_platform_and_then_cached() {
    let world = World::for_images("");
    let registry = world.start_registry(false);
    world.make_busybox_image();
    world.sh(MAKE_INDEX);
    world.push("multi", "team/app:oci", "");
    world.push("multi", "team/app:docker", "--format v2s2");

    let digest = world.cli(&format!("image add app {REGISTRY}/team/app:oci --json")).json()["digest"].clone();
    assert_eq!(digest, world.sh("jq -j .manifests[0].digest layout/index.json"));
    let by_digest = format!("{REGISTRY}/team/app@{}", digest.as_str().unwrap());
    assert_eq!(create(&world, "a", Driver::Process, &by_digest, "").show()["image_digest"], digest);
    assert_eq!(world.cached_images(), [1, 2]);
    create(&world, "b", Driver::Process, &format!("{REGISTRY}/team/app:docker"), "").sh("true").ok();
    world.cli(&format!("image add bad {REGISTRY}/team/app:other")).refused("the registry has no such image");

    drop(registry);
    create(&world, "c", Driver::Process, &format!("{REGISTRY}/team/app:docker"), "").sh("true").ok();
    world.cli(&format!("image delete {REGISTRY}/team/app:docker")).ok();
    world
        .cli(&format!("sandbox create d --image {REGISTRY}/team/app:docker"))
        .refused("cannot reach registry.example.test");
    world.cli("sandbox create d --image apq").refused("there is no image named `apq`");
}

#[test]
fn a_private_image_takes_credentials_and_is_not_served_to_another_tenant() {
    let world = World::for_images("");
    let (_registry, source) = (world.start_registry(true), format!("{REGISTRY}/private:1"));
    world.make_busybox_image();
    world.push("busybox", "private:1", "");
    let ([acme, rival], (user, password)) =
        (["acme", "rival"].map(|tenant| key_of(&world, tenant)), REGISTRY_LOGIN);
    let command = |key: &[(&str, String); 1], arguments: &str| {
        let mut command = world.porthole(arguments);
        command.envs(key.clone()).env("DOCKER_CONFIG", world.path("docker"));
        command
    };

    let add = format!("image add app {source} --json --username {user}");
    command(&acme, &add).feed(b"wrong\n").refused("check the credentials");
    let digest = command(&acme, &add).feed(format!("{password}\n").as_bytes()).json()["digest"].clone();
    for image in [source.clone(), format!("{REGISTRY}/private@{}", digest.as_str().unwrap())] {
        command(&rival, &format!("sandbox create box --image {image}")).run().refused("it needs credentials");
    }
    assert_eq!(command(&rival, "image list --json").run().ok(), "[]\n");

    world.sh(&format!(
        "skopeo login --tls-verify=false --authfile login.json -u {user} -p '{password}' {SERVICES}:5000
                       mkdir docker; sed 's/{SERVICES}:5000/{REGISTRY}/' login.json >docker/config.json"
    ));
    command(&rival, &format!("sandbox create box --image {source}")).run().ok();
    assert_eq!(world.cached_images(), [2, 4]);
    assert_eq!(world.sh(&format!("grep -rlF '{password}' state/control log || true")), "");
}

#[test]
fn a_tenant_reaches_neither_the_hosts_disk_nor_a_private_address() {
    let world = World::for_images("");
    world.make_busybox_image();
    let mut mock = fixture("oci_registry.py");
    mock.arg(world.path("layout")).args([SERVICES, PRIVATE].map(|address| address.to_string()));
    let (mock, key) = (world.internet.serve(&mut mock, 5001), key_of(&world, "acme"));
    let add = |source: &str| -> Command { world.porthole(&format!("image add app {source}")) };
    let as_tenant = |source: &str| add(source).envs(key.clone()).run();

    as_tenant("oci:layout:busybox")
        .refused("an image on the host's disk takes an admin key that is not confined");
    let public = |repository: &str| format!("http://{SERVICES}:5001/{repository}:busybox");
    for source in [
        public("private-blobs"),
        public("private-tokens"),
        "private.test/a".into(),
        "machine.test/a".into(),
        "localhost:7070/a".into(),
    ] {
        as_tenant(&source).refused("is a private address");
    }
    // The mock prints each request at its private address, so the operator's is the first.
    add(&public("private-blobs")).run().ok();
    assert_eq!(mock.line_with("private"), "private: a blob, without credentials");
    as_tenant(&public("ordinary")).ok();
}

#[test]
fn a_pull_shows_its_progress() {
    let world = World::for_images("");
    world.make_busybox_image();
    let mut mock = fixture("oci_registry.py");
    mock.arg(world.path("layout")).args([SERVICES, PRIVATE].map(|address| address.to_string()));
    let mut mock = world.internet.serve(&mut mock, 5001);
    let mut terminal = Terminal::run(
        world
            .porthole(&format!("image add app http://{SERVICES}:5001/stalling:busybox"))
            .env("TERM", "xterm"),
    );
    terminal.expect("KiB of ");
    mock.type_line("go on");
    terminal.expect("app is sha256:");
}
