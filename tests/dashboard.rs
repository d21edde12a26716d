//! The dashboard in Chromium. The scenario is tests/browser/dashboard.test.js.

use std::process::Command;

use porthole_config::sandbox::Driver;
use rustix::process::Signal;

use crate::harness::{Run, World};

/// Copies the store's only sandbox to 9,999 cold sandboxes, `stored1` onwards. The API would have to start each
/// sandbox.
const COPY_AS_COLD: &str = r#"
import sqlite3, sys
own = {"id": "substr(id, 1, length(id) - 7) || format('%07d', n)", "name": "name || n", "is_shelved": "1"}
own["label"] = "name || n || substr(label, length(name) + 1)"
with sqlite3.connect(sys.argv[1]) as store:
    columns = [own.get(column, column) for _, column, *_ in store.execute("PRAGMA table_info(sandboxes)")]
    numbers = "WITH RECURSIVE numbers (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM numbers WHERE n < 9999)"
    store.execute(f"INSERT INTO sandboxes {numbers} SELECT {', '.join(columns)} FROM sandboxes, numbers")
store.close()
"#;

#[test]
fn the_dashboard_works_among_ten_thousand_sandboxes() {
    let mut world = World::with_edge("domain = 'preview.localhost'");
    world.create("stored", Driver::Process, "", "").act("stop");
    world.end(Signal::TERM);
    let store = world.path("state/control/porthole.db");
    Command::new("/usr/bin/python3").args(["-c", COPY_AS_COLD]).arg(store).run().ok();
    world.up();

    world.browser_test("dashboard").run().ok();
}
