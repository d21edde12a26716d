//! Plugins, as the gateway and the edge both run them.

mod loader;
mod store;

use std::sync::Arc;
use std::time::Instant;

use http::{Request, Response};
use porthole_config::Name;
use porthole_plugin_host::{Exchange, Outcome};
use porthole_runtime::metrics;
use tracing::{Instrument, trace_span};

pub(crate) use self::store::{PluginStore, ResolvedPlugin};
use crate::TRACES;
use crate::proxy::Body;

/// The plugins for one request, in the order written. Their work is boxed, for the sake of requests with none.
#[derive(Default)]
pub(crate) struct Chain(pub(crate) Vec<Arc<Exchange>>);

/// Why a request goes no further. A failure has been logged.
pub(crate) enum Stop {
    Responded(Response<Body>),
    Refused { reason: String, response: Option<Response<Body>> },
    Failed(Name),
}

impl Chain {
    pub(crate) async fn on_request(&self, mut request: Request<Body>) -> Result<Request<Body>, Stop> {
        for exchange in &self.0 {
            request = match Box::pin(observed(exchange, request))
                .await
                .map_err(|_| Stop::Failed(exchange.name().clone()))?
            {
                Outcome::Forward(request) => request,
                Outcome::Answer(answer) => return Err(Stop::Responded(answer)),
                Outcome::Refuse { reason, answer } => {
                    return Err(Stop::Refused {
                        reason: format!("the plugin `{}` refuses it: {reason}", exchange.name()),
                        response: answer,
                    });
                }
            };
        }
        Ok(request)
    }

    /// An answer meets them in the opposite order.
    pub(crate) async fn on_response(&self, response: &mut Response<Body>) -> Result<(), Stop> {
        for exchange in self.0.iter().rev() {
            Box::pin(exchange.on_response(response))
                .await
                .map_err(|_| Stop::Failed(exchange.name().clone()))?;
        }
        Ok(())
    }

    /// For when sending has failed, which a plugin that filters the body may have caused.
    pub(crate) fn failure(&self) -> Option<Stop> {
        self.0
            .iter()
            .find(|exchange| exchange.has_failed())
            .map(|exchange| Stop::Failed(exchange.name().clone()))
    }
}

async fn observed(exchange: &Arc<Exchange>, request: Request<Body>) -> Result<Outcome, impl Sized> {
    let (began, span) =
        (Instant::now(), trace_span!(target: TRACES, "plugin", plugin = exchange.name().as_str()));
    let outcome = exchange.on_request(request).instrument(span).await;
    metrics::PLUGINS.time(outcome.is_err().into(), began.elapsed());
    outcome
}
