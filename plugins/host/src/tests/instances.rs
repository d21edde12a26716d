//! Tests of when a plugin's instance serves a second call.

use super::wat::component;
use super::*;

/// Traps if an earlier call has run in its instance.
const TRAPS_IF_REUSED: &str = "(if (global.get $calls) (then unreachable)) (global.set $calls (i32.const 1))";

#[tokio::test]
async fn a_kept_instance_serves_only_its_own_sandbox_and_injection() {
    let plugin = load(&component(&format!("(call $keep) {TRAPS_IF_REUSED}"))).unwrap();
    let [own, other] = [(); 2].map(|()| grant("", &[]));
    assert!(!is_reused(&plugin, &own, &own).await);
    assert!(!is_reused(&plugin, &other, &own).await);
    assert!(!is_reused(&plugin, &own, &other).await);
    assert!(is_reused(&plugin, &own, &own).await);
    assert!(!is_reused(&plugin, &own, &own).await, "an instance that has trapped is dropped");
}

#[tokio::test]
async fn an_instance_is_dropped_unless_it_asks_to_be_kept_and_is_small() {
    for start in ["", "(call $keep) (drop (memory.grow (i32.const 32)))"] {
        let (plugin, own) =
            (load(&component(&format!("{start} {TRAPS_IF_REUSED}"))).unwrap(), grant("", &[]));
        assert!(!is_reused(&plugin, &own, &own).await && !is_reused(&plugin, &own, &own).await, "{start}");
    }
}

async fn is_reused(plugin: &Plugin, sandbox: &Grant, injection: &Grant) -> bool {
    let grant =
        Grant { share: Arc::clone(&sandbox.share), memory: Arc::clone(&injection.memory), ..grant("", &[]) };
    Invocation::new(plugin.clone(), grant).on_request(request("GET /", &[], "")).await.is_err()
}
