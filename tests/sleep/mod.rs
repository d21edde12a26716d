//! Sleeping and waking.

mod hibernation;
mod in_use;
mod streams;
mod timers;
mod writes;

use porthole_config::sandbox::Driver;

use crate::harness::*;

const ALLOW: &str = "[[allow]]\nhosts = ['www.example.test']\nports = [80, 443, 2222]\n";

/// Lets the internet's hosts answer one request for `/slow`, or send one of `/events`.
fn release_upstream() {
    shell(&format!("curl -sS http://{PUBLIC}/release")).ok();
}
