//! What one role sends another: frames, the JSON in them, and join tokens.

#![no_main]

use porthole_cluster::join;
use porthole_cluster::join::Application;
use porthole_cluster::join::Decision;
use porthole_runtime::channel;
use porthole_wire::host::{FromHost, ToHost};
use porthole_wire::watch::{EdgeChange, GatewayChange, HostChange, Report, StandbyChange, Update};
use serde::Serialize;
use serde::de::DeserializeOwned;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    channel::invariants::check(bytes);
    join::invariants::check(bytes);
    reads_back::<Application>(bytes);
    reads_back::<Decision>(bytes);
    reads_back::<ToHost>(bytes);
    reads_back::<FromHost>(bytes);
    reads_back::<Report>(bytes);
    reads_back::<Update<StandbyChange>>(bytes);
    reads_back::<Update<EdgeChange>>(bytes);
    reads_back::<Update<GatewayChange>>(bytes);
    reads_back::<Update<HostChange>>(bytes);
});

/// What a role has taken in it may store or pass on, and the next reader must not choke on that.
fn reads_back<T: Serialize + DeserializeOwned>(json: &[u8]) {
    let Ok(message) = serde_json::from_slice::<T>(json) else { return };
    let written = serde_json::to_string(&message).expect("what was read can be written");
    let again: T = serde_json::from_str(&written).expect("what was written can be read");
    assert_eq!(serde_json::to_string(&again).ok(), Some(written));
}
