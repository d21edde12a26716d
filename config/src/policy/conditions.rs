//! The keys of a rule that match a request's query, headers or body.
//!
//! A rule that allows must hold for every reading of a request, and a rule that denies or asks needs only one.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::call::Call;
use super::github_scope::GithubScope;
use super::glob::Glob;
use super::list::List;
use crate::Invalid;
use crate::request::{Gap, Known, McpMessage, OperationType, Pointer, Reads, Values};

/// A value with more comma-separated items than this matches every deny and ask rule.
const MAX_ITEMS: usize = 1000;

#[derive(Debug, Clone, Default)]
pub(super) struct Conditions {
    pub(super) query: BTreeMap<String, List<Glob>>,
    pub(super) headers: BTreeMap<String, List<Glob>>,
    pub(super) json: BTreeMap<Pointer, List<Glob>>,
    pub(super) mcp_tools: List<Glob>,
    pub(super) graphql: Option<GraphqlCondition>,
    /// Only in the rules of a `[[service]]`.
    pub(super) github: Option<GithubScope>,
    /// Whether the rule has `paths`, which then say where the MCP server is.
    pub(super) has_paths: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table such as { operations = [\"query\"], fields = [\"repository\"] }"
)]
pub(super) struct GraphqlCondition {
    operations: List<OperationType>,
    fields: List<Glob>,
}

impl Conditions {
    pub(super) fn is_empty(&self) -> bool {
        let Self { query, headers, json, mcp_tools, graphql, github, has_paths: _ } = self;
        query.is_empty()
            && headers.is_empty()
            && json.is_empty()
            && mcp_tools.is_empty()
            && graphql.is_none()
            && github.is_none()
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        let is_field = |field: &Glob| {
            field.as_str().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_*".contains(&byte))
        };
        if let Some(name) = self.headers.keys().find(|name| name.parse::<http::HeaderName>().is_err()) {
            bail!("{name:?} is not the name of a header");
        } else if let Some(field) =
            self.graphql.iter().flat_map(|graphql| graphql.fields.iter()).find(|field| !is_field(field))
        {
            bail!(
                "{:?} is not the name of a GraphQL field: write one name, without its parents",
                field.as_str()
            );
        } else if !self.mcp_tools.is_empty() && self.graphql.is_some() {
            bail!("no request is both MCP and GraphQL: put `mcp_tools` and `graphql` in rules of their own");
        }
        Ok(())
    }

    pub(super) fn add_reads(&self, method: &str, path: &[u8], reads: &mut Reads) {
        let Self { query, headers: _, json, mcp_tools, graphql, github, has_paths: _ } = self;
        reads.parameters |= !query.is_empty();
        reads.pointers.extend(json.keys().cloned());
        reads.mcp |= !mcp_tools.is_empty();
        reads.graphql |= graphql.is_some();
        github.iter().for_each(|scope| scope.add_reads(method, path, reads));
    }

    /// For a rule that allows.
    pub(super) fn always_hold(&self, call: Call<'_>) -> Known<bool> {
        let all_match = |values: &Values, patterns: &[Glob]| {
            let is_matched = |text: &String| patterns.iter().any(|pattern| pattern.matches(text));
            values.is_present && !values.has_structure && values.texts.iter().all(is_matched)
        };
        let mcp = (!self.mcp_tools.is_empty()).then(|| self.allows_mcp(call));
        let graphql = self.graphql.as_ref().map(|condition| condition.allows(call));
        let github = self.github.as_ref().map(|scope| scope.covers(call));
        all(
            self.on_values(call, all_match, all_match).chain(mcp).chain(graphql).chain(github),
            call.details.is_hypothetical.then_some(true),
        )
    }

    /// Names the part of a request for which [`Self::always_hold`] is false.
    pub(super) fn describe_mismatch(&self, call: Call<'_>) -> &'static str {
        let fails = |part: Self| part.always_hold(call) == Ok(false);
        if fails(Self { query: self.query.clone(), ..Self::default() }) {
            "no rule allows this query string"
        } else if fails(Self { headers: self.headers.clone(), ..Self::default() }) {
            "no rule allows these headers"
        } else if fails(Self { json: self.json.clone(), ..Self::default() }) {
            "no rule allows the values in this JSON body"
        } else if self.graphql.is_some() {
            "no rule allows this GraphQL operation"
        } else if self.github.is_some() {
            "the GitHub service does not cover this request"
        } else if call.message.tool().is_some() {
            "no rule allows this MCP tool"
        } else {
            "it is not an MCP message that `mcp_tools` allows"
        }
    }

    /// For a rule that denies or asks. Ignores case, as some servers do.
    pub(super) fn may_hold(&self, call: Call<'_>) -> Known<bool> {
        let any_matches = |values: &Values, patterns: &[Glob]| {
            values.has_structure || values.texts.iter().any(|text| matches_any_case(patterns, text))
        };
        // Servers read `a, b` in a header or parameter as two values.
        let any_item_matches = |values: &Values, patterns: &[Glob]| {
            let mut items = values.texts.iter().flat_map(|text| text.split(',')).enumerate();
            any_matches(values, patterns)
                || items.any(|(index, item)| index >= MAX_ITEMS || matches_any_case(patterns, item.trim()))
        };
        let mcp = (!self.mcp_tools.is_empty()).then(|| {
            call.message.mcp.as_ref().map_err(|gap| *gap)?;
            Ok(call.message.tool().is_some_and(|tool| matches_any_case(&self.mcp_tools, tool)))
        });
        let graphql = self.graphql.as_ref().map(|condition| condition.restricts(call));
        all(
            self.on_values(call, any_item_matches, any_matches).chain(mcp).chain(graphql),
            call.details.is_hypothetical.then_some(false),
        )
    }

    fn on_values(
        &self,
        Call { details, message, .. }: Call<'_>,
        holds: impl Fn(&Values, &[Glob]) -> bool + Copy,
        holds_in_json: impl Fn(&Values, &[Glob]) -> bool + Copy,
    ) -> impl Iterator<Item = Known<bool>> {
        let query = self.query.iter().map(move |(name, patterns)| {
            Ok(holds(&details.parameters.as_ref().map_err(|gap| *gap)?.values(name), patterns))
        });
        let headers = self.headers.iter().map(move |(name, patterns)| {
            let headers = details.headers.as_ref().map_err(|gap| *gap)?;
            Ok(holds(&Values::of_header(headers, &name.to_ascii_lowercase()), patterns))
        });
        let json = self
            .json
            .iter()
            .map(move |(pointer, patterns)| Ok(holds_in_json(message.field(pointer)?, patterns)));
        query.chain(headers).chain(json)
    }

    fn allows_mcp(&self, Call { method, path, message, .. }: Call<'_>) -> Known<bool> {
        Ok(match message.mcp.as_ref().map_err(|gap| *gap)? {
            Some(McpMessage::CallTool(tool)) => {
                method == "POST" && self.mcp_tools.iter().any(|pattern| pattern.matches(tool))
            }
            Some(McpMessage::ListTools | McpMessage::Session) => method == "POST",
            Some(McpMessage::Bodiless) => {
                let is_usual = [&b"/mcp"[..], b"/mcp/", b"/sse"].iter().any(|ending| path.ends_with(ending));
                ["GET", "DELETE"].contains(&method) && (self.has_paths || is_usual)
            }
            Some(McpMessage::Other) | None => false,
        })
    }
}

impl GraphqlCondition {
    fn covers(&self, operation_type: OperationType) -> bool {
        self.operations.is_empty() || self.operations.contains(&operation_type)
    }

    fn allows(&self, Call { method, message, field, .. }: Call<'_>) -> Known<bool> {
        let Some((operation, field)) = message.operation()?.zip(field) else { return Ok(false) };
        let is_listed = self.fields.is_empty()
            || field == "__typename"
            || self.fields.iter().any(|pattern| pattern.matches(field));
        Ok(["GET", "POST"].contains(&method) && self.covers(operation.operation_type) && is_listed)
    }

    fn restricts(&self, Call { message, field, .. }: Call<'_>) -> Known<bool> {
        let Some(operation) = message.operation()? else { return Ok(false) };
        let mut fields = field.into_iter().chain(operation.nested_fields.iter().map(String::as_str));
        Ok(self.covers(operation.operation_type)
            && (self.fields.is_empty() || fields.any(|field| matches_any_case(&self.fields, field))))
    }
}

fn matches_any_case(patterns: &[Glob], text: &str) -> bool {
    patterns.iter().any(|pattern| pattern.matches_any_case(text))
}

/// One condition that fails decides, whatever cannot be read. `if_not_read` stands for a part that was not read.
fn all(conditions: impl Iterator<Item = Known<bool>>, if_not_read: Option<bool>) -> Known<bool> {
    let mut result = Ok(true);
    for condition in conditions {
        match condition.or_else(|gap| if_not_read.filter(|_| gap == Gap::NotRead).ok_or(gap)) {
            Ok(true) => {}
            Ok(false) => return Ok(false),
            Err(gap) => result = result.and(Err(gap)),
        }
    }
    result
}
