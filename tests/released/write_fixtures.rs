//! Runs the last release to write tests/fixtures/released. Run `./dev upgrade-test --write-fixtures` only when the
//! fixtures must cover more.

use rustix::process::Signal;

use super::*;

const LISTS: &str = "sandboxes secrets plugins policies policies/test/revisions policies/header-host policies/env-path \
    policies/port-5432 ceiling keys signing-keys ca ssh-host-key hook-secret sandboxes/web/ssh-keys \
    sandboxes/web/ports/8080 log usage";

#[test]
#[ignore = "it needs the release's program"]
fn with_the_release_write_fixtures() {
    let mut world = on_the_release();
    world.configure(&format!("[archive]\nfolder = {:?}\n[host]\nshelve_after = '1s'", world.path("archive")));
    world.cli("reload").ok();
    world.apply(&format!("{INJECT_API_KEY}\n[[allow]]\nhosts = ['www.example.test']"));
    let web = world.web_server(Driver::Process, "--policy test --label team=a --env GREETING=hi");
    assert_gets_key(&web);
    web.sh("echo kept >note; curl -m 100 http://denied.example.test/; true").ok();
    world.wait_for_log_entry(json!({ "host": "api.example.test", "status": 200 }));

    for (name, injection) in OUTDATED_POLICIES {
        let rules = "[[allow]]\nhosts = ['*.example.test']\nports = [80, 443, 5432]";
        let common = "plugin = 'api-key'\nsecrets = { key = 'example' }";
        world.write(
            "outdated.toml",
            &format!("name = '{name}'\n{rules}\n[[inject]]\n{common}\n{injection}\n"),
        );
        world.cli("policy apply outdated.toml").ok();
        world.create(name, Driver::Process, &format!("--policy {name}"), "").act("stop");
    }
    let cold_record = world.path("state/host/shelf").join(world.sandbox("port-5432").id());
    eventually("some sandboxes are cold", || cold_record.exists());
    world.configure(&format!("[archive]\nfolder = {:?}", world.path("archive")));
    world.cli("reload").ok();

    // The VMs' disks and memory are too large to commit, so the fixtures keep only their rows and records.
    shell(&format!("cp -rL '{}' {:?}", *IMAGE, world.path("image"))).ok();
    shell(&format!("ssh-keygen -q -t ed25519 -N '' -C someone -f {:?}", world.path("key"))).ok();
    world.write(
        "ceiling.toml",
        "name = 'ceiling'\n[[allow]]\nhosts = ['*.example.test']\nports = [80, 443, 5432]",
    );
    for command in [
        "sandbox create stopped-vm --driver qemu --image image",
        "sandbox stop stopped-vm",
        "sandbox create archived-vm --driver qemu --image image",
        "sandbox archive archived-vm",
        "sandbox create outside --driver external",
        "sandbox report outside gone",
        "policy apply ceiling.toml",
        "policy ceiling ceiling",
        "secret pin example api.example.test db.example.test",
        "ssh-key add web key.pub",
        "port web 8080 --domain shop.customer.test --public",
        "key create ci --role sandboxes --for-tenant acme",
        "signing-key rotate",
        "master-key rotate",
    ] {
        world.cli(command).ok();
    }
    let Preview { origin, token, .. } = web.preview("3000 --ttl never");
    let placeholder = web.sh("printf %s $API_KEY").ok();
    web.act("stop");
    // The reload flushes the byte counts of connections that have just ended.
    world.cli("reload").ok();
    world.cli("backup backup").ok();

    let response =
        |list: &str| (list.to_owned(), world.api("GET", &format!("/v1/{list}")).send().ok().into());
    let responses = Value::Object(LISTS.split_whitespace().map(response).collect());
    let notes = json!({ "origin": origin, "token": token, "placeholder": placeholder, "answers": responses });
    world.write("notes.json", &format!("{notes:#}\n"));
    world.end(Signal::TERM);
    world.cli("down").ok();
    let left_out = "compiled guest-helper reserve run slots disk.* kernel initramfs modules *-shm";
    let left_out = String::from_iter(left_out.split(' ').map(|name| format!(" --exclude '{name}'")));
    shell(&format!(
        "mkdir -p '{FIXTURES}/released'; cd {:?}
         tar --numeric-owner --sort name {left_out} -czf '{FIXTURES}/released/0.1.0.tar.gz' notes.json backup state",
        world.path("")
    ))
    .ok();
}
