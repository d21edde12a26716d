//! Fuzzes the messages between roles: frames, their JSON payloads, and join tokens.

#![no_main]

use porthole_cluster::join;
use porthole_cluster::join::Decision;
use porthole_cluster::join::JoinRequest;
use porthole_runtime::channel;
use porthole_wire::host::{FromHost, ToHost};
use porthole_wire::watch::{EdgeChange, GatewayChange, HostChange, Report, StandbyChange, Update};
use serde::Serialize;
use serde::de::DeserializeOwned;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    channel::invariants::check(bytes);
    join::invariants::check(bytes);
    assert_round_trips::<JoinRequest>(bytes);
    assert_round_trips::<Decision>(bytes);
    assert_round_trips::<ToHost>(bytes);
    assert_round_trips::<FromHost>(bytes);
    assert_round_trips::<Report>(bytes);
    assert_round_trips::<Update<StandbyChange>>(bytes);
    assert_round_trips::<Update<EdgeChange>>(bytes);
    assert_round_trips::<Update<GatewayChange>>(bytes);
    assert_round_trips::<Update<HostChange>>(bytes);
});

/// A role may store or forward a message that it has parsed, so the message must survive a JSON round trip.
fn assert_round_trips<T: Serialize + DeserializeOwned>(json: &[u8]) {
    let Ok(message) = serde_json::from_slice::<T>(json) else { return };
    let written = serde_json::to_string(&message).expect("what was read can be written");
    let again: T = serde_json::from_str(&written).expect("what was written can be read");
    assert_eq!(serde_json::to_string(&again).ok(), Some(written));
}
