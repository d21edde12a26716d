//! Deleting a tenant, and proving its control of a domain.

use super::*;

#[test]
fn a_deleted_tenant_leaves_nothing_to_its_namesake_with_either_store() {
    for new in [World::on_sqlite, World::on_postgres] {
        let mut world = new();
        world.up();
        let [acme, rival] = ["acme", "rival"]
            .map(|name| ApiKey::new(&world, &format!("own --role admin --for-tenant {name}")));
        world.make_busybox_image();
        for key in [&acme, &rival] {
            key.cli("secret set example").ok();
            key.apply("agent", INJECTING).ok();
            key.cli("sandbox create box --policy agent").ok();
            assert_eq!(key.cli("exec box -- curl -sS https://api.example.test/key").ok(), "accepted");
        }
        acme.cli(&format!("plugin add {}/plugins/dist/api-key.wasm", env!("CARGO_MANIFEST_DIR"))).ok();
        world.cli("image add tools oci:layout:busybox --tenant acme").ok();
        let id = acme.cli("sandbox show box --json").json()["id"].as_str().unwrap().to_owned();

        acme.cli("tenant delete acme").refused("not confined");
        world.cli("tenant delete default").refused("cannot be deleted");
        world.cli("tenant delete nobody").refused("there is no tenant");
        world.cli("policy ceiling agent --tenant acme").ok();
        world.cli("tenant delete acme").refused("is the ceiling");
        world.api("PUT", "/v1/ceiling").data(r#"{"policy": null}"#).send().ok();
        acme.cli("sandbox quarantine box").ok();
        world.cli("tenant delete acme").refused("is in quarantine");
        acme.cli("sandbox release box").ok();
        world.cli("backup before --without-master-key").ok();
        world.cli("tenant delete acme").ok();

        assert_eq!(acme.call("GET", "/v1/sandboxes").status, 401);
        assert_eq!(names(&world.cli("tenants --json").json()), ["default", "rival"]);
        assert!(
            kernel_resources_of(&id).is_empty() && !world.path("state/host/sandboxes").join(&id).exists()
        );
        eventually("its image has left the host", || world.cached_images() == [0, 0]);
        assert_contains(&world.cli("audit --json").ok(), "in the deleted tenant acme");
        assert_eq!(rival.cli("exec box -- curl -sS https://api.example.test/key").ok(), "accepted");
        assert_contains(&rival.cli("log").ok(), "api.example.test");

        let namesake = ApiKey::new(&world, "own --role admin --for-tenant acme");
        for path in
            ["sandboxes", "policies", "secrets", "usage", "log", "events", "snapshots", "images", "audit"]
        {
            assert_eq!(
                namesake.call("GET", &format!("/v1/{path}")).ok().trim_matches(['[', ']']),
                "",
                "{path}"
            );
        }
        assert!(
            namesake
                .cli("plugin list --json")
                .json()
                .as_array()
                .unwrap()
                .iter()
                .all(|plugin| plugin["added_at"].is_null())
        );
        namesake.cli("sandbox create box --policy agent").refused("there is no policy");
        namesake.cli("sandbox create box").ok();
        if world.postgres.is_none() {
            world.cli("restore before --delete-newer").refused("another has its name");
            world.cli("tenant delete acme").ok();
            world.cli("restore before").ok();
            assert_contains(&world.cli("secret list --tenant acme").ok(), "example");
            assert_eq!([&acme, &namesake].map(|key| key.call("GET", "/v1/secrets").status), [401; 2]);
        }
    }
}

#[test]
fn a_tenant_adds_a_domain_only_with_its_own_record_in_dns() {
    let world = World::start();
    let [acme, rival] = ["acme", "rival"].map(|name| {
        let key = ApiKey::new(&world, &format!("own --role admin --for-tenant {name}"));
        key.cli("sandbox create web --driver external").ok();
        key
    });
    let add = |domain: &str| format!("port web 80 --domain {domain}");
    let proof = acme.call("GET", "/v1/domains/proven.customer.test/proof").json();
    let (name, value) = (proof["name"].as_str().unwrap(), proof["value"].as_str().unwrap());
    acme.cli(&add("proven.customer.test")).refused(&format!("{name} TXT \"{value}\""));
    world.cli(&format!("{} --tenant acme", add("proven.customer.test"))).refused("prove that");
    let refused =
        acme.send("PATCH", "/v1/sandboxes/web/ports/80", r#"{"add_domains": ["proven.customer.test"]}"#);
    assert_eq!((refused.status, refused.body.contains("domain_unproven")), (403, true));

    publish_txt(name, "another record");
    acme.cli(&add("proven.customer.test")).refused("has another value");
    publish_txt(name, &format!("\"{}\"", value.to_uppercase()));
    rival.cli(&add("proven.customer.test")).refused("prove that the tenant `rival`");
    acme.cli(&format!("{} --domain beside.customer.test", add("proven.customer.test")))
        .refused("controls beside");
    assert!(!acme.cli("port web 80 --json").ok().contains("customer.test"));
    acme.cli(&format!("{} --domain below.proven.customer.test", add("proven.customer.test"))).ok();
    assert_contains(&acme.cli("port web 80 --json").ok(), "below.proven.customer.test");
}

#[test]
fn a_tenants_last_log_entries_are_exported_before_they_are_deleted() {
    let world = World::with_edge("[telemetry]\negress_log = 'http://127.0.0.1:4318/v1/logs'");
    let acme = ApiKey::new(&world, "own --role admin --for-tenant acme");
    acme.cli("sandbox create box").ok();
    acme.cli("exec box -- curl -s http://last.example.test/");
    let mut deletion = world.porthole("tenant delete acme").in_background();
    eventually("its sandbox is deleted", || {
        world.cli("sandbox list --tenant acme --json").stdout.trim() == "[]"
    });
    world.cli("key create early --role admin --for-tenant acme").refused("is being deleted");
    world.cli("tenant set acme --sandboxes 1").refused("is being deleted");
    assert_contains(&world.cli("tenants").ok(), "acme (deleting)");
    assert!(!world.api("GET", "/metrics").send().ok().contains("porthole_log_unexported_entries 0"));
    let receiver = venv_python().arg(format!("{FIXTURES}/collector.py")).in_background();
    assert_contains(&receiver.line_with("last.example.test"), "acme");
    assert_eq!(deletion.wait(), Some(0));
    assert_contains(&world.api("GET", "/metrics").send().ok(), "porthole_log_unexported_entries 0");
}
