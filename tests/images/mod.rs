//! OCI images: where they come from, how they run, and when they go.

mod debian;
mod registries;
mod running;
mod sources;

use porthole_config::sandbox::Driver;

use crate::harness::*;

/// `rest` follows the image in `sandbox create`.
#[track_caller]
fn create<'a>(world: &'a World, name: &str, driver: Driver, image: &str, rest: &str) -> Sandbox<'a> {
    world.cli(&format!("sandbox create {name} --driver {driver} --image {image} {rest}")).ok();
    world.sandbox(name)
}
