//! Leaves the tools that a policy denies out of an MCP server's responses to `tools/list`.

use std::sync::Arc;

use http::Response;
use porthole_config::request::filter_tool_list;

use crate::gateway::egress_attempt::EgressAttempt;
use crate::proxy::{Body, rewrite};

/// A stream can outlast the rules, so each list is filtered by the rules of its time.
pub(super) fn filter(response: Response<Body>, egress: &EgressAttempt) -> Response<Body> {
    let (sandbox, attempt) = (Arc::clone(&egress.sandbox), egress.attempt.clone());
    rewrite::json_messages(response, move |message| {
        let rules = sandbox.rules();
        filter_tool_list(message, |tool| rules.evaluator.may_call_tool(&attempt, tool))
            .map_or(rewrite::Edit::Keep, rewrite::Edit::Replace)
    })
}
