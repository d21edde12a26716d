//! Clusters: several machines that share one PostgreSQL store.

mod approvals;
mod archive;
mod crashes;
mod failures;
mod log;
mod membership;
mod migration;
mod placement;
mod refresh_tokens;
mod reports;
mod resuming;
mod routing;
mod snapshots_and_images;
mod token_budgets;

use porthole_config::sandbox::Driver;
use porthole_netd::Namespace;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// Serves a counter. The counter is a shell variable, so a reboot of the VM resets it.
const SERVE_COUNT: &str = "mkdir -p www; echo 0 >www/index.html; httpd -p 127.0.0.1:3000 -h www
    while count=$((count + 1)); do echo $count >next; mv next www/index.html; sleep 0.2; done";

/// Sets the secret and applies the policy `test`, which injects the API key for `api.example.test`.
fn inject(cluster: &Cluster) {
    cluster.set_secret("example", API_KEY);
    cluster.apply(INJECT_API_KEY);
}

#[track_caller]
fn hello_on<'a>(cluster: &'a Cluster, host: &str, flags: &str) -> Sandbox<'a> {
    cluster.create(&format!("on-{host}"), Driver::Process, &format!("--host {host} {flags}"), SERVE_HELLO)
}

#[track_caller]
fn counter<'a>(cluster: &'a Cluster, flags: &str) -> Sandbox<'a> {
    cluster.create("counter", *VM, &format!("--memory 192MiB {flags}"), SERVE_COUNT)
}

#[track_caller]
fn count(preview: &Preview<'_>) -> u64 {
    preview.get("/").ok().trim().parse().unwrap()
}

/// Waits until the counter exceeds `least`, so that a reboot would show as a lower count.
fn count_beyond(preview: &Preview<'_>, least: u64) -> u64 {
    eventually("the counter has advanced", || count(preview) > least);
    count(preview)
}

/// Wraps `visit` as a load that runs in another machine's network namespace, against that machine's edge.
fn on_machine<'a>(edge: &'a Namespace, mut visit: impl FnMut() + Send + 'a) -> Box<dyn FnMut() + Send + 'a> {
    Box::new(move || {
        let visited = edge.enter(|| {
            visit();
            Ok(())
        });
        visited.unwrap()
    })
}

fn host_of(sandbox: &Sandbox<'_>) -> Value {
    sandbox.show()["host"].clone()
}
