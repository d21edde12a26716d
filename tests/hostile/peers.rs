//! A peer that is slow, endless or lying costs bounded memory, and its neighbours go on.

use super::*;

/// 64 GiB.
const ENDLESS: &str = "/blocks?count=1000000";

/// Returns when a role has stopped reading, however often others are served meanwhile.
fn await_backlog(world: &World, role: &str, serve_others: impl Fn()) {
    let (mut last, mut calm) = (0, 0);
    eventually(&format!("the {role} has stopped growing"), || {
        serve_others();
        let now = peak(world, role);
        calm = if std::mem::replace(&mut last, now) == now { calm + 1 } else { 0 };
        calm == 10
    });
}

#[test]
fn visitors_who_never_read_and_guests_that_never_answer_cost_the_edge_little() {
    let world = World::with_edge(PLAIN);
    let (app, other) = (world.app("app"), world.app("other").preview("3000"));
    let preview = app.preview("3000");
    other.get("/respond").ok();
    let before = peak(&world, "edge");

    let _deaf = [(); 16].map(|()| ask(&preview, ENDLESS));
    let multiplexed = at_edge(&preview, &format!("stall(48, '{ENDLESS}')")).in_background();
    multiplexed.line_with("asked");
    let _unanswered = [(); 64].map(|()| ask(&preview, "/never"));
    let mut upload = connect();
    upload
        .write_all(
            head(&preview, "/slow").replace("\r\n\r\n", "\r\nContent-Length: 99999999999\r\n\r\n").as_bytes(),
        )
        .unwrap();
    upload.set_nonblocking(true).unwrap();
    preview.get("/endless_head").assert_refused(502, "upstream_failed");
    eventually("all have arrived", || app.requests().len() == 16 + 48 + 64 + 2);

    await_backlog(&world, "edge", || {
        (0..1024).map_while(|_| (&upload).write(&[0; 1 << 16]).ok()).for_each(drop);
        other.get("/respond").ok();
    });
    assert!(peak(&world, "edge") - before < 64, "from {before} to {} MiB", peak(&world, "edge"));
}

#[test]
fn a_guest_that_never_reads_and_a_reply_that_expands_without_end_cost_the_gateway_little() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    let agent = world.governed_by(
        "[[allow]]\nhosts = ['*.example.test']\ninspect = true
         [[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }
         config = { header = 'authorization', prefix = 'Bearer ' }",
    );
    let neighbour = world.create("neighbour", Driver::Process, "--policy test", "");
    let serve_neighbour = || assert_eq!(neighbour.curl("https://api.example.test/key").ok(), "accepted 200");
    serve_neighbour();
    let before = peak(&world, "gateway");

    let _deaf = at_gateway(&agent, &format!("stall(48, '{ENDLESS}')")).in_background();
    eventually("all have arrived", || world.internet.requests().len() > 48);
    let _stuck = agent.exec("curl -s https://api.example.test/bomb | sleep 1000").in_background();
    let expanded = agent.sh("curl -s https://api.example.test/bomb | head -c 80000000 | wc -c").ok();
    assert_eq!(expanded.trim(), "80000000");
    assert!(agent.curl("https://api.example.test/endless_head").ok().ends_with(" 502"));
    await_backlog(&world, "gateway", serve_neighbour);
    assert!(peak(&world, "gateway") - before < 64, "from {before} to {} MiB", peak(&world, "gateway"));
}

#[test]
fn a_helper_that_lies_fails_only_its_own_sandbox() {
    let world = World::start();
    let neighbour = world.app("neighbour");
    let created = world.cli("sandbox create liar --driver external --veth --json").json();
    let (liar, before) = (world.sandbox("liar"), ["control", "host"].map(|role| peak(&world, role)));
    let mut helper = Command::new("nsenter");
    helper.arg(format!("--net={}", created["slot"]["netns"].as_str().unwrap()));
    let mut helper = helper.args(["/usr/bin/python3", "-u", &format!("{FIXTURES}/liar.py")]).in_background();
    helper.line_with("listening");
    liar.set("--helper");
    let closed = liar.preview("3000");

    for lie in ["garbage", "long", "nested", "escapes", "ports", "output"] {
        helper.type_line(lie);
        helper.line_with(lie);
        let (outcome, reply) = (liar.sh("true"), closed.get("/"));
        assert!(outcome.status != 0 && !outcome.stderr.contains('\x1b'), "{lie}: {outcome:?}");
        assert!(reply.status >= 500 && reply.body.len() < 1000, "{lie}: {reply:?}");
    }
    helper.type_line("silence");
    helper.line_with("silence");
    let _waiting = liar.exec("true").in_background();
    helper.line_with("asked");
    neighbour.sh("true").ok();
    liar.order("delete");
    let grown = ["control", "host"].iter().zip(before).map(|(role, before)| peak(&world, role) - before);
    assert!(grown.max() < Some(32));
}
