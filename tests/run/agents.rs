//! The real Claude Code and Codex, from npm, against a mock of their APIs.

use std::net::UdpSocket;

use hickory_proto::rr::RData;
use porthole_runtime::authority::Authority;

use super::*;

const HOSTS: [&str; 3] = ["api.anthropic.com", "platform.claude.com", "api.openai.com"];
const DONE: &str = "DONE-BY-THE-MOCK";

/// Points `porthole.toml` at the mock.
fn serve_model_apis(world: &World) -> Background {
    let zone = |name: &str| Vec::from_iter(HOSTS.contains(&name).then(|| RData::A(SERVICES.into())));
    let resolver = Resolver::start(UdpSocket::bind("127.0.0.1:0").unwrap(), zone).unwrap().address;
    let authority = Authority::generate("models").unwrap();
    world.write("models-root.pem", &authority.certificate);
    world.write("models.pem", &identity_for(&authority, &HOSTS).concat());
    world.write(
        "porthole.toml",
        &format!("[gateway]\nresolvers = ['{resolver}']\nextra_roots = ['models-root.pem']"),
    );
    world
        .internet
        .serve(fixture("model_apis.py").arg(SERVICES.to_string()).arg(world.path("models.pem")), 443)
}

fn agent(world: &World, variable: &str, arguments: &str) -> Command {
    let mut command =
        in_project(world, &format!("run --driver process --config ../porthole.toml {arguments}"));
    command.env(variable, API_KEY).env("PATH", format!("{0}/agents/bin:{0}/node/bin:/usr/bin:/bin", tools()));
    command
}

#[track_caller]
fn assert_edited(world: &World, edits: usize) {
    assert_eq!(world.read("project/notes.txt"), format!("first\n{}", "edited by the agent\n".repeat(edits)));
}

#[test]
fn claude_edits_a_file_in_print_mode_and_interactively() {
    let world = new_machine();
    let _apis = serve_model_apis(&world);
    let printed = agent(&world, "ANTHROPIC_API_KEY", "claude -p edit --allowedTools Bash").run();
    assert_contains(&printed.stderr, "porthole: reached: api.anthropic.com (");
    assert!(!printed.stderr.contains("refused"), "{printed:?}");
    assert_contains(&printed.ok(), DONE);
    assert_edited(&world, 1);

    // No question comes before the prompt.
    let mut terminal = Terminal::run(&mut agent(&world, "ANTHROPIC_API_KEY", "claude --allowedTools Bash"));
    terminal.expect("❯");
    terminal.submit("edit the notes");
    terminal.expect(DONE);
    terminal.submit("/exit");
    terminal.expect("porthole: reached: api.anthropic.com (");
    assert_eq!(terminal.wait(), Some(0));
    assert_edited(&world, 2);
}

#[test]
fn codex_edits_a_file_in_exec_mode_and_interactively() {
    let world = new_machine();
    let _apis = serve_model_apis(&world);
    let printed = agent(&world, "OPENAI_API_KEY", "codex exec edit").run();
    assert_contains(&printed.stderr, "porthole: reached: api.openai.com (");
    assert_contains(&printed.ok(), DONE);
    assert_edited(&world, 1);

    let mut terminal = Terminal::run(&mut agent(&world, "OPENAI_API_KEY", "codex edit"));
    terminal.expect(DONE);
    terminal.submit("/quit");
    terminal.expect("porthole: reached: api.openai.com (");
    assert_eq!(terminal.wait(), Some(0));
    assert_edited(&world, 2);
}

#[test]
fn claudes_first_start_gets_past_its_checks_under_the_preset() {
    let mut world = World::new();
    let _apis = serve_model_apis(&world);
    world.up();
    world.apply("include = ['anthropic']");
    world.cli(&format!("sandbox create box --policy test --mount {}/agents:/opt/agents:ro", tools())).ok();
    let mut terminal = Terminal::run(&mut world.porthole("exec box -t /opt/agents/bin/claude"));
    terminal.expect("text style");
    terminal.type_keys("\r");
    terminal.expect("login method");
}
