//! Tests of the SDK's token cache, through the shipped `oauth2` plugin.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Response;

use super::*;

const INJECTION: &str = "fetch = ['id.test']\nconfig = { grant = 'client_credentials', client_id = 'a', token_url = 'https://id.test/' }";

/// A mock token endpoint, whose tokens last 100 seconds on a clock that the test sets.
#[derive(Default)]
struct Endpoint {
    seconds: AtomicU64,
    calls: AtomicU64,
    is_down: AtomicBool,
    /// If set, the first call gets 503 with this `Retry-After`.
    retry_after: Option<&'static str>,
}

impl HostServices for Endpoint {
    fn secret(&self, _: &str) -> Option<Secret> {
        Some(Secret::new("hush-hush".into()))
    }

    fn fetch(&self, _: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, String>> {
        let answer = format!(
            r#"{{"access_token": "t{}", "expires_in": "100"}}"#,
            self.calls.fetch_add(1, Relaxed) + 1
        );
        let busy = self.retry_after.filter(|_| self.calls.load(Relaxed) == 1);
        std::future::ready(if self.is_down.load(Relaxed) {
            Err("down".into())
        } else if let Some(wait) = busy {
            Ok(Response::builder().status(503).header("retry-after", wait).body(Bytes::new()).unwrap())
        } else {
            Ok(Response::new(answer.into()))
        })
        .boxed()
    }

    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(self.seconds.load(Relaxed))
    }
}

#[tokio::test]
async fn a_token_is_cached_renewed_early_and_used_until_expiry_if_renewal_fails() {
    let (endpoint, memory) = (Arc::new(Endpoint::default()), Arc::new(InjectionState::default()));
    for (seconds, is_down, status, expected) in [
        (0, false, 200, "Bearer t1"),
        (79, false, 200, "Bearer t1"),
        (80, false, 401, "Bearer t2"),
        (81, false, 401, "Bearer t3"),
        (82, false, 200, "Bearer t3"),
        (170, true, 200, "Bearer t3"),
        (181, true, 200, "down"),
        (182, false, 200, "down"),
        (183, false, 200, "Bearer t6"),
    ] {
        endpoint.seconds.store(seconds, Relaxed);
        endpoint.is_down.store(is_down, Relaxed);
        let grant = Grant {
            memory: Arc::clone(&memory),
            services: endpoint.clone(),
            ..grant(INJECTION, &[("client_secret", "")])
        };
        let invocation = Invocation::new(plugin("oauth2"), grant);
        let sent = forwarded(&invocation, request("GET /", &[], "")).await;
        assert_eq!(
            sent.map_or_else(|error| error, |sent| values(&sent, "authorization").concat()),
            expected,
            "at {seconds} s"
        );
        invocation
            .on_response(&mut Response::builder().status(status).body(crate::Body::default()).unwrap())
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn retry_after_is_seconds_or_a_date_and_is_obeyed_for_at_most_an_hour() {
    for (header, wait) in
        [("30", 30), ("Thu, 01 Jan 1970 00:02:00 GMT", 110), ("99999999999", 3600), ("0", 2), ("soon", 2)]
    {
        let endpoint = Arc::new(Endpoint { retry_after: Some(header), ..Endpoint::default() });
        let memory = Arc::new(InjectionState::default());
        for (elapsed, passes) in [(0, false), (wait - 1, false), (wait, true)] {
            endpoint.seconds.store(10 + elapsed, Relaxed);
            let grant = Grant {
                memory: Arc::clone(&memory),
                services: endpoint.clone(),
                ..grant(INJECTION, &[("client_secret", "")])
            };
            let sent = forwarded(&Invocation::new(plugin("oauth2"), grant), request("GET /", &[], "")).await;
            assert_eq!(sent.is_ok(), passes, "{header}, after {elapsed} s");
        }
    }
}
