//! A slow, endless or misbehaving peer costs bounded memory, and does not affect other sandboxes.

use super::*;

/// A download of 64 GiB.
const ENDLESS: &str = "/blocks?count=1000000";

/// Calls `serve_others` repeatedly until the role's peak memory stops growing.
fn await_backlog(world: &World, role: &str, serve_others: impl Fn()) {
    let (mut last, mut stable_rounds) = (0, 0);
    eventually(&format!("the {role} has stopped growing"), || {
        serve_others();
        let now = peak(world, role);
        stable_rounds = if std::mem::replace(&mut last, now) == now { stable_rounds + 1 } else { 0 };
        stable_rounds == 10
    });
}

/// The MiB that TCP has queued for a sandbox: in the guest, in its slot, and on the machine's side.
fn queued_in_kernel(sandbox: &Sandbox<'_>) -> [u64; 3] {
    let slot = kernel_resources_of(&sandbox.id()).into_iter().find(|trace| trace.contains("slots")).unwrap();
    let tables = [
        sandbox.sh("cat /proc/net/tcp"),
        shell(&format!("nsenter --net={slot} cat /proc/net/tcp")),
        shell("cat /proc/net/tcp"),
    ];
    tables.map(|table| {
        let table = table.ok();
        let queues =
            table.lines().skip(1).flat_map(|line| line.split_whitespace().nth(4).unwrap().split(':'));
        queues.map(|bytes| u64::from_str_radix(bytes, 16).unwrap()).sum::<u64>() >> 20
    })
}

#[track_caller]
fn assert_queues_settle_below(sandbox: &Sandbox<'_>, mebibytes: u64) {
    let (mut last, mut stable_rounds) = ([0; 3], 0);
    eventually("the queues have stopped growing", || {
        let now = queued_in_kernel(sandbox);
        stable_rounds = if std::mem::replace(&mut last, now) == now { stable_rounds + 1 } else { 0 };
        stable_rounds == 5
    });
    eprintln!("{last:?} MiB are queued");
    assert!((1..mebibytes).contains(&last.iter().sum()), "{last:?} MiB");
}

#[test]
fn downloads_that_visitors_do_not_read_pin_little_of_the_kernels_memory() {
    let world = World::with_edge(PLAIN);
    let app = world.app("app");
    let preview = app.preview("3000");
    let multiplexed = at_edge(&preview, &format!("stall(200, '{ENDLESS}')")).in_background();
    multiplexed.line_with("asked");
    let _apart = [(); 40].map(|()| send_get(&preview, ENDLESS));
    eventually("all have arrived", || app.requests().len() == 240);
    assert_queues_settle_below(&app, 220);
}

#[test]
fn downloads_that_a_guest_stops_reading_pin_little_of_the_kernels_memory() {
    let world = World::start();
    // Start upstream sockets with the large receive buffer that a fast download would reach.
    shell("echo 4096 4194304 6291456 >/proc/sys/net/ipv4/tcp_rmem").ok();
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['www.example.test']");
    let script = format!(
        "held = [create_connection(('www.example.test', 80)) for _ in range(60)]
         for s in held: s.sendall(b'GET {ENDLESS} HTTP/1.1\\r\\nHost: www.example.test\\r\\n\\r\\n'); s.recv(1 << 20, MSG_WAITALL)
         print('stopped'); input()"
    );
    let guest = agent.python(&script).in_background();
    guest.line_with("stopped");
    assert_queues_settle_below(&agent, 150);
}

#[test]
fn visitors_that_never_read_and_guests_that_never_respond_cost_the_edge_little_memory() {
    let world = World::with_edge(PLAIN);
    let (app, other) = (world.app("app"), world.app("other").preview("3000"));
    let preview = app.preview("3000");
    other.get("/respond").ok();
    let before = peak(&world, "edge");

    let _unread = [(); 16].map(|()| send_get(&preview, ENDLESS));
    let multiplexed = at_edge(&preview, &format!("stall(48, '{ENDLESS}')")).in_background();
    multiplexed.line_with("asked");
    let _unanswered = [(); 64].map(|()| send_get(&preview, "/never"));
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
    // Each of the 64 stalled responses holds a few read buffers of 256 KiB.
    assert!(peak(&world, "edge") - before < 96, "from {before} to {} MiB", peak(&world, "edge"));
}

#[test]
fn a_guest_that_never_reads_and_a_gzip_bomb_cost_the_gateway_little_memory() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    let agent = world.agent_with_policy(
        "[[allow]]\nhosts = ['*.example.test']\ninspect = true
         [[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }
         config = { header = 'authorization', prefix = 'Bearer ' }",
    );
    let neighbour = world.create("neighbour", Driver::Process, "--policy test", "");
    let serve_neighbour = || assert_eq!(neighbour.curl("https://api.example.test/key").ok(), "accepted 200");
    serve_neighbour();
    let before = peak(&world, "gateway");

    let _unread = at_gateway(&agent, &format!("stall(48, '{ENDLESS}')")).in_background();
    eventually("all have arrived", || world.internet.requests().len() > 48);
    let _stuck = agent.exec("curl -s https://api.example.test/bomb | sleep 1000").in_background();
    // The guest gets compressed bytes, but the gateway decompresses a thousand times as much to scrub them.
    let passed = agent.sh("curl -sN https://api.example.test/bomb | head -c 80000 | wc -c").ok();
    assert_eq!(passed.trim(), "80000");
    assert!(agent.curl("https://api.example.test/endless_head").ok().ends_with(" 502"));
    await_backlog(&world, "gateway", serve_neighbour);
    assert!(peak(&world, "gateway") - before < 64, "from {before} to {} MiB", peak(&world, "gateway"));
}

#[test]
fn a_faulty_helper_fails_only_its_own_sandbox() {
    let world = World::start();
    let neighbour = world.app("neighbour");
    let created = world.cli("sandbox create liar --driver external --veth --json").json();
    let (faulty, before) = (world.sandbox("liar"), ["control", "host"].map(|role| peak(&world, role)));
    let mut helper = Command::new("nsenter");
    helper.arg(format!("--net={}", created["slot"]["netns"].as_str().unwrap()));
    let mut helper =
        helper.args(["/usr/bin/python3", "-u", &format!("{FIXTURES}/faulty_helper.py")]).in_background();
    helper.line_with("listening");
    faulty.set("--helper");
    let closed = faulty.preview("3000");

    for fault in ["garbage", "long", "nested", "escapes", "ports", "output"] {
        helper.type_line(fault);
        helper.line_with(fault);
        let (outcome, reply) = (faulty.sh("true"), closed.get("/"));
        assert!(outcome.status != 0 && !outcome.stderr.contains('\x1b'), "{fault}: {outcome:?}");
        assert!(reply.status >= 500 && reply.body.len() < 1000, "{fault}: {reply:?}");
    }
    helper.type_line("silence");
    helper.line_with("silence");
    let _waiting = faulty.exec("true").in_background();
    helper.line_with("asked");
    neighbour.sh("true").ok();
    faulty.act("delete");
    let grown = ["control", "host"].iter().zip(before).map(|(role, before)| peak(&world, role) - before);
    assert!(grown.max() < Some(32));
}
