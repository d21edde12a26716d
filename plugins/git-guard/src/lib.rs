//! Allows git pushes over HTTP only to the listed branches and tags, and never allows a deletion.

mod push;

use std::io::Read;

use flate2::bufread::GzDecoder;
use percent_encoding::percent_decode_str;
use porthole_plugin::{Message, Outcome, Plugin, Refusal, Request, Result};

use crate::push::{Command, ParseError, Push};

/// How much of the body to buffer, at first and at most, to read the list of ref updates that starts a push. The
/// maximum also limits how much is decompressed.
const FIRST_READ_BYTES: u32 = 4096;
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
        let body = request.body();
        let decoded = match content_encoding(request).as_str() {
            "" | "identity" => None,
            "gzip" | "x-gzip" => Some(gunzip_start(&body)),
            _ => {
                return Ok(Outcome::refuse(
                    "a push can be checked only if it is uncompressed, or gzipped once",
                ));
            }
        };
        let push = match Push::read(decoded.as_ref().unwrap_or(&body)) {
            Ok(push) => push,
            Err(ParseError::Incomplete)
                if !request.is_body_whole() && body.len() < MAX_LIST_BYTES as usize =>
            {
                return Ok(Outcome::NeedBody(if body.is_empty() {
                    FIRST_READ_BYTES
                } else {
                    MAX_LIST_BYTES
                }));
            }
            Err(ParseError::Signed) => return Ok(Outcome::refuse("a signed push cannot be checked")),
            Err(_) => return Ok(Outcome::refuse("this push's commands are malformed, or too many")),
        };
        let refusals: Vec<_> = push.commands.iter().map(|command| self.refusal(command)).collect();
        let mut refused = push.commands.iter().zip(&refusals);
        let Some(reason) =
            refused.find_map(|(command, refusal)| Some(format!("{}: {}", command.name, refusal.as_ref()?)))
        else {
            return Ok(Outcome::Forward);
        };
        let headers = vec![("content-type".into(), b"application/x-git-receive-pack-result".into())];
        let answer = push.report(&refusals).map(|body| Message { status: 200, headers, body });
        Ok(Outcome::Refuse(Refusal { reason, answer }))
    }
}

impl GitGuard {
    /// Why a ref update is refused, or `None` if it is allowed.
    fn refusal(&self, command: &Command<'_>) -> Option<String> {
        let (kind, allowed, name) = match command.name.strip_prefix("refs/tags/") {
            Some(tag) => ("tags", &self.tags, Some(tag)),
            None => ("branches", &self.branches, command.name.strip_prefix("refs/heads/")),
        };
        let is_plain = |name: &&str| !name.contains("..");
        if command.is_deletion {
            Some("this sandbox may delete nothing".into())
        } else if name
            .filter(is_plain)
            .is_some_and(|name| allowed.iter().any(|pattern| glob_matches(pattern, name)))
        {
            None
        } else if allowed.is_empty() {
            Some(format!("this sandbox may push no {kind}"))
        } else {
            Some(format!("this sandbox may push only to the {kind} {}", allowed.join(", ")))
        }
    }
}

/// Whether a server might treat the request as a push, however its path or content type is encoded or capitalised.
fn may_be_push(request: &Request) -> bool {
    let types = request.headers().into_iter().filter(|(name, _)| name == "content-type");
    let mut hints: Vec<_> = types.map(|(_, value)| String::from_utf8_lossy(&value).into_owned()).collect();
    hints.push(percent_decode_str(&request.path()).decode_utf8_lossy().into_owned());
    hints.iter().any(|hint| hint.to_ascii_lowercase().contains("git-receive-pack"))
}

/// All `Content-Encoding` headers as one list, since servers differ in which of several they obey.
fn content_encoding(request: &Request) -> String {
    let headers = request.headers().into_iter().filter(|(name, _)| name == "content-encoding");
    let values: Vec<_> = headers.map(|(_, value)| value).collect();
    String::from_utf8_lossy(&values.join(&b',')).to_ascii_lowercase()
}

/// Decompresses the start of the first gzip member. git ignores later members and other servers read them, so the ref
/// updates must end within the first.
fn gunzip_start(body: &[u8]) -> Vec<u8> {
    let mut start = Vec::new();
    // An error is normal, as `body` is only a prefix. If the error comes too early, the ref updates do not parse.
    let _ = GzDecoder::new(body).take(MAX_LIST_BYTES.into()).read_to_end(&mut start);
    start
}

/// Glob matching in which `*` matches any text, including slashes.
fn glob_matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}
