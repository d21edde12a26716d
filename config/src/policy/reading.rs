//! Tells the gateway which parts of a request the rules of a sandbox's policy and of the ceiling need.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::call::Call;
use super::conditions::Conditions;
use super::{Attempt, Content, Evaluator, Outcome, RequestLine};
use crate::request::github::Reference;
use crate::request::{Details, Reads};

impl Evaluator {
    /// `None` if the method and path decide, as they do for every host without a rule that reads more.
    pub fn reads(&self, attempt: &Attempt) -> Option<Reads> {
        let mut reads = None;
        self.for_each_condition(attempt, |conditions, method, path| {
            conditions.add_reads(method, path, reads.get_or_insert_default())
        });
        reads
    }

    /// The ids in a request that GitHub must resolve, for a service that is confined to repositories.
    pub fn github_references(&self, attempt: &Attempt, details: &Details) -> BTreeSet<Reference> {
        let mut references = BTreeSet::new();
        self.for_each_condition(attempt, |conditions, method, path| {
            if let Some(scope) = &conditions.github {
                references.extend(Call::all(method, path, details).flat_map(|call| scope.references(call)));
            }
        });
        references
    }

    /// Whether a call of this tool could pass, at the MCP server that `attempt` is a request to.
    pub fn may_call_tool(&self, attempt: &Attempt, tool: &str) -> bool {
        let (Content::Request(line), Some(own)) = (&attempt.content, &attempt.details) else { return false };
        let (parameters, headers) = (own.parameters.clone(), own.headers.clone());
        let details = Details { parameters, headers, ..Details::hypothetical(&[tool.into()], &[]) };
        let content = RequestLine::new("POST", &line.path).into();
        match self.evaluate(&Attempt { content, details: Some(Arc::new(details)), ..attempt.clone() }).outcome
        {
            Outcome::Allowed | Outcome::Audited | Outcome::Asked => true,
            Outcome::Denied => false,
        }
    }

    /// Whether an `[[ask]]` rule has `cidrs`, so that the verdict on a name can depend on its address.
    pub fn asks_about_addresses(&self) -> bool {
        self.policy
            .iter()
            .chain(&self.ceiling)
            .any(|policy| policy.tables.ask.networks.networks().next().is_some())
    }

    /// Visits the rules that match some interpretation of the request's method and path.
    fn for_each_condition(&self, attempt: &Attempt, mut visit: impl FnMut(&Conditions, &str, &[u8])) {
        let Content::Request(line) = &attempt.content else { return };
        let layers = self.policy.iter().chain(&self.ceiling).map(|policy| &policy.tables);
        let tables = layers
            .filter(|tables| tables.has_conditions)
            .flat_map(|tables| [&tables.allow, &tables.ask_overrides, &tables.deny]);
        for rules in tables
            .map(|table| table.matching(attempt))
            .filter(|rules| rules.best(|rules| rules.filtered).is_some())
        {
            for (method, path) in line.interpretations().unwrap_or_default() {
                rules.conditions(&method, &path).for_each(|conditions| visit(conditions, &method, &path));
            }
        }
    }
}
