//! Checks that the manual's examples work, and that its links and cited tests exist.
//!
//! A `toml` block must be a complete policy or settings file. The `sh` blocks run in order, README's first. In other
//! blocks, each `porthole` command only has to parse.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use porthole_config::settings::{Cluster, Settings};
use porthole_runtime::authority::Authority;
use serde_json::json;

use crate::harness::*;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// With `porthole` and `ssh`, all that an example finds on its PATH.
const PROGRAMS: &str = "curl jq mv openssl";

#[test]
fn every_example_works() {
    let world = World::with_edge("domain = 'preview.localhost'");
    prepare_example_environment(&world);

    for page in Page::all() {
        for Block { place, language, text } in &page.blocks {
            let outcome = match language.as_str() {
                "sh" => run_confined(&world, text),
                "toml" => try_toml(&world, text),
                "" | "json" | "js" | "python" | "rust" | "ts" => continue,
                other => panic!("{place}: nothing is known of blocks marked `{other}`"),
            };
            assert_eq!(outcome.status, 0, "{place}:\n{}{}", outcome.stdout, outcome.stderr);
        }
    }
    world.wait_for_log_entry(json!({ "sandbox": "web", "host": "api.openai.com", "secrets": ["openai"] }));

    for file in files_in("config/examples") {
        let outcome = try_toml(&world, &fs::read_to_string(&file).unwrap());
        assert_eq!(outcome.status, 0, "{}: {}", file.display(), outcome.stderr);
    }
}

#[test]
fn every_porthole_command_in_other_blocks_parses() {
    enter_new_machine();
    let folder = tempfile::tempdir().unwrap();
    for block in Page::all().iter().flat_map(|page| &page.blocks).filter(|block| block.language != "sh") {
        for arguments in block.text.replace("\\\n", " ").lines().flat_map(porthole_commands) {
            // With an unusable state folder, the command fails soon after parsing. A usage error would exit 2.
            let nowhere = [("PORTHOLE_DIR", "/dev/null/state"), ("TMPDIR", "/dev/null")];
            let outcome =
                Command::new(PORTHOLE).args(&arguments).env_clear().envs(nowhere).current_dir(&folder).run();
            assert!(matches!(outcome.status, 0 | 1), "{}: {arguments:?}: {}", block.place, outcome.stderr);
        }
    }
}

#[test]
fn every_link_resolves_and_every_page_is_linked() {
    let (pages, mut reached, mut faults) = (Page::all(), Vec::new(), Vec::new());
    for page in &pages {
        for link in page.links().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            let has_anchor = |target: &PathBuf| {
                anchor.is_empty() || pages.iter().any(|to| to.path == *target && to.has_anchor(anchor))
            };
            match target.canonicalize().ok().filter(has_anchor) {
                Some(target) => reached.extend((target != page.path).then_some(target)),
                None => faults.push(format!("{}: {link} leads nowhere", page.path.display())),
            }
        }
    }
    let orphans = pages[1..].iter().filter(|page| !reached.contains(&page.path));
    faults.extend(orphans.map(|page| format!("no link leads to {}", page.path.display())));
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn every_test_that_the_security_page_cites_exists() {
    let system_tests = Command::new(std::env::current_exe().unwrap()).arg("--list").run().ok();
    // A name may be a module's, and may leave out the driver or the database.
    let is_system_test = |name: &str| {
        system_tests.lines().filter_map(|line| line.strip_suffix(": test")).any(|test| {
            let mut parts = test.split("::");
            name.split("::").all(|wanted| parts.any(|part| part == wanted))
        })
    };
    let is_unit_test = |name: &str| {
        let function = format!("fn {}(", name.rsplit("::").next().unwrap());
        let flags = "-rqF --include=*.rs --exclude-dir=target".split(' ');
        Command::new("grep").args(flags).args([&function, CHECKOUT]).run().status == 0
    };

    let page = Page::read(Path::new(CHECKOUT).join("docs/security.md"));
    let tables = page.prose.split("held by |\n").skip(1);
    let rows = tables.flat_map(|table| table.lines().take_while(|line| line.starts_with('|')));
    let names: Vec<_> = rows
        .flat_map(|row| code_spans(row.rsplit('|').nth(1).unwrap()))
        .chain(code_spans(&page.prose).filter(|span| span.contains("::")))
        .filter(|span| span.starts_with(char::is_lowercase) && !span.contains([' ', '/', '.', '-']))
        .collect();
    assert!(!names.is_empty(), "no table has the column `held by`");
    let missing = Vec::from_iter(names.iter().filter(|name| !is_system_test(name) && !is_unit_test(name)));
    assert!(missing.is_empty(), "{missing:#?}");
}

#[test]
fn the_reference_has_every_command_and_setting() {
    let help = Command::new(PORTHOLE).arg("--help").run().ok();
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = commands.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help");
    let settings = json!(Settings { cluster: Some(Cluster::default()), ..Settings::default() });
    let keys = settings.as_object().unwrap().values().filter_map(|table| table.as_object());
    let keys = keys.flat_map(|table| table.keys().map(String::as_str));

    let page = Page::read(Path::new(CHECKOUT).join("docs/reference.md"));
    let first_cells = page.prose.lines().filter_map(|line| line.strip_prefix('|')?.split('|').next());
    let listed =
        Vec::from_iter(first_cells.flat_map(code_spans).flat_map(|span| span.split([' ', '.', ']'])));
    let missing = Vec::from_iter(commands.chain(keys).filter(|name| !listed.contains(name)));
    assert!(missing.is_empty(), "{missing:?}");
}

/// Creates the files, secrets and PATH that the manual's examples assume.
fn prepare_example_environment(world: &World) {
    let [chain, key] = identity(&Authority::generate("manual").unwrap(), "*.preview.example.com");
    for (name, text) in [
        ("key.txt", API_KEY),
        ("fullchain.pem", &chain),
        ("privkey.pem", &key),
        ("db-root.pem", &chain),
        ("proxy-password", "user:password"),
        ("oidc-secret", "secret"),
        ("s3-key", "id:key"),
        ("dns-hook", "#!/bin/sh"),
        ("vm-hook", "#!/bin/sh"),
    ] {
        world.write(name, text);
    }
    for secret in ["aws-id", "aws-key", "bank", "deploy", "github-app", "github-token", "my-key", "shop"] {
        world.set_secret(secret, API_KEY);
    }
    symlink(Path::new(CHECKOUT).join("config"), world.path("config")).unwrap();
    // ssh needs a wrapper, because it ignores HOME and would use root's home.
    let script = format!(
        r#"mkdir -p bin .ssh target/wasm32-unknown-unknown/release
           cp '{tools}/rust_signer.wasm' target/wasm32-unknown-unknown/release/signer.wasm
           ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519
           for program in '{PORTHOLE}' {PROGRAMS}; do ln -s "$(command -v "$program")" bin; done
           printf '#!/bin/sh\nexec %s -F none -i ~/.ssh/id_ed25519 -o UserKnownHostsFile=$HOME/.ssh/known_hosts "$@"' \
               "$(command -v ssh)" >bin/ssh
           chmod +x bin/ssh dns-hook vm-hook"#,
        tools = tools()
    );
    Command::new("sh").args(["-ec", &script]).current_dir(world.path("")).run().ok();
}

/// Runs `script` under bwrap: it can write only in the test's folder, which is its HOME, and leaves no process behind.
fn run_confined(world: &World, script: &str) -> Outcome {
    let home = world.path("");
    let mut shell = Command::new("bwrap");
    shell.args("--ro-bind / / --dev /dev --unshare-pid --die-with-parent --clearenv".split(' '));
    shell.arg("--bind").args([&home, &home]).arg("--chdir").arg(&home);
    for (variable, path) in [("HOME", ""), ("PATH", "bin"), ("PORTHOLE_DIR", "state")] {
        shell.args(["--setenv", variable]).arg(world.path(path));
    }
    shell.args(["/bin/bash", "-euxo", "pipefail", "-c", script]).run()
}

/// Text that starts with `name =` must apply as a policy without warnings. Any other text must be valid settings.
fn try_toml(world: &World, text: &str) -> Outcome {
    world.write("example.toml", text);
    // A block that opens with `# NAME.toml` is also saved as that file, for the commands below it.
    let comment = text.lines().next().and_then(|line| line.strip_prefix("# "));
    if let Some(file) = comment.filter(|comment| comment.ends_with(".toml")) {
        world.write(file, text);
    }
    if text.lines().find(|line| !line.starts_with('#')).is_some_and(|line| line.starts_with("name =")) {
        let outcome = world.cli("policy apply example.toml");
        Outcome { status: outcome.status.max(outcome.stderr.contains("warning").into()), ..outcome }
    } else {
        world.cli("up --check --config example.toml")
    }
}

/// The arguments of each `porthole` in a line of shell.
fn porthole_commands(line: &str) -> Vec<Vec<&str>> {
    let commands = line.split(" #").take(1).flat_map(|code| code.split(['|', '&', ';', '<', '>', '(', ')']));
    let arguments = commands.map(|command| {
        let is_porthole = |word: &str| word == "porthole" || word.ends_with("bin/porthole");
        Vec::from_iter(command.split_whitespace().skip_while(|word| !is_porthole(word)).skip(1))
    });
    arguments.filter(|arguments| !arguments.is_empty()).collect()
}

fn code_spans(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

fn files_in(folder: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(CHECKOUT).join(folder)).unwrap();
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

struct Page {
    path: PathBuf,
    /// The text outside code blocks.
    prose: String,
    blocks: Vec<Block>,
}

struct Block {
    /// The block's position, as `FILE:LINE`.
    place: String,
    language: String,
    text: String,
}

impl Page {
    /// README comes first.
    fn all() -> Vec<Self> {
        let docs = files_in("docs").into_iter().filter(|file| file.extension() == Some("md".as_ref()));
        let top = ["README.md", "CONTRIBUTING.md"].map(|name| Path::new(CHECKOUT).join(name));
        top.into_iter().chain(docs).map(Self::read).collect()
    }

    fn read(path: PathBuf) -> Self {
        let mut page = Self { path: path.canonicalize().unwrap(), prose: String::new(), blocks: Vec::new() };
        let source = fs::read_to_string(&path).unwrap();
        let mut lines = source.lines().zip(1..);
        while let Some((line, number)) = lines.next() {
            let Some(language) = line.trim().strip_prefix("```") else {
                page.prose.extend([line, "\n"]);
                continue;
            };
            let inside = lines.by_ref().take_while(|(line, _)| line.trim() != "```");
            let text = inside.flat_map(|(line, _)| [line, "\n"]).collect();
            page.blocks.push(Block {
                place: format!("{}:{number}", path.display()),
                language: language.into(),
                text,
            });
        }
        page
    }

    fn links(&self) -> impl Iterator<Item = &str> {
        self.prose.split("](").skip(1).filter_map(|rest| rest.split(')').next())
    }

    /// Whether a heading has this anchor, by GitHub's rules.
    fn has_anchor(&self, anchor: &str) -> bool {
        self.prose.lines().filter(|line| line.starts_with('#')).any(|line| {
            let heading = line.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
            heading
                .chars()
                .filter(|letter| letter.is_alphanumeric() || "-_".contains(*letter))
                .eq(anchor.chars())
        })
    }
}
