//! Snapshots and images on every host, through the archive.

use super::*;

struct Archive(tempfile::TempDir);

impl Archive {
    fn with_cluster() -> (Self, Cluster) {
        let folder = tempfile::tempdir().unwrap();
        let cluster =
            Cluster::start_with("control,edge", &format!("[archive]\nfolder = {:?}", folder.path()));
        (Self(folder), cluster)
    }

    fn objects(&self) -> usize {
        std::fs::read_dir(&self.0).unwrap().count()
    }
}

fn files_in(host: &Member, folder: &str) -> String {
    shell(&format!("find {:?} -type f", host.path(&format!("state/host/{folder}")))).stdout
}

#[test]
fn a_snapshot_starts_on_any_host_outlives_its_own_and_is_deleted_everywhere() {
    let (archive, cluster) = Archive::with_cluster();
    let [a, b, c] = cluster.hosts(["a", "b", "c"]);
    inject(&cluster);
    cluster.apply(&format!("[[allow]]\nhosts = ['other.example.test']\n{INJECT_API_KEY}"));
    let parent = counter(&cluster, "--host a --policy test");
    let least = count_beyond(&parent.preview("3000"), 10);
    // A child's memory may hold this synthetic address, so the child's own gateway must know it.
    parent.sh("nslookup other.example.test; true").ok();
    let resolve = "nslookup -type=a api.example.test | tail -2";
    let address = parent.sh(resolve).ok();
    cluster.cli("snapshot create counter kept").ok();
    parent.act("delete");
    let assert_starts_on = |flags: &str, host: &str| {
        cluster.cli(&format!("sandbox create child --snapshot kept {flags}")).ok();
        let child = cluster.sandbox("child");
        assert_eq!((host_of(&child), child.sh(resolve).ok()), (json!(host), address.clone()));
        assert!(count(&child.preview("3000")) >= least);
        assert_gets_key(&child);
        child.act("delete");
    };

    assert_starts_on("--host b", "b");
    assert_starts_on("", "a");
    assert_contains(&cluster.cli("snapshot list").ok(), "a, the archive");
    for host in [&a, &b] {
        cluster.cli(&format!("host drain {}", host.name)).ok();
        assert_eq!(files_in(host, "snapshots"), "");
    }
    cluster.cli("host remove a").ok();
    assert_starts_on("", "c");
    assert_eq!(archive.objects(), 1);
    cluster.cli("snapshot delete kept").ok();
    assert_eq!((archive.objects(), files_in(&c, "snapshots")), (0, String::new()));

    let orphan = counter(&cluster, "--host c");
    cluster.cli("snapshot create counter orphaned").ok();
    eventually("the archive has it", || cluster.cli("snapshot list").ok().contains("the archive"));
    orphan.act("delete");
    c.kill_all();
    cluster.cli("snapshot delete orphaned").refused("host on c");
    cluster.cli("host remove c").ok();
    eventually("another host has deleted it from the archive", || archive.objects() == 0);
}

#[test]
fn an_image_from_a_path_outlives_its_host_and_leaves_the_archive_when_deleted() {
    let (archive, cluster) = Archive::with_cluster();
    let [a] = cluster.hosts(["a"]);
    cluster.make_busybox_image();
    cluster.cli(&format!("image add tools oci:{}:busybox", cluster.path("layout").display())).ok();
    eventually("the archive has the image", || archive.objects() == 1);
    assert_ne!(files_in(&a, "images"), "");
    cluster.sh("rm -r layout");
    cluster.cli("host drain a").ok();
    assert_eq!(files_in(&a, "images"), "");
    cluster.cli("host remove a").ok();

    let [b] = cluster.hosts(["b"]);
    let sandbox = cluster.create("box", Driver::Process, "--image tools", "");
    assert_contains(&sandbox.sh("cat /etc/passwd").ok(), "app:x:1000");

    let _hosts = cluster.hosts(["c"]);
    b.kill_all();
    b.cli("down").ok();
    cluster.cli("host remove b --force");
    assert_contains(&sandbox.sh("cat /etc/passwd").ok(), "app:x:1000");
    assert_eq!(host_of(&sandbox), "c");
    cluster.cli("image delete tools").ok();
    eventually("the image has left the archive", || archive.objects() == 0);
}
