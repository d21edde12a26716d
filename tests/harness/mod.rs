//! Builds a small world for one test, and clears it away when it is dropped.

mod client;
mod cluster;
#[path = "../../src/demo/search.rs"]
mod inspect;
mod internet;
mod load;
mod minio;
mod pebble;
mod postgres;
mod process;
#[path = "../../src/demo/dns_server.rs"]
mod resolver;
mod sandbox;
mod stand_ins;
mod world;

use std::time::{Duration, Instant};

pub(crate) use self::client::*;
pub(crate) use self::cluster::*;
pub(crate) use self::inspect::Search;
pub(crate) use self::internet::*;
pub(crate) use self::load::*;
pub(crate) use self::minio::*;
pub(crate) use self::pebble::*;
pub(crate) use self::postgres::*;
pub(crate) use self::process::*;
pub(crate) use self::sandbox::*;
pub(crate) use self::stand_ins::*;
pub(crate) use self::world::*;

/// Far above what anything takes on a busy machine. It only keeps a broken test from hanging.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

/// Runs each of these functions of a driver as a test on both.
macro_rules! on_both_drivers {
    ($($test:ident),* $(,)?) => {
        mod process {
            $(#[test] fn $test() { super::$test(porthole_config::sandbox::Driver::Process) })*
        }
        mod qemu {
            $(#[test] fn $test() { super::$test(porthole_config::sandbox::Driver::Qemu) })*
        }
    };
}

pub(crate) use on_both_drivers;
