//! Asks the user of a run about the requests that its policy holds.
//!
//! The guest shares the terminal, and must not be able to answer. So its output is paused during a question, the
//! terminal's modes are reset, and whatever the terminal sends in reply to the guest's escape sequences is ignored.

use std::collections::HashSet;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use porthole_api::client::Client;
use porthole_api::model::{Approval, Approve};
use porthole_config::approval::ApprovalId;
use porthole_config::{Name, Period};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::report::notice;
use crate::cli::approvals;
use crate::cli::stdio::Keyboard;
use crate::output::escaped;

const POLL_INTERVAL: Duration = Duration::from_millis(300);
/// Keys that arrive before the question is complete were meant for the guest.
const SETTLE_TIME: Duration = Duration::from_millis(500);
const A_WHILE: Period = Period::Seconds(15 * 60);
/// Ends any open sequence or string, and then sets plain text, ASCII, wrapping, a visible cursor, no synchronised
/// output, the whole screen as the scrolling region, and ordinary keys.
const TAKE_TERMINAL: &str =
    "\x18\x1b\\\x1b[0m\x1b(B\x0f\x1b[?7h\x1b[?25h\x1b[?2026l\x1b[r\x1b[999B\x1b[>0u\r\n";
const RETURN_TERMINAL: &str = "\x1b[<u";

pub(super) struct Prompter<'a> {
    client: &'a Client,
    sandbox: &'a Name,
    seen: HashSet<ApprovalId>,
}

impl<'a> Prompter<'a> {
    pub(super) fn new(client: &'a Client, sandbox: &'a Name) -> Self {
        Self { client, sandbox, seen: HashSet::new() }
    }

    /// Waits for a request that the user has not been told of.
    pub(super) async fn next(&mut self) -> Approval {
        loop {
            sleep(POLL_INTERVAL).await;
            let Ok(waiting) = approvals::list(self.client, Some(self.sandbox)).await else { continue };
            self.seen.retain(|id| waiting.iter().any(|approval| approval.id == *id));
            if let Some(approval) = waiting.into_iter().find(|approval| self.seen.insert(approval.id.clone()))
            {
                return approval;
            }
        }
    }

    /// For a run without a terminal.
    pub(super) fn announce(approval: &Approval) {
        let (summary, id) = (escaped(&approvals::summary(approval)), &approval.id);
        notice(format!(
            "{summary} waits; see it with `porthole approvals {id}`, and then `approve` or `reject` it"
        ));
    }

    /// Returns once the request has been decided, here or elsewhere.
    pub(super) async fn ask(&self, approval: &Approval, keyboard: &Keyboard) {
        let mut keys = keyboard.borrow();
        write(TAKE_TERMINAL);
        approvals::describe(approval).iter().for_each(notice);
        sleep(SETTLE_TIME).await;
        while keys.try_recv().is_ok() {}
        loop {
            let answer = tokio::select! {
                answer = read_answer(approval, &mut keys) => answer,
                () = self.until_gone(&approval.id) => break notice("that request no longer waits"),
            };
            match self.decide(&approval.id, answer).await {
                Ok(summary) => break notice(escaped(&summary)),
                Err(error) => notice(escaped(&format!("{error:#}"))),
            }
        }
        write(RETURN_TERMINAL);
        keyboard.give_back();
    }

    async fn decide(&self, id: &ApprovalId, answer: Option<Approve>) -> Result<String> {
        let decided = match answer {
            Some(how) => approvals::approve(self.client, id.as_str(), &how).await?,
            None => approvals::reject(self.client, id.as_str()).await?,
        };
        Ok(decided.result.summary)
    }

    async fn until_gone(&self, id: &ApprovalId) {
        let is_waiting = async || {
            let waiting = approvals::list(self.client, Some(self.sandbox)).await;
            waiting.is_ok_and(|waiting| waiting.iter().any(|approval| approval.id == *id))
        };
        while is_waiting().await {
            sleep(POLL_INTERVAL).await;
        }
        write("\r\n");
    }
}

/// `None` rejects.
async fn read_answer(approval: &Approval, keys: &mut mpsc::Receiver<Vec<u8>>) -> Option<Approve> {
    let may_add_rule = approval.rule == "default";
    let mut choices = vec!["y: once".into(), format!("f: such requests for {A_WHILE}")];
    choices.extend(approval.may_allow_host.then(|| format!("h: this host for {A_WHILE}")));
    choices.extend(may_add_rule.then(|| "r: add a rule".into()));
    loop {
        write(&format!("porthole: allow it? [{}, n: no] ", choices.join(", ")));
        let lasting = Approve { period: Some(A_WHILE), ..Approve::default() };
        return match read_line(keys).await?.to_lowercase().as_str() {
            "y" | "yes" => Some(Approve::default()),
            "f" => Some(lasting),
            "h" if approval.may_allow_host => Some(Approve { whole_host: true, ..lasting }),
            "r" if may_add_rule => Some(Approve { add_rule: true, ..Approve::default() }),
            "n" | "no" => None,
            _ => continue,
        };
    }
}

/// Reads a line from a terminal in raw mode. `None` after Ctrl-C or Ctrl-D.
async fn read_line(keys: &mut mpsc::Receiver<Vec<u8>>) -> Option<String> {
    let mut line = String::new();
    loop {
        let chunk = keys.recv().await?;
        // A terminal's reply starts with one of these, and may quote text that the guest chose.
        for key in if chunk.iter().any(|byte| *byte == 0x1b || !byte.is_ascii()) { &[][..] } else { &chunk } {
            match key {
                b'\r' | b'\n' | 3 | 4 => {
                    write("\r\n");
                    return key.is_ascii_whitespace().then_some(line);
                }
                8 | 127 => line.pop().into_iter().for_each(|_| write("\x08 \x08")),
                _ if key.is_ascii_graphic() || *key == b' ' => {
                    line.push(char::from(*key));
                    write(&line[line.len() - 1..]);
                }
                _ => {}
            }
        }
    }
}

fn write(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
