//! The examples in `clients/`, each on a client that is generated from the API's description.

use std::process::Command;

use crate::harness::*;

#[test]
fn the_python_example_runs_a_sandbox_lifecycle() {
    run_lifecycle_example("venv/bin/python", "python/day.py");
}

#[test]
fn the_typescript_example_runs_a_sandbox_lifecycle() {
    run_lifecycle_example("node/bin/node", "typescript/day.ts");
}

fn run_lifecycle_example(interpreter: &str, example: &str) {
    let clients = std::env::var("PORTHOLE_TEST_CLIENTS").expect("./dev test generates the clients");
    let world = World::with_edge("domain = 'preview.localhost'");
    let run = |key: &str| {
        Command::new(format!("{}/{interpreter}", tools()))
            .arg(format!("{clients}/{example}"))
            .arg(IMAGE.as_str())
            .env("PORTHOLE_URL", "http://127.0.0.1:7070")
            .env("PORTHOLE_API_KEY", key)
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .run()
    };
    run("wrong").refused("unauthorized: ");

    let output = run(world.read("state/control/api-key").trim()).ok();
    let boot = output.lines().find_map(|line| line.strip_prefix("its link serves: boot ")).expect(&output);
    assert_eq!(
        output.lines().collect::<Vec<_>>(),
        [
            "created day: running",
            "its file has 5 bytes: hello",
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
