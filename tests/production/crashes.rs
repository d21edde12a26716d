//! SIGKILL of any role, or of all roles, at random moments.

use std::collections::BTreeSet;
use std::time::Duration;

use porthole_config::lifecycle::State;

use super::*;

const KILLS: u64 = 300;
const LONGEST_PAUSE_MILLIS: u64 = 150;
/// After this many kills the test lets each load complete a round, so that there are acknowledged writes to lose.
const KILLS_IN_A_ROW: u64 = 25;

#[test]
fn hundreds_of_kills_lose_nothing_and_leave_nothing() {
    let mut world = World::start();
    world.apply("[[allow]]\nhosts = ['api.example.test']");
    let attempts = format!(
        "for _ in $(seq 5000); do for url in api.example.test/allowed www.example.test/leak {PUBLIC}/leak {PUBLIC}:8080/leak
         do curl -s -m 2 -o /dev/null $url; done; sleep 0.2; done"
    );
    let first =
        world.create("prisoner", Driver::Process, "--policy test", &attempts).processes().into_iter().min();
    let vm = world.web_server(*VM, "");
    vm.sh("printf memory >/tmp/note; mkdir -p www; ln -s /tmp/note www/note").ok();
    let revoked = vm.preview("3000").token;
    world.cli("revoke web").ok();
    let Preview { origin, token, link, .. } = vm.preview("3000");
    world.end(Signal::KILL);

    let (world, mut acknowledged, mut rng) = (&world, Acknowledged::default(), [0, 1, 2].map(Rng::new));
    let (preview, [killers, churners, movers]) = (Preview { world, origin, token, link }, &mut rng);
    let start = || world.porthole("up --config porthole.toml").stderr(world.log_file()).in_background();
    let visit =
        |token: &str| preview.anonymous("/note").header(&format!("X-Porthole-Token: {token}")).0.run().stdout;
    let (mut up, mut forks) = (start(), 0);
    let loads: Vec<Box<dyn FnMut() + Send>> = vec![
        Box::new(|| acknowledged.churn(world, churners)),
        Box::new(|| {
            assert_ne!(visit(&revoked), "memory");
            let response = visit(&preview.token);
            assert!(!response.contains("token_") && !response.contains("not_found"), "{response}");
        }),
        Box::new(|| match movers.pick(&["pause", "resume", "pause", "resume", "hibernate", "fork"]) {
            "fork" => {
                forks += 1;
                world.cli(&format!("sandbox fork web child{forks}"));
                world.cli(&format!("sandbox delete child{forks}"));
            }
            action => drop(world.cli(&format!("sandbox {action} web"))),
        }),
    ];
    under_load(loads, |await_round| {
        let mut kills = 0;
        while kills < KILLS {
            std::thread::sleep(Duration::from_millis(killers.roll(LONGEST_PAUSE_MILLIS)));
            let everyone = killers.roll(10) == 0;
            let roles = if everyone { ROLES.to_vec() } else { vec![killers.pick(&ROLES)] };
            let victims = Vec::from_iter(roles.iter().flat_map(|role| processes_in(role, up.pid())));
            everyone.then(|| up.pid()).iter().chain(&victims).copied().for_each(kill_if_alive);
            if everyone {
                up.wait();
                up = start();
            }
            assert!(!up.has_ended(), "porthole up has given up");
            kills += u64::from(!victims.is_empty());
            if kills % KILLS_IN_A_ROW == 0 {
                world.cli("status --wait 120s").ok();
                await_round();
            }
        }
    });

    assert_eq!(preview.get("/note").ok(), "memory");
    assert!(world.sandbox("prisoner").processes().contains(&first.unwrap()));
    let requests = BTreeSet::from_iter(world.internet.requests());
    assert_eq!(Vec::from_iter(requests), ["GET /allowed"]);
    // A random kill seldom lands between creating a sandbox's folder and writing its record, so stage that case.
    let unborn = world.create("unborn", Driver::Process, "", "");
    unborn.act("stop");
    std::fs::remove_file(world.path("state/host/sandboxes").join(unborn.id()).join("record.json")).unwrap();
    let host = world.pid_of("host");
    signal(host, Signal::STOP);
    let _deletion = world.porthole("sandbox delete unborn").in_background();
    eventually("the store has deleted the sandbox", || world.cli("events unborn").ok().contains("deleted"));
    signal(host, Signal::KILL);
    world.cli("status --wait 120s").ok();
    acknowledged.assert_in_force(world);
    assert_store_matches_kernel(world);
}

fn assert_store_matches_kernel(world: &World) {
    let id_of = |item: &Value| item["id"].as_str().unwrap().to_owned();
    // An operation may still be running after its caller was killed.
    let mut listed = Value::Null;
    eventually("every sandbox has settled", || {
        listed = world.cli("sandbox list --json").json();
        let is_settled =
            |one: &Value| serde_json::from_value::<State>(one["state"].clone()).unwrap().is_settled();
        listed.as_array().unwrap().iter().all(is_settled)
    });
    let all = BTreeSet::from_iter(listed.as_array().unwrap().iter().map(id_of));
    let has_slot = |sandbox: &&Value| !["stopped", "failed"].contains(&sandbox["state"].as_str().unwrap());
    let with_slots = BTreeSet::from_iter(listed.as_array().unwrap().iter().filter(has_slot).map(id_of));
    let within = |folder: &str| {
        let files = std::fs::read_dir(world.path("state/host").join(folder)).into_iter().flatten();
        BTreeSet::from_iter(files.map(|file| file.unwrap().file_name().into_string().unwrap()))
    };
    eventually("what was half made is cleared away", || {
        within("sandboxes").is_subset(&all) && within("snapshots").is_empty()
    });
    assert_eq!(within("slots"), with_slots);
    for event in world.cli("events --json").ok().lines() {
        let id = serde_json::from_str::<Value>(event).unwrap()["sandbox_id"].as_str().unwrap().to_owned();
        assert_eq!(!kernel_resources_of(&id).is_empty(), with_slots.contains(&id), "{event}");
        assert_eq!(kernel_resources_of(&format!("{id}-scribe")), [""; 0]);
    }
}
