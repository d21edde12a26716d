//! Runs a request and its response through a chain of plugins, for both the gateway and the edge.

mod loader;
mod registry;

use std::sync::Arc;
use std::time::Instant;

use http::{Request, Response};
use porthole_config::Name;
use porthole_plugin_host::{Invocation, Outcome};
use porthole_runtime::metrics;
use tracing::{Instrument, trace_span};

pub(crate) use self::registry::{PluginRegistry, ResolvedPlugin};
use crate::TRACES;
use crate::proxy::Body;

/// The plugins for one request, in their configured order. Each plugin's future is boxed, so that requests without
/// plugins do not pay for its size.
#[derive(Default)]
pub(crate) struct Chain(pub(crate) Vec<Arc<Invocation>>);

/// Why a plugin has ended a request. The plugin host has already logged a `Failed`.
pub(crate) enum Stop {
    Responded(Response<Body>),
    Refused { reason: String, response: Option<Response<Body>> },
    Failed(Name),
}

impl Chain {
    pub(crate) async fn on_request(&self, mut request: Request<Body>) -> Result<Request<Body>, Stop> {
        for invocation in &self.0 {
            if invocation.apply_cached_edits(&mut request) {
                continue;
            }
            let outcome = Box::pin(run_instrumented(invocation, request)).await;
            request = match outcome.map_err(|_| failed(invocation))? {
                Outcome::Forward(request) => request,
                Outcome::Answer(response) => return Err(Stop::Responded(response)),
                Outcome::Refuse { reason, answer: response } => {
                    let reason = format!("the plugin `{}` refuses it: {reason}", invocation.name());
                    return Err(Stop::Refused { reason, response });
                }
            };
        }
        Ok(request)
    }

    /// A response passes through the plugins in reverse order.
    pub(crate) async fn on_response(&self, response: &mut Response<Body>) -> Result<(), Stop> {
        for invocation in self.0.iter().rev() {
            if invocation.watches(response) {
                Box::pin(invocation.on_response(response)).await.map_err(|_| failed(invocation))?;
            }
        }
        Ok(())
    }

    /// Finds a plugin that has failed. Call this when sending fails, since a plugin that filters the body may be the
    /// cause.
    pub(crate) fn failure(&self) -> Option<Stop> {
        self.0.iter().find(|invocation| invocation.has_failed()).map(|invocation| failed(invocation))
    }
}

async fn run_instrumented(
    invocation: &Arc<Invocation>,
    request: Request<Body>,
) -> Result<Outcome, impl Sized> {
    let started = Instant::now();
    let span = trace_span!(target: TRACES, "plugin", plugin = invocation.name().as_str());
    let outcome = invocation.on_request(request).instrument(span).await;
    metrics::PLUGINS.time(outcome.is_err().into(), started.elapsed());
    outcome
}

fn failed(invocation: &Invocation) -> Stop {
    Stop::Failed(invocation.name().clone())
}
