//! Images on the host's disk, and the cache.

use super::*;

#[test]
fn layouts_and_archives_give_the_same_image() {
    let world = World::for_images("");
    world.make_busybox_image();
    world.derive_image("app", "echo second layer >note", "");
    world.sh("copy() { skopeo --insecure-policy copy --quiet \"$@\"; }
         copy oci:layout:app oci-archive:oci.tar; copy oci:layout:app docker-archive:docker.tar:some/app:1
         copy --dest-compress-format zstd oci:layout:app oci:single; gzip -1 --keep docker.tar
         head -c 100000 docker.tar >cut.tar; tar -cf exported.tar tree");
    let sources = [
        "oci-archive:oci.tar",
        "docker-archive:docker.tar:some/app:1",
        "docker-archive:docker.tar.gz",
        "oci-archive:docker.tar",
        "single",
    ];
    for source in sources {
        assert_eq!(
            create(&world, "box", Driver::Process, source, "").sh("cat /note").ok(),
            "second layer\n",
            "{source}"
        );
        world.cli("sandbox delete box").ok();
    }
    // This layer ends without padding.
    world.sh(
        "mkdir more; echo inserted >more/note; cp -r layout other; umoci insert --image other:app more /",
    );
    let inserted = create(&world, "box", Driver::Process, "oci:more/../other:app", "");
    assert_eq!(inserted.sh("cat /note").ok(), "inserted\n");
    world.cli("image delete oci:other:app").ok();
    for (source, reason) in [
        ("oci:layout", "several images; add one of these after a colon: busybox, app"),
        ("oci:layout:other", "its tags are: busybox, app"),
        ("oci:missing", "No such file"),
        ("docker-archive:cut.tar", "cannot get the image"),
        ("docker-archive:exported.tar", "not `docker export`"),
        ("oci-archive:/dev/zero", "not a folder or a regular file"),
        ("Not-An-Image", "is not an image"),
    ] {
        world.cli(&format!("image add bad {source}")).refused(reason);
    }
}

#[test]
fn a_damaged_or_oversized_image_leaves_nothing_behind() {
    let world = World::for_images("[images]\nmax_size = '20MB'");
    world.make_busybox_image();
    world.derive_image("bomb", "truncate -s 100M zeros", "");
    world.derive_image("arm", "true", "--architecture riscv64");
    world.cli("image add bad oci:layout:bomb").refused("unpacks to more than 20MB");
    world.cli("sandbox create bad --image oci:layout:arm").refused("it is for linux/riscv64");
    eventually("nothing is cached", || world.cached_images() == [0, 0]);

    world.sh(
        "printf x | dd conv=notrunc status=none bs=1 seek=999 of=$(ls -S layout/blobs/sha256/* | head -1)",
    );
    world.cli("image add bad oci:layout:busybox").refused("do not match that digest");
    assert_eq!([world.cli("image ls --json").ok(), world.cli("sandbox ls --json").ok()], ["[]\n", "[]\n"]);
}

#[test]
fn an_image_without_a_name_is_collected_once_no_sandbox_needs_it() {
    let world = World::for_images("[images]\nkeep_unused = '1s'");
    world.make_busybox_image();
    world.derive_image("app", "touch note", "");
    world.cli("image add named oci:layout:busybox").ok();
    let sandbox = create(&world, "box", Driver::Process, "oci:layout:app", "");
    sandbox.act("stop");
    eventually("only the name is listed", || {
        world.cli("image ls --json").json().as_array().unwrap().len() == 1
    });
    world.wait_for_timers();
    // The two images share their first layer.
    assert_eq!(world.cached_images(), [2, 4]);
    sandbox.sh("cat /note").ok();

    sandbox.act("delete");
    eventually("its image has been collected", || world.cached_images() == [1, 2]);
}

#[test]
fn an_image_reaches_a_host_that_needs_it_after_its_source_is_gone() {
    let cluster = Cluster::start_with("control", "");
    let (world, [a, b]) = (&*cluster, cluster.hosts(["a", "b"]));
    for host in [&a, &b] {
        host.configure("[host]", &format!("[host]\nkernel = '{}'", *IMAGE));
        host.cli("reload").ok();
    }
    cluster.wait_until_ready();
    world.make_busybox_image();
    world.cli("image add app oci:layout:busybox --host a").ok();
    world.sh("rm -r layout");

    assert_eq!(create(world, "box", Driver::Process, "app", "--host b").sh("id -un app").ok(), "app\n");
    let vm = create(world, "vm", *VM, "app", "--host b");
    vm.sh("echo kept >/note").ok();
    world.cli("image delete app").ok();
    world.cli("sandbox move vm a").ok();
    assert_eq!(
        vm.sh("echo 3 >/proc/sys/vm/drop_caches; cat /note; grep -c app /etc/passwd").ok(),
        "kept\n1\n"
    );
}
