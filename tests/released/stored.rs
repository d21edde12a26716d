//! All data that release 0.1.0 stored can be read. `write_fixtures.rs` creates the fixtures.

use super::*;

/// Serialises these tests. The fixtures' sandbox ids are fixed, and cgroups are named after the ids.
fn lock_fixtures() -> fs::File {
    let lock = fs::File::create(std::env::temp_dir().join("porthole-test-released.lock")).unwrap();
    lock.lock().unwrap();
    lock
}

/// Extracts `parts` of the fixtures. Returns the recorded API responses, preview token and placeholder.
fn unpack(world: &World, parts: &str) -> Value {
    let fixtures = format!("{FIXTURES}/released/0.1.0.tar.gz");
    shell(&format!("tar --numeric-owner -xpf '{fixtures}' -C {:?} notes.json {parts}", world.path(""))).ok();
    serde_json::from_str(&world.read("notes.json")).unwrap()
}

/// Asserts that `present` contains all of `released`. New fields and different policy warnings are allowed.
#[track_caller]
fn assert_has_all_of(present: &Value, released: &Value, place: &str) {
    match (present, released) {
        (Value::Object(_), Value::Object(fields)) => fields
            .iter()
            .filter(|(name, _)| *name != "warnings")
            .for_each(|(name, field)| assert_has_all_of(&present[name], field, &format!("{place}.{name}"))),
        (Value::Array(present), Value::Array(items)) if present.len() == items.len() => {
            present.iter().zip(items).for_each(|(present, item)| assert_has_all_of(present, item, place))
        }
        _ => assert_eq!(present, released, "{place}"),
    }
}

fn assert_responses_as_released(world: &World, notes: &Value, but_for: &[&str]) {
    let parse =
        |response: &str| Vec::from_iter(response.lines().map(|line| serde_json::from_str(line).unwrap()));
    for (list, released) in notes["answers"].as_object().unwrap() {
        let present = world.api("GET", &format!("/v1/{list}")).send().ok();
        let [present, mut released] = [&present, released.as_str().unwrap()].map(parse).map(Value::Array);
        for item in released[0].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
            item.retain(|name, _| !but_for.contains(&name.as_str()));
        }
        if !but_for.contains(&list.as_str()) {
            assert_has_all_of(&present, &released, list);
        }
    }
}

fn released_link<'a>(world: &'a World, notes: &Value) -> Preview<'a> {
    let [origin, token] = ["origin", "token"].map(|name| notes[name].as_str().unwrap().to_owned());
    Preview { world, origin, token, link: String::new() }
}

fn assert_sandboxes_work(world: &World, notes: &Value) {
    assert_eq!(released_link(world, notes).get("/").ok(), "hello");
    let web = world.sandbox("web");
    assert_eq!(web.sh("printf %s $API_KEY").ok(), notes["placeholder"].as_str().unwrap());
    assert_gets_key(&web);
    for (name, _) in OUTDATED_POLICIES {
        let call = format!("exec {name} -- /usr/bin/curl -sS -m 100 http://www.example.test/respond");
        assert_eq!(world.cli(&call).ok(), "as asked", "{name}");
    }
    let log = world.read("log");
    assert!(["ERROR", "cannot read", "cannot adopt"].iter().all(|failure| !log.contains(failure)));
}

#[test]
fn the_store_the_log_and_the_host_records_are_read_intact() {
    let (_lock, mut world) = (lock_fixtures(), World::on_sqlite());
    let notes = unpack(&world, "state");
    world.up();
    // Skip what must differ: shipped plugins come with the binary, and a slot's path depends on the state folder.
    assert_responses_as_released(&world, &notes, &["plugins", "slot"]);
    assert_sandboxes_work(&world, &notes);
    assert_eq!(world.sandbox("web").sh("cat note; echo $GREETING").ok(), "kept\nhi\n");
    world.sandbox("stopped-vm").act("delete");
}

#[test]
fn a_backup_restores_where_the_installation_is_lost() {
    let (_lock, mut world) = (lock_fixtures(), World::on_sqlite());
    let notes = unpack(&world, "backup");
    world.cli("restore backup").ok();
    world.up();
    // A backup has neither the log nor the hosts' records, and a restore creates a new first API key.
    let lost =
        ["plugins", "slot", "created_at", "log", "usage", "bytes_in", "bytes_out", "state", "cause", "wakes"];
    assert_responses_as_released(&world, &notes, &lost);
    assert_sandboxes_work(&world, &notes);
}

#[test]
fn the_root_serves_every_name_until_it_is_replaced_and_no_restore_brings_it_back() {
    let (_lock, mut world) = (lock_fixtures(), World::on_sqlite());
    let notes = unpack(&world, "state backup");
    world.configure("[api]\nlisten = '0.0.0.0:7070'");
    world.up();
    let released: Value = serde_json::from_str(notes["answers"]["ca"].as_str().unwrap()).unwrap();
    assert_eq!(world.read("root.pem"), released["pem"].as_str().unwrap());
    assert_contains(&world.cli("ca").stderr, "`porthole ca rotate`");
    let preview = released_link(&world, &notes).origin;
    // The custom domain appears only in SNI, not in `Host`, so that no sandbox wakes.
    let mut requests = [preview.as_str(), "https://localhost:7070/readyz", "https://shop.customer.test:8443"]
        .map(|url| world.curl(url).header("Host: nobody.preview.test"));
    let mut verified = || requests.each_mut().map(|request| request.0.run().status == 0);
    assert_eq!(verified(), [true; 3]);

    let new = world.cli("ca rotate").ok();
    world.cli("restore backup").ok();
    assert_eq!(verified(), [false; 3]);
    world.write("root.pem", &new);
    assert_eq!(verified(), [true, true, false]);
    world.write("root.pem", &(new + &world.cli("ca --domain shop.customer.test").ok()));
    assert_eq!(verified(), [true; 3]);
}
