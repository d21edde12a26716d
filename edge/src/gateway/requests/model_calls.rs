//! Prepares a call to a model API for counting its tokens.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use porthole_config::policy::{Cause, Content};
use porthole_config::request::{Head, ModelCall, ModelEndpoint};

use super::buffered_body::{self, BufferedBody};
use crate::gateway::egress_attempt::EgressAttempt;
use crate::gateway::tokens::MeteredCall;
use crate::proxy::failure::Failure;

/// Sets `metered` if the request calls a model. Under a token budget, refuses a request whose tokens could not be counted.
pub(super) async fn read(
    egress: &mut EgressAttempt,
    head: &mut Parts,
    body: &mut BufferedBody,
    metered: &mut Option<MeteredCall>,
) -> Result<(), Failure> {
    let rules = Arc::clone(&egress.rules);
    let mut injections = egress.running_injections(&rules);
    injections.retain(|injection| injection.counts_tokens());
    let (Content::Request(line), false) = (&egress.attempt.content, injections.is_empty()) else {
        return Ok(());
    };
    let has_budget =
        injections.iter().any(|injection| injection.budget.is_some_and(|budget| budget.tokens.is_some()));
    let call = match ModelEndpoint::of(
        &line.method,
        !line.overrides.is_empty(),
        Head { uri: &head.uri, headers: &head.headers },
    ) {
        Ok(ModelEndpoint::Free) => return Ok(()),
        Ok(endpoint) => {
            let (decoded, uri, headers) =
                (body.decoded(egress, &head.headers).await?, head.uri.clone(), head.headers.clone());
            let bytes = decoded.as_ref().map_or(0, Bytes::len);
            let read = move || ModelCall::read(endpoint, Head { uri: &uri, headers: &headers }, &decoded?);
            buffered_body::parse(&egress.sandbox, bytes, read).await.map(|call| (call, bytes))
        }
        Err(gap) => Err(gap),
    };
    match call {
        Ok((ModelCall { model, output_tokens, body_with_usage }, request_bytes)) => {
            let hides_usage =
                body_with_usage.is_some() || metered.as_ref().is_some_and(|call| call.hides_usage);
            if let Some(Err(gap)) =
                body_with_usage.map(|text| body.replace(&egress.sandbox, &mut head.headers, text.as_bytes()))
            {
                return Err(egress.refuse(Cause::Limit, gap.reason()));
            }
            *metered = Some(MeteredCall { model, request_bytes, output_tokens, hides_usage });
            Ok(())
        }
        Err(gap) if has_budget => {
            Err(egress.refuse(Cause::Unreadable, format!("it is under a token budget, but {}", gap.reason())))
        }
        Err(_) => Ok(()),
    }
}
