//! A real distribution: Debian, made by debootstrap, with PostgreSQL, Redis and apt.

use std::process::Command;

use super::*;

on_both_drivers!(slow_postgresql_redis_and_apt_work_inside);

fn slow_postgresql_redis_and_apt_work_inside(driver: Driver) {
    let world = World::for_images("");
    let (_registry, debian) = (world.start_registry(false), format!("{}/debian", tools()));
    world.sh(&format!("ln -s {debian}/layout"));
    world.push("debian", "debian:stable", "");
    let mut mirror = Command::new("busybox");
    let _mirror = world.internet.serve(
        mirror.args(["httpd", "-f", "-p", &format!("{SERVICES}:80"), "-h", &format!("{debian}/packages")]),
        80,
    );
    world.apply("[[allow]]\nhosts = ['files.example.test']");
    world.sh("mkdir shared");

    let flags = "--policy test --memory 1G --mount shared:/shared";
    let sandbox = create(&world, "box", driver, &format!("{REGISTRY}/debian:stable"), flags);
    // The package makes a group and a setgid program.
    let install = "echo 'deb [trusted=yes] http://files.example.test/ ./' >/etc/apt/sources.list
                   apt-get update && apt-get install -y plocate && plocate --version";
    assert_contains(&sandbox.sh(install).ok(), "plocate 1.");

    let query = |sql: &str| world.porthole("exec box --user postgres -- psql -Atc").arg(sql).run().ok();
    sandbox.sh("service postgresql start; service redis-server start").ok();
    query("CREATE TABLE kept AS SELECT 42");
    eventually("Redis answers", || sandbox.sh("redis-cli set key value").stdout == "OK\n");
    sandbox.act("stop");
    sandbox.sh("service postgresql start").ok();
    assert_eq!(query("TABLE kept"), "42\n");
}
