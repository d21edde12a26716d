//! Tenants' quotas.

use std::thread;

use porthole_config::sandbox::Driver;
use serde_json::{Value, json};

use crate::harness::*;

fn usage(world: &World, tenant: &str) -> Value {
    let all = world.cli("tenants --json").json();
    all.as_array().unwrap().iter().find(|usage| usage["name"] == tenant).unwrap().clone()
}

#[test]
fn racing_creations_fill_a_quota_exactly_with_either_store() {
    for new in [World::on_sqlite, World::on_postgres] {
        let mut world = new();
        world.up();
        world.cli("tenant set acme --sandboxes 3").ok();
        let key = ApiKey::new(&world, "theirs --role admin --for-tenant acme");
        let mut creations =
            Vec::from_iter((0..12).map(|n| key.porthole(&format!("sandbox create s{n} --driver external"))));
        let outcomes = thread::scope(|scope| {
            let running = Vec::from_iter(creations.iter_mut().map(|create| scope.spawn(|| create.run())));
            Vec::from_iter(running.into_iter().map(|create| create.join().unwrap()))
        });
        let (created, refused): (Vec<_>, Vec<_>) =
            outcomes.into_iter().partition(|outcome| outcome.status == 0);
        assert_eq!(created.len(), 3);
        refused.into_iter().for_each(|outcome| outcome.refused("quota of sandboxes is 3"));

        let past = key.send("POST", "/v1/sandboxes", r#"{"name": "more", "driver": "external"}"#);
        assert_eq!((past.status, past.body.contains("quota_exceeded")), (403, true));
        key.cli("tenant set acme --sandboxes 4").refused("not confined");
        world.create("unlimited", Driver::External, "", "");
        let first = key.cli("sandbox list --json").json()[0]["name"].as_str().unwrap().to_owned();
        key.cli(&format!("sandbox delete {first}")).ok();
        key.cli("sandbox create more --driver external").ok();
        assert_contains(&key.cli("tenants").ok(), "3/3");
        world.cli("tenant set acme --sandboxes none").ok();
        key.cli("sandbox create fourth --driver external").ok();
    }
}

#[test]
fn memory_and_disk_count_from_creation_to_deletion() {
    let world = World::start();
    let first = world.create("first", Driver::Process, "--memory 512MiB --disk 1GiB", "");
    world.cli("tenant set default --memory 1GiB --disk 3GiB").ok();
    first.act("stop");
    world.cli("sandbox create big --disk 1GiB").refused("quota of memory is 1GiB, and 4GiB more");
    world.cli("sandbox create big --memory 64MiB").refused("quota of disk is 3GiB");
    world.cli("sandbox create broken --memory 64MiB --disk 1GiB -- /missing").refused("/missing");
    world.create("second", Driver::Process, "--memory 512MiB --disk 1GiB", "");
    world.cli("sandbox set first --memory 513MiB").refused("quota of memory");
    first.set("--disk 2GiB");

    world.cli("tenant set default --memory 256MiB").ok();
    world.cli("sandbox set first --memory 32MiB").refused("cannot shrink");
    world.cli("sandbox delete second").ok();
    world.kill("control");
    let usage = usage(&world, "default");
    assert_eq!(usage["allocation"], json!({ "sandboxes": 1, "memory": 512 << 20, "disk": 2_u64 << 30 }));
    assert_eq!([&usage["quota"]["memory"], &usage["quota"]["disk"]], ["256MiB", "3GiB"]);
}

#[test]
fn images_snapshots_and_forks_count() {
    let world = World::for_images("");
    world.cli("tenant set default --images 1 --snapshots 1 --sandboxes 2").ok();
    world.make_busybox_image();
    world.cli("image add one oci:layout:busybox").ok();
    world.cli("image add two oci:layout:busybox").refused("quota of images is 1");
    world.cli("image add one oci:layout:busybox").ok();

    world.create("vm", *VM, "", "");
    let snapshot = |name| {
        world.api("POST", "/v1/snapshots").data(&json!({ "name": name, "sandbox": "vm" }).to_string()).send()
    };
    assert_eq!([snapshot("one").status, snapshot("two").status], [201, 403]);
    let fork = |names: Value| {
        world.api("POST", "/v1/sandboxes/vm/forks").data(&json!({ "names": names }).to_string()).send()
    };
    assert_eq!([fork(json!(["a", "b"])).status, fork(json!(["a"])).status], [403, 201]);
    world.cli("tenant set default --disk 20GiB").ok();
    world.cli("sandbox set vm --disk 1GiB").refused("cannot shrink");
    let usage = usage(&world, "default");
    assert!(has_fields(&usage, &json!({ "sandboxes": 2, "images": 1, "snapshots": 1 })), "{usage}");
    assert_eq!(usage["allocation"]["sandboxes"], 2);
}

#[test]
fn a_rate_limits_one_tenant_but_never_its_revocations() {
    let world = World::start();
    let [limited, other] =
        ["a", "b"].map(|tenant| ApiKey::new(&world, &format!("admin --role admin --for-tenant {tenant}")));
    let spares = Vec::from_iter(
        (0..5).map(|n| ApiKey::new(&world, &format!("spare{n} --role read-only --for-tenant a"))),
    );
    world.cli("tenant set a --calls-per-second 1").ok();
    for (n, spare) in spares.iter().enumerate() {
        eventually("a call is refused", || limited.call("GET", "/v1/key").status == 429);
        assert_eq!(other.call("GET", "/v1/key").status, 200);
        assert_eq!(limited.call("DELETE", &format!("/v1/keys/spare{n}")).status, 200);
        assert_eq!(spare.call("GET", "/v1/key").status, 401);
    }
    eventually("a call passes again", || limited.call("GET", "/v1/key").status == 200);
}

#[test]
fn a_restore_keeps_the_quota_of_a_tenant_that_is_newer_than_the_backup() {
    let world = World::start();
    world.cli("recovery-key new").ok();
    world.cli("backup saved").ok();
    world.cli("tenant set acme --sandboxes 0").ok();
    let key = ApiKey::new(&world, "theirs --role sandboxes --for-tenant acme");
    world.cli("restore saved").ok();
    key.cli("sandbox create one --driver external").refused("quota of sandboxes is 0");
}
