//! Lets a push over HTTP through only to some branches and tags, and never a deletion.

mod push;

use percent_encoding::percent_decode_str;
use porthole_plugin::{Message, Outcome, Plugin, Refusal, Request, Result};

use crate::push::{Command, Push, Unread};

/// For the list of commands that a push starts with.
const FIRST_LOOK_BYTES: u32 = 4096;
const MAX_LIST_BYTES: u32 = 1 << 20;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GitGuard {
    branches: Vec<String>,
    #[serde(default)]
    tags: Vec<String>,
}

porthole_plugin::export!(GitGuard);

impl Plugin for GitGuard {
    fn check(&self) -> Result<()> {
        match self.branches.iter().chain(&self.tags).find(|name| name.starts_with("refs/")) {
            Some(name) => Err(format!("write {name:?} without its refs/heads/ or refs/tags/")),
            None => Ok(()),
        }
    }

    fn on_request(&self, request: &Request) -> Result<Outcome> {
        if !may_be_push(request) {
            return Ok(Outcome::Forward);
        }
        if request.header("content-encoding").is_some() {
            return Ok(Outcome::refuse("a push that is compressed as a whole cannot be checked"));
        }
        let body = request.body();
        let push = match Push::read(&body) {
            Ok(push) => push,
            Err(Unread::Short) if !request.is_body_whole() && body.len() < MAX_LIST_BYTES as usize => {
                return Ok(Outcome::NeedBody(if body.is_empty() {
                    FIRST_LOOK_BYTES
                } else {
                    MAX_LIST_BYTES
                }));
            }
            Err(Unread::Signed) => return Ok(Outcome::refuse("a signed push cannot be checked")),
            Err(_) => return Ok(Outcome::refuse("this push's commands are malformed, or too many")),
        };
        let objections: Vec<_> = push.commands.iter().map(|command| self.objection(command)).collect();
        let mut objected = push.commands.iter().zip(&objections);
        let Some(reason) = objected
            .find_map(|(command, objection)| Some(format!("{}: {}", command.name, objection.as_ref()?)))
        else {
            return Ok(Outcome::Forward);
        };
        let headers = vec![("content-type".into(), b"application/x-git-receive-pack-result".into())];
        let answer = push.report(&objections).map(|body| Message { status: 200, headers, body });
        Ok(Outcome::Refuse(Refusal { reason, answer }))
    }
}

impl GitGuard {
    fn objection(&self, command: &Command<'_>) -> Option<String> {
        let (kind, allowed, name) = match command.name.strip_prefix("refs/tags/") {
            Some(tag) => ("tags", &self.tags, Some(tag)),
            None => ("branches", &self.branches, command.name.strip_prefix("refs/heads/")),
        };
        let is_plain = |name: &&str| !name.contains("..");
        if command.is_deletion {
            Some("this sandbox may delete nothing".into())
        } else if name.filter(is_plain).is_some_and(|name| allowed.iter().any(|pattern| fits(pattern, name)))
        {
            None
        } else if allowed.is_empty() {
            Some(format!("this sandbox may push no {kind}"))
        } else {
            Some(format!("this sandbox may push only to the {kind} {}", allowed.join(", ")))
        }
    }
}

/// Whatever a server might take for one, however it is spelled.
fn may_be_push(request: &Request) -> bool {
    let types = request.headers().into_iter().filter(|(name, _)| name == "content-type");
    let mut signs: Vec<_> = types.map(|(_, value)| String::from_utf8_lossy(&value).into_owned()).collect();
    signs.push(percent_decode_str(&request.path()).decode_utf8_lossy().into_owned());
    signs.iter().any(|sign| sign.to_ascii_lowercase().contains("git-receive-pack"))
}

/// `*` stands for anything, slashes too.
fn fits(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}
