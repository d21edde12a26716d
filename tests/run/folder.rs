//! What the command finds in its sandbox, and what it leaves in the folder.

use super::*;

/// Commits, tries what must be refused, and exits with 7.
const WORK: &str = "echo more >>notes.txt; mkdir new; cp /bin/true new/program; chmod u+s new/program
    git add .; git commit -qm second
    ! echo evil >.git/hooks/pre-commit; ! git config core.fsmonitor evil; ! curl -s https://www.example.test; exit 7";

fn assert_worked(world: &World, outcome: &Outcome) {
    assert_eq!(outcome.status, 7, "{outcome:#?}");
    let log = world.sh("cd project; git -c 'safe.directory=*' log -1 --format='%s %an %ae'; git -c 'safe.directory=*' --no-optional-locks status --short");
    assert_eq!(log, "second A \"B\" C abc@example.test\n");
    assert_eq!(
        world.sh(&format!(
            "find project ! -user {OWNER} -o -perm /6000 -o -name pre-commit -o -name '*.lock'"
        )),
        ""
    );
    let project = world.path("project").display().to_string();
    for line in [
        format!(
            "protected, and left unchanged: {project}/.git/hooks/pre-commit, {project}/.git/config.lock\n"
        ),
        format!("not made setuid or setgid: {project}/new/program\n"),
        "refused: www.example.test (".into(),
    ] {
        assert_contains(&outcome.stderr, &line);
    }
}

#[test]
fn git_works_and_refusals_are_listed_on_exit() {
    let world = new_machine();
    assert_worked(&world, &run(&world, "", WORK).run());
}

#[test]
fn a_vm_has_the_callers_tools_and_the_same_protection() {
    let world = new_machine();
    // The base image is found beside the program.
    world.sh(&format!("mkdir -p prefix/bin prefix/share/porthole; cp {PORTHOLE} prefix/bin; ln -s prefix/bin/porthole {INSTALLED}"));
    world.sh(&format!("ln -s {} prefix/share/porthole/image", *IMAGE));
    let flags = format!("run --driver {} --memory 512M --config ../porthole.toml sh -ec", *VM);
    assert_worked(&world, &in_project(&world, &flags).arg(format!("test -e /dev/vda; {WORK}")).run());
}

#[test]
fn an_image_supplies_the_tools_and_its_own_command_does_not_run() {
    let world = new_machine();
    world.make_busybox_image();
    world.derive_image("app", "true", "--config.user app --config.entrypoint touch --config.cmd ran");
    assert_eq!(
        run(
            &world,
            "--image oci:../layout:app",
            "echo $(id -un) $(stat -c %U .) >made; test ! -e /usr/bin/git"
        )
        .run()
        .ok(),
        ""
    );
    assert_eq!(
        world.sh("cd project; ls; cat made; stat -c %u made"),
        format!("made\nnotes.txt\napp app\n{OWNER}\n")
    );
    world.derive_image("homeless", "true", "--config.user 4000:4000");
    let identity =
        run(&world, "--image oci:../layout:homeless", "touch ~/mine; cat ~/.config/git/config").run();
    assert_contains(&identity.ok(), "abc@example.test");
}

#[test]
fn the_callers_tools_are_there_without_the_credentials_beside_them() {
    let world = new_machine();
    world.sh(
        "cd home; mkdir -p .local/bin .local/share/tool .local/share/keyrings .cargo/bin .nvm/v1/bin .nvm/v1/lib
         program() { printf '#!/bin/sh\\n%s\\n' \"$2\" >$1; chmod 700 $1; }
         program .local/share/tool/1.0 'echo linked'; ln -s ../share/tool/1.0 .local/bin/linked
         program .cargo/bin/plain 'echo plain'; program .nvm/v1/bin/reader 'cat ${0%/*}/../lib/data'; echo data >.nvm/v1/lib/data
         echo secret | tee .cargo/credentials.toml .local/share/keyrings/login .npmrc; ln -s ../../.npmrc .local/bin/trap",
    );
    let home = world.path("home").display().to_string();
    let script = format!(
        "linked; plain; reader; touch {home}/.cargo/bin/new && echo wrote; grep -Rs secret {home} || true; ! env | grep secret"
    );
    let path = format!("{home}/.local/bin:{home}/.cargo/bin:{home}/.nvm/v1/bin:{home}:.:/usr/bin:/bin");
    assert_eq!(
        run(&world, "", &script).env("PATH", path).env("SOME_TOKEN", "secret").run().ok(),
        "linked\nplain\ndata\n"
    );
}

#[test]
fn a_link_in_the_folder_brings_none_of_the_callers_folders_in() {
    let world = new_machine();
    let (home, project) =
        (world.path("home").display().to_string(), world.path("project").display().to_string());
    world.sh(&format!(
        "mkdir -p home/.ssh home/other/bin home/other/lib home/tools project/bin; echo secret | tee home/.ssh/key home/other/lib/key
         cp /bin/true home/other/bin; ln -s {home}/other/bin/true project/bin; ln -s {project}/bin/true home/tools
         ln -s {home}/.ssh project/venv; ln -s {project}/venv home/indirect"
    ));
    let path = format!("{project}/venv:{project}/bin:{home}/indirect:{home}/tools:/usr/bin:/bin");
    let mut command = run(&world, "", &format!("grep -Rs secret {home} || echo none"));
    assert_eq!(command.env("PATH", path).env("PYENV_ROOT", format!("{project}/venv")).run().ok(), "none\n");
}

#[test]
fn hooks_are_protected_where_a_config_outside_the_folder_names_them() {
    let world = new_machine();
    world.sh(
        "chown -R 0:0 project; cd project; git worktree add -q ../linked; mkdir -p tools/hooks ../linked/tools/hooks
         git config include.path ../../included; git config --file ../included core.hooksPath tools/hooks",
    );
    for (folder, hook) in [("linked", "tools/hooks/pre-commit"), ("project/tools", "hooks/pre-commit")] {
        let script = format!("touch ordinary; touch {hook} || echo refused");
        let mut command = in_project(&world, "run --driver process sh -ec");
        assert_eq!(command.arg(script).current_dir(world.path(folder)).run().ok(), "refused\n");
    }
}

#[test]
fn a_linked_work_tree_has_its_repository_and_the_home_folder_is_refused() {
    let world = new_machine();
    world.sh(
        "chown -R 0:0 project; git -C project worktree add -q ../linked; mkdir forged; cp linked/.git forged",
    );
    let script =
        "git commit -q --allow-empty -m linked; git log -1 --format=%s; ! git config core.hooksPath .";
    assert_eq!(run(&world, "", script).current_dir(world.path("linked")).run().ok(), "linked\n");
    assert_contains(
        &run(&world, "", "git log").current_dir(world.path("forged")).run().stderr,
        "not a git repository",
    );
    run(&world, "", "true").current_dir(world.path("home")).run().refused("go to a project's folder first");
}

#[test]
fn a_port_that_the_guest_opens_is_announced_with_a_link() {
    let world = new_machine();
    let mut terminal =
        Terminal::run(&mut in_project(&world, "run --driver process busybox httpd -f -p 127.0.0.1:3000"));
    terminal.expect("port 3000 is open: http://");
    terminal.expect("\r\n");
    let link = terminal
        .text()
        .split_whitespace()
        .find(|word| word.starts_with("http://"))
        .unwrap()
        .replace("/?", "/notes.txt?");
    assert_eq!(world.curl(&link).flags("-L -b /dev/null").send().ok(), "first\n");
    terminal.type_keys("\x03");
    assert_eq!(terminal.wait(), Some(130));
}
