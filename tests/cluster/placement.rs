//! Placement of new sandboxes on hosts.

use super::*;

#[test]
fn placement_follows_free_memory_labels_or_an_explicit_host() {
    let cluster = Cluster::start_with("control", "");
    cluster.cli("sandbox create early").refused("no host can take the sandbox");
    let _hosts =
        [("small", "1GiB", ""), ("large", "3GiB", "--label gpu=yes")].map(|(name, memory, labels)| {
            let host = cluster.machine(name, "host");
            host.configure("[host]", &format!("[host]\nmemory = '{memory}'"));
            cluster.admit(&host, labels);
            host
        });
    let place = |name: &str, flags: &str| host_of(&cluster.create(name, Driver::Process, flags, ""));
    let spread = ["s1", "s2", "s3", "s4"].map(|name| place(name, "--memory 300MiB"));
    assert_eq!(spread.iter().filter(|host| *host == "large").count(), 3, "{spread:?}");
    assert_eq!(place("big", "--memory 1GiB"), "large");
    assert_eq!(place("labelled", "--host-label gpu=yes"), "large");
    assert_eq!(place("named", "--host small"), "small");
    for (flags, reason) in [
        ("--memory 4GiB", "has too little memory free (2)"),
        ("--host small --memory 1GiB", "`small` has too little memory free"),
        ("--host-label gpu=no", "lacks a label"),
        ("--host first", "runs no sandboxes"),
        ("--host nobody", "nobody"),
    ] {
        cluster.cli(&format!("sandbox create refused {flags}")).refused(reason);
    }

    cluster.cli("host set small --label gpu=no").ok();
    assert_eq!(place("relabelled", "--host-label gpu=no"), "small");
    cluster.cli("host drain first").refused("runs no sandboxes");
    let drained = cluster.cli("host drain small");
    assert_contains(&drained.stdout, "is a process, which cannot leave its host");
    drained.refused("small still has sandboxes");
    cluster.cli("sandbox create refused --host small").refused("is draining");
    cluster.cli("host resume small").ok();
    assert_eq!(place("again", "--host small"), "small");
}
