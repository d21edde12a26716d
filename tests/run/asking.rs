//! Approvals in the terminal of `porthole run`.

use super::*;

const CALL: &str = "curl -sS -o /dev/null -w 'got %{http_code}\\n'";

#[test]
fn the_user_decides_in_the_terminal_and_the_guest_cannot_answer() {
    let world = new_machine();
    let script = format!(
        "(sleep 1; printf 'y\\r\\n') & {CALL} -d \"$(printf 'a\\033[2Jb')\" https://api.example.test/one
         {CALL} https://api.example.test/two; {CALL} https://api.example.test/three; {CALL} https://api.example.test/four
         read line; echo \"read $line\""
    );
    let mut terminal = Terminal::run(&mut run(&world, "--ask", &script));
    for (shown, key, status) in
        [("| a\\u{1b}[2Jb", "n", 403), ("| GET /two", "y", 200), ("| GET /three", "h", 200)]
    {
        terminal.expect(shown);
        terminal.expect("allow it?");
        terminal.type_keys(&format!("{key}\r"));
        terminal.expect(&format!("got {status}"));
    }
    terminal.expect("got 200");
    terminal.type_keys("mine\r");
    terminal.expect("read mine");
    assert_eq!(terminal.wait(), Some(0));
    assert_eq!(world.internet.requests(), ["GET /two", "GET /three", "GET /four"]);
}

#[test]
fn without_a_terminal_the_run_says_how_to_decide() {
    let world = new_machine();
    let mut command = run(&world, "--ask", &format!("{CALL} https://api.example.test/"));
    let client = command.stderr(world.log_file()).in_background();
    eventually("the run tells of the request", || world.read("log").contains("waits"));
    let log = world.read("log");
    let shown = log.split('`').find_map(|part| part.strip_prefix("porthole ")).unwrap();
    assert_contains(&in_project(&world, shown).run().ok(), "| GET /");
    in_project(&world, &shown.replace("approvals", "approve")).run().ok();
    client.line_with("got 200");
}
