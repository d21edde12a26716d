//! The examples in `clients/`, each on a client that is generated from the API's description.

use std::process::Command;

use crate::harness::*;

#[test]
fn python_runs_a_platforms_day() {
    runs_a_platforms_day("venv/bin/python", "python/day.py");
}

#[test]
fn typescript_runs_a_platforms_day() {
    runs_a_platforms_day("node/bin/node", "typescript/day.js");
}

fn runs_a_platforms_day(interpreter: &str, example: &str) {
    let clients = std::env::var("PORTHOLE_TEST_CLIENTS").expect("./dev test generates the clients");
    let world = World::with_edge("domain = 'preview.localhost'");
    let day = |key: &str| {
        Command::new(format!("{}/{interpreter}", tools()))
            .arg(format!("{clients}/{example}"))
            .arg(IMAGE.as_str())
            .env("PORTHOLE_URL", "http://127.0.0.1:7070")
            .env("PORTHOLE_API_KEY", key)
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .run()
    };
    day("wrong").refused("unauthorized: ");

    let said = day(world.read("state/control/api-key").trim()).ok();
    let boot = said.lines().find_map(|line| line.strip_prefix("its link serves: boot ")).expect(&said);
    assert_eq!(
        said.lines().collect::<Vec<_>>(),
        [
            "created day: running",
            format!("its link serves: boot {boot}").as_str(),
            "paused, wakes: 0",
            "running after a visit, wakes: 1",
            format!("its fork serves: boot {boot}").as_str(),
            "deleted day-fork",
            "deleted day",
        ]
    );
    assert_eq!(world.cli("sandbox list --json").json(), serde_json::json!([]));
}
