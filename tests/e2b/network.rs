//! The operator assigns the policy, and a caller's network options can only narrow it.

use serde_json::{Value, json};

use super::{Created, call};
use crate::harness::*;

#[test]
fn network_options_only_narrow_the_assigned_policy() {
    let world = World::with_edge("[e2b.keys]\nagent = 'test'");
    world.apply("[[allow]]\nhosts = ['api.example.test', 'docs.example.test', 'unasked.example.test']");
    let [key, other_key] =
        ["agent", "other"].map(|name| ApiKey::new(&world, &format!("{name} --role sandboxes")).1);
    let reached = |sandbox: &Created<'_>| {
        ["api", "docs", "more"].map(|host| {
            sandbox.in_porthole().curl(&format!("https://{host}.example.test/")).stdout.ends_with(" 200")
        })
    };
    let namesake = ApiKey::new(&world, "agent --role sandboxes --tenant b").1;
    Created::new(&world, &namesake, json!({}));
    let everything = json!({ "network": { "allowOut": ["0.0.0.0/0"] }, "allow_internet_access": true });
    assert_eq!(reached(&Created::new(&world, &other_key, everything.clone())), [false; 3]);
    assert_eq!(reached(&Created::new(&world, &key, everything)), [true, true, false]);

    let nested = json!({ "network": { "allow_internet_access": false }, "allow_internet_access": true });
    assert_eq!(reached(&Created::new(&world, &key, nested)), [false; 3]);
    let sandbox = Created::new(&world, &key, json!({ "allow_internet_access": false }));
    assert_eq!(reached(&sandbox), [false; 3]);
    assert_ne!(sandbox.in_porthole().curl("https://unasked.example.test/").status, 0);
    assert!(!world.internet.resolver.was_asked_for("unasked.example.test"));
    world.wait_for_log_entry(json!({ "host": "docs.example.test", "cause": "restriction" }));

    let update =
        |options: Value| call(&world, &key, "PUT", &format!("{}/network", sandbox.path()), options).status;
    for (options, expected) in [
        (
            json!({ "denyOut": ["0.0.0.0/0"], "allowOut": ["api.example.test", "more.example.test"] }),
            [true, false, false],
        ),
        (json!({ "denyOut": ["203.0.113.0/24"] }), [false; 3]),
        (json!({ "denyOut": ["203.0.113.0/24"], "allowOut": [PUBLIC] }), [true, true, false]),
        (json!({ "denyOut": ["::/0"] }), [true, true, false]),
        (json!({}), [true, true, false]),
    ] {
        assert_eq!((update(options.clone()), reached(&sandbox)), (204, expected), "{options}");
    }
    for bad in [
        json!({ "denyOut": ["a.test"] }),
        json!({ "allowOut": ["a.test"] }),
        json!({ "denyAll": true }),
        json!({ "allowPublicTraffic": false }),
    ] {
        assert_eq!(update(bad), 400);
    }
}
