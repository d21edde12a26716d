//! Sleeping and waking.

mod activity;
mod hibernation;
mod streams;
mod timers;
mod writes;

use porthole_config::sandbox::Driver;

use crate::harness::*;

const ALLOW: &str = "[[allow]]\nhosts = ['www.example.test']\nports = [80, 443, 2222]\n";

/// Makes the mock internet respond to one waiting `/slow` request, or send one event on `/events`.
fn release_upstream() {
    shell(&format!("curl -sS http://{PUBLIC}/release")).ok();
}
