//! What the token of a GitHub `[[service]]` may be used for.

use serde::Deserialize;

use super::call::Call;
use super::glob::Glob;
use crate::request::github::{Owner, Reference, Target};
use crate::request::{Endpoint, Gap, Known, Reads, Surface};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Access {
    #[default]
    Read,
    Write,
}

#[derive(Debug, Clone)]
pub(super) struct GithubScope {
    pub(super) surface: Surface,
    /// Patterns for `owner/name`. Empty for all that the token can reach.
    pub(super) repositories: Vec<Glob>,
    pub(super) access: Access,
}

impl GithubScope {
    pub(super) fn add_reads(&self, method: &str, path: &[u8], reads: &mut Reads) {
        let restricts = self.access == Access::Read || !self.repositories.is_empty();
        Endpoint::of(self.surface, method, path)
            .filter(|_| restricts)
            .inspect(|endpoint| endpoint.add_reads(reads));
    }

    /// False for a request of another surface. A request that exceeds the scope is an error, which says why.
    pub(super) fn covers(&self, call @ Call { method, path, details, message, .. }: Call<'_>) -> Known<bool> {
        let Some(endpoint) = Endpoint::of(self.surface, method, path) else { return Ok(false) };
        if self.access == Access::Read && endpoint.writes(details, message)? {
            return Err(Gap::OutOfScope("the service may only read; `access = \"write\"` lets it write"));
        }
        for target in self.targets(call)? {
            let is_covered = match &target {
                Target::Repository(name) => self.lists(name),
                Target::Reference(reference) | Target::Participant(reference) => {
                    match details.github_owners.get(reference) {
                        Some(Owner::Repository(name)) => self.lists(name),
                        Some(Owner::Account) => matches!(target, Target::Participant(_)),
                        None if details.is_hypothetical => true,
                        None => return Err(Gap::NotRead),
                        Some(Owner::Unknown) => {
                            return Err(Gap::Unreadable(
                                "GitHub did not say which repository one of its ids belongs to",
                            ));
                        }
                    }
                }
            };
            if !is_covered {
                return Err(Gap::OutOfScope("it is not within the service's `repositories`"));
            }
        }
        Ok(true)
    }

    /// The ids that GitHub must resolve before [`Self::covers`] can decide.
    pub(super) fn references(&self, call: Call<'_>) -> impl Iterator<Item = Reference> + use<> {
        self.targets(call).into_iter().flatten().filter_map(|target| match target {
            Target::Reference(reference) | Target::Participant(reference) => Some(reference),
            Target::Repository(_) => None,
        })
    }

    /// Empty if any repository will do.
    fn targets(&self, Call { method, path, details, message, .. }: Call<'_>) -> Known<Vec<Target>> {
        let endpoint = Endpoint::of(self.surface, method, path).filter(|_| !self.repositories.is_empty());
        endpoint.map_or(Ok(Vec::new()), |endpoint| endpoint.targets(details, message).map(Vec::from_iter))
    }

    fn lists(&self, repository: &str) -> bool {
        self.repositories.iter().any(|pattern| pattern.matches_any_case(repository))
    }
}
