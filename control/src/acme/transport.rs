//! The HTTP client under `instant_acme`. It bounds each response, and notes `Retry-After`, which that crate's errors
//! do not carry.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use instant_acme::{BodyWrapper, BytesResponse, HttpClient};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use porthole_runtime::tls;
use rustls::ClientConfig;
use tokio::time::timeout;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: usize = 1 << 20;
/// Let's Encrypt's longest rate limits span a week.
const MAX_RETRY_AFTER: SignedDuration = SignedDuration::from_hours(7 * 24);

#[derive(Clone)]
pub(super) struct Transport {
    client: tls::HttpClient<BodyWrapper<Bytes>>,
    retry_after: Arc<Mutex<RetryAfter>>,
}

/// The latest times that the authority has asked control to wait for.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct RetryAfter {
    /// A rate limit may be for one name, and a tenant's domain must not hold up the other names.
    pub(super) this_name: Option<Timestamp>,
    /// From a 503: the authority is overloaded.
    pub(super) all_names: Option<Timestamp>,
}

impl Transport {
    pub(super) fn new(tls: ClientConfig) -> Self {
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1().build();
        Self { client: Client::builder(TokioExecutor::new()).build(connector), retry_after: Arc::default() }
    }

    /// What the responses since the last call have asked for.
    pub(super) fn take_retry_after(&self) -> RetryAfter {
        std::mem::take(&mut self.retry_after.lock())
    }

    async fn send(self, request: Request<BodyWrapper<Bytes>>) -> Result<BytesResponse> {
        let ((mut head, body), now) = (self.client.request(request).await?.into_parts(), Timestamp::now());
        let delay = head.headers.remove(RETRY_AFTER).and_then(|value| parse_retry_after(&value, now));
        // `instant_acme` panics on a huge delay, and refuses renewal information that has none.
        head.headers.insert(RETRY_AFTER, delay.unwrap_or_default().as_secs().into());
        if let Some(delay) = delay {
            let mut noted = self.retry_after.lock();
            noted.this_name = noted.this_name.max(Some(now + delay));
            if head.status == StatusCode::SERVICE_UNAVAILABLE {
                noted.all_names = noted.all_names.max(Some(now + delay));
            }
        }
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(|error| anyhow!(error))?;
        Ok(Response::from_parts(head, Full::new(body.to_bytes())).into())
    }
}

impl HttpClient for Transport {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        let response = self.clone().send(request);
        Box::pin(async {
            let outcome =
                timeout(REQUEST_TIMEOUT, response).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
            outcome.map_err(|error| instant_acme::Error::Other(format!("{error:#}").into()))
        })
    }
}

/// The header is a number of seconds or a date. `None` if it asks for no wait.
fn parse_retry_after(value: &HeaderValue, now: Timestamp) -> Option<SignedDuration> {
    let text = value.to_str().ok()?.trim();
    let delay = match text.parse::<u64>() {
        Ok(seconds) => SignedDuration::from_secs(seconds.try_into().unwrap_or(i64::MAX)),
        Err(_) => Timestamp::try_from(httpdate::parse_http_date(text).ok()?).ok()?.duration_since(now),
    };
    delay.is_positive().then(|| delay.min(MAX_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_a_week() {
        let now = "2030-01-01T00:00:00Z".parse().unwrap();
        for (value, seconds) in [
            ("120", Some(120)),
            ("Tue, 01 Jan 2030 01:00:00 GMT", Some(3600)),
            ("18446744073709551615", Some(604_800)),
            ("Mon, 31 Dec 2029 00:00:00 GMT", None),
            ("-1", None),
        ] {
            let delay = parse_retry_after(&HeaderValue::from_static(value), now);
            assert_eq!(delay, seconds.map(SignedDuration::from_secs), "{value}");
        }
    }
}
