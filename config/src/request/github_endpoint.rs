//! Finds out which repositories a request to GitHub touches, and whether it writes: over git, REST and GraphQL.

use super::details::Details;
use super::gap::{Gap, Known, in_scope};
use super::github::{Reference, Target, Targets, search};
use super::graphql::OperationType;
use super::json::Pointer;
use super::message::{Message, Reads};

/// The parts of a repository that hold its work. Writing to any other part, such as `transfer`, `forks`, `hooks` or
/// `keys`, could give its contents away.
const WRITABLE: [&str; 16] = [
    "actions/jobs",
    "actions/runs",
    "actions/workflows",
    "check-runs",
    "comments",
    "commits",
    "contents",
    "dispatches",
    "git",
    "issues",
    "labels",
    "merges",
    "milestones",
    "pulls",
    "releases",
    "statuses",
];
/// These say who the token belongs to, and nothing of any repository.
const GENERAL: [&str; 4] = ["", "meta", "rate_limit", "user"];
const LFS_OPERATION: &str = "/operation";

/// The kinds of request that GitHub serves. GitHub Enterprise Server has them all on one host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Surface {
    Git,
    /// REST and GraphQL.
    Api,
    /// Archives, raw files and releases, under `/OWNER/NAME/`.
    Files,
}

pub(crate) struct Endpoint<'a> {
    is_get: bool,
    kind: Kind<'a>,
}

enum Kind<'a> {
    Git {
        owner: &'a str,
        name: &'a str,
        rest: &'a str,
    },
    Graphql,
    /// The path without its prefix and its outer slashes.
    Rest(&'a str),
    Files(&'a str),
}

impl<'a> Endpoint<'a> {
    /// `None` if the request is not one of this surface's.
    pub(crate) fn of(surface: Surface, method: &str, path: &'a [u8]) -> Option<Self> {
        let (path, is_get) =
            (str::from_utf8(path).ok()?.strip_prefix('/')?, ["GET", "HEAD"].contains(&method));
        let git = match path.splitn(3, '/').collect::<Vec<_>>()[..] {
            ["api" | "repos" | "repositories", ..] => None,
            [owner, name, rest]
                if ["info/refs", "git-upload-pack", "git-receive-pack"].contains(&rest)
                    || rest.starts_with("info/lfs/") =>
            {
                Some(Kind::Git { owner, name: name.strip_suffix(".git").unwrap_or(name), rest })
            }
            _ => None,
        };
        let kind = match (surface, git) {
            (Surface::Git, git) => git?,
            (Surface::Api | Surface::Files, Some(_)) => return None,
            (Surface::Files, None) => is_get.then_some(Kind::Files(path))?,
            (Surface::Api, None) if ["graphql", "api/graphql"].contains(&path) => Kind::Graphql,
            (Surface::Api, None) => {
                let rest = ["api/v3/", "api/uploads/"].iter().find_map(|prefix| path.strip_prefix(prefix));
                Kind::Rest(rest.unwrap_or(path).trim_end_matches('/'))
            }
        };
        Some(Self { is_get, kind })
    }

    pub(crate) fn add_reads(&self, reads: &mut Reads) {
        match self.kind {
            Kind::Graphql => reads.graphql = true,
            Kind::Git { rest: "info/lfs/objects/batch", .. } => {
                reads.pointers.extend(LFS_OPERATION.parse::<Pointer>())
            }
            Kind::Git { .. } | Kind::Rest(_) | Kind::Files(_) => {}
        }
    }

    pub(crate) fn writes(&self, details: &Details, message: &Message) -> Known<bool> {
        Ok(match self.kind {
            Kind::Git { rest: "git-upload-pack", .. } => false,
            Kind::Git { rest: "info/refs", .. } if self.is_get => {
                let service = details.parameters.as_ref().map_err(|gap| *gap)?.single("service")?;
                service.is_some_and(|service| service != "git-upload-pack")
            }
            Kind::Git { rest: "info/lfs/objects/batch", .. } => {
                message.field(&LFS_OPERATION.parse().map_err(|_| Gap::NotRead)?)?.texts != ["download"]
            }
            Kind::Graphql => {
                message.operation()?.is_some_and(|operation| operation.operation_type != OperationType::Query)
            }
            Kind::Git { .. } | Kind::Rest(_) | Kind::Files(_) => !self.is_get,
        })
    }

    pub(crate) fn targets(&self, details: &Details, message: &Message) -> Known<Targets> {
        const NO_REPOSITORY: Gap =
            Gap::OutOfScope("the service is confined to `repositories`, and this names none");
        let path = match self.kind {
            Kind::Git { owner, name, .. } => return Ok([Target::repository(owner, name)?].into()),
            Kind::Graphql => return message.operation()?.ok_or(NO_REPOSITORY)?.github_targets.clone(),
            Kind::Files(path) => &format!("repos/{path}"),
            Kind::Rest(path) if self.is_get && GENERAL.contains(&path) => return Ok(Targets::new()),
            Kind::Rest("search/code" | "search/commits" | "search/issues") if self.is_get => {
                let query = details.parameters.as_ref().map_err(|gap| *gap)?.single("q")?;
                return search::targets(&query.unwrap_or_default());
            }
            Kind::Rest(path) => path,
        };
        let segments = Vec::from_iter(path.split('/'));
        let (target, rest) = match &segments[..] {
            ["repos", owner, name, rest @ ..] => (Target::repository(owner, name)?, rest),
            ["repositories", number, rest @ ..]
                if number.bytes().all(|byte| byte.is_ascii_digit()) && !number.starts_with('0') =>
            {
                (Target::Reference(Reference::Number(number.parse().map_err(|_| NO_REPOSITORY)?)), rest)
            }
            _ => return Err(NO_REPOSITORY),
        };
        let is_writable = WRITABLE.iter().any(|part| rest.starts_with(&Vec::from_iter(part.split('/'))));
        in_scope(
            self.is_get || is_writable,
            "the service is confined to `repositories`, whose settings it cannot change",
        )?;
        Ok([target].into())
    }
}
