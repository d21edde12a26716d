//! Tests of the limits on a plugin's time, memory and fetches.

use super::wat::{EATS_MEMORY, LOOPS, TRAPS, component};
use super::*;

async fn run(plugin: Plugin) -> Result<(), Error> {
    Invocation::new(plugin, grant("", &[])).on_request(request("GET /", &[], "")).await.map(drop)
}

#[tokio::test]
async fn a_looping_plugin_is_stopped_and_blocks_no_other_plugin() {
    let [looping, working] = [LOOPS, ""].map(|body| load(&component(body)).unwrap());
    let mut looping = std::pin::pin!(run(looping));
    tokio::select! {
        biased;
        outcome = &mut looping => panic!("the loop kept the thread: {outcome:?}"),
        outcome = run(working) => assert_eq!(outcome, Ok(())),
    }
    assert_eq!(looping.await, Err(Error::TooSlow));
}

#[tokio::test]
async fn a_crashing_or_invalid_plugin_fails_closed() {
    for body in [TRAPS, EATS_MEMORY] {
        assert!(matches!(run(load(&component(body)).unwrap()).await, Err(Error::Crashed(_))));
    }
    let wasi = "(component (import \"wasi:cli/exit@0.2.0\" (instance (export \"exit\" (func)))))";
    for wasm in [b"not wasm".into(), ::wat::parse_str("(module)").unwrap(), ::wat::parse_str(wasi).unwrap()] {
        assert!(matches!(load(&wasm), Err(Error::Invalid(_))));
    }
}

#[test]
fn a_plugin_fetches_only_what_is_listed_and_only_with_tls() {
    let grant = grant("fetch = ['id.test']", &[]);
    let may = [
        "https://ID.test:8443/",
        "http://id.test/",
        "https://api.test/",
        "https://id.test@evil.test/",
        "https://1.1.1.1/",
    ];
    assert_eq!(may.map(|url| grant.may_fetch(&url.parse().unwrap())), [true, false, false, false, false]);
}
