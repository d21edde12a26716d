//! What a platform that drives many sandboxes relies on.

use porthole_config::sandbox::Driver;
use serde_json::Value;

use crate::harness::*;

#[test]
fn a_list_is_filtered_and_paged_and_shows_a_write_at_once() {
    let world = World::start();
    for (name, team) in [("a", "blue"), ("b", "red"), ("c", "blue"), ("d", "blue")] {
        world.create(name, Driver::Process, &format!("--label team={team} --label kind=job"), "");
    }
    let pages = |query: &str| {
        let (mut next, mut pages) = (Some(format!("/v1/sandboxes?{query}")), Vec::new());
        while let Some(path) = next {
            let reply = world.api("GET", &path).send();
            next = reply.header("link").first().map(|link| link[1..link.find('>').unwrap()].into());
            pages.push(
                reply
                    .json()
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|sandbox| sandbox["name"].as_str().unwrap())
                    .collect::<String>(),
            );
        }
        pages
    };
    assert_eq!(pages("limit=2&label=team%3Dblue&label=kind%3Djob"), ["ac", "d"]);
    world.sandbox("b").set("--label team=blue");
    world.sandbox("c").act("pause");
    assert_eq!(pages("label=team%3Dblue&label=kind%3Djob&state=running"), ["abd"]);
    assert_eq!(pages("label=team%3Dblue&label=team%3Dred"), [""]);
    assert_eq!(world.api("GET", "/v1/sandboxes?limit=0").send().status, 400);
}

#[test]
fn a_repeated_create_makes_one_sandbox_and_later_commands_queue_behind_it() {
    let world = World::start();
    let create = || world.porthole(&format!("sandbox create vm --json --driver qemu --image {}", *IMAGE));
    let creates = [(); 3].map(|()| create().in_background());
    eventually("it is there", || world.cli("sandbox show vm").status == 0);
    let vm = world.sandbox("vm");
    vm.act("hibernate");
    for create in creates {
        create.line_with(&vm.id());
    }
    vm.set("--label changed=since");
    assert_eq!(create().run().json()["state"], "hibernated");
    world.cli("sandbox create vm").refused("there is already a sandbox named `vm`");
}

#[test]
fn events_can_be_followed_and_resumed_across_a_restart() {
    let world = World::start();
    let follower = world.porthole("events --follow --json").in_background();
    let web = world.web_server(Driver::Process, "");
    let seen: Value = serde_json::from_str(&follower.line_with("\"running\"")).unwrap();
    world.kill("control");
    world.kill("host");
    web.act("pause");
    web.preview("3000").get("/").ok();
    ["quarantine", "release", "stop", "delete"].into_iter().for_each(|action| web.act(action));

    let rest = world.cli(&format!("events --after {}", seen["id"])).ok();
    let rest: Vec<_> = rest.lines().map(|line| line.split("  ").nth(3).unwrap()).collect();
    assert_eq!(rest, ["paused", "running", "quarantined", "released", "stopped", "deleted"]);
    assert_eq!(world.api("GET", "/v1/events?after=1000").send().status, 410);
}

#[test]
fn a_create_interrupted_by_a_crash_leaves_nothing() {
    let world = World::start();
    std::fs::create_dir(world.path("mute")).unwrap();
    // This image has no disk driver module, so its boot hangs and the sandbox stays in `starting`.
    shell(&format!("ln -s {0}/kernel {0}/root.img {1}", *IMAGE, world.path("mute").display())).ok();
    let _create = world.porthole("sandbox create vm --driver qemu --image mute").in_background();
    eventually("it is starting", || world.cli("sandbox show vm --json").stdout.contains("starting"));
    world.kill("control");
    assert_eq!(world.cli("sandbox list --json").json(), serde_json::json!([]));
    eventually("its files are gone", || {
        std::fs::read_dir(world.path("state/host/sandboxes")).unwrap().count() == 0
    });
}
