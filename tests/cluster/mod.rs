//! Many machines on one PostgreSQL.

mod archive;
mod failures;
mod membership;
mod moves;
mod placement;
mod reports;
mod rotation;
mod routing;

use porthole_config::sandbox::Driver;
use porthole_netd::Namespace;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const INJECTING: &str = "[[allow]]\nhosts = ['api.example.test']
    [[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }\nenv = 'API_KEY'
    config = { header = 'authorization', prefix = 'Bearer ' }";

const SERVE_HELLO: &str =
    "mkdir -p www; printf hello >www/index.html; exec busybox httpd -f -p 127.0.0.1:3000 -h www";

/// The count lives in a shell's variable, and starts again with the VM.
const SERVE_COUNT: &str = "mkdir -p www; echo 0 >www/index.html; httpd -p 127.0.0.1:3000 -h www
    while count=$((count + 1)); do echo $count >next; mv next www/index.html; sleep 0.2; done";

/// The policy `test` gives calls of `api.example.test` the key.
fn inject(cluster: &Cluster) {
    cluster.set_secret("example", API_KEY);
    cluster.apply(INJECTING);
}

#[track_caller]
fn hello_on<'a>(cluster: &'a Cluster, host: &str, flags: &str) -> Sandbox<'a> {
    cluster.create(&format!("on-{host}"), Driver::Process, &format!("--host {host} {flags}"), SERVE_HELLO)
}

#[track_caller]
fn counter<'a>(cluster: &'a Cluster, flags: &str) -> Sandbox<'a> {
    cluster.create("counter", Driver::Qemu, &format!("--memory 192MiB {flags}"), SERVE_COUNT)
}

#[track_caller]
fn count(preview: &Preview<'_>) -> u64 {
    preview.get("/").ok().trim().parse().unwrap()
}

/// So that a VM which has started again would be found out.
fn count_beyond(preview: &Preview<'_>, least: u64) -> u64 {
    eventually("it has counted on", || count(preview) > least);
    count(preview)
}

/// With the guest's own placeholder and trust root.
#[track_caller]
fn assert_gets_key(sandbox: &Sandbox<'_>) {
    assert_eq!(
        sandbox.curl("-H \"Authorization: Bearer $API_KEY\" https://api.example.test/key").ok(),
        "accepted 200"
    );
}

/// A load that visits the edge on another machine.
fn at<'a>(edge: &'a Namespace, mut visit: impl FnMut() + Send + 'a) -> Box<dyn FnMut() + Send + 'a> {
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
