//! Exports the egress log by OTLP over HTTP, in order. The log itself is the queue, so an outage of the receiver or a
//! restart of control loses nothing that the log still has.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceResponse;
use percent_encoding::percent_decode_str;
use porthole_config::settings::Settings;
use porthole_runtime::tls::{self, HttpClient};
use prost::Message;
use tokio::time::{sleep, timeout};

use super::connections::Log;
use super::export_cursor::StoredEntry;
use super::otlp;

/// The first of these that is set lists headers as `NAME=VALUE,…`, with the values percent-encoded.
const HEADER_VARIABLES: [&str; 2] = ["OTEL_EXPORTER_OTLP_LOGS_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS"];
const MAX_ENTRIES: u32 = 1000;
const MAX_RESPONSE_BYTES: usize = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Exporter {
    url: Uri,
    headers: HeaderMap,
    client: HttpClient<Full<Bytes>>,
    /// The most entries in a request. It shrinks for a receiver that finds a request too large.
    limit: u32,
}

impl Exporter {
    /// Reads the operator's root certificates, so call this before dropping privileges.
    pub(crate) fn new(settings: &Settings) -> anyhow::Result<Option<Self>> {
        let Some(url) = &settings.telemetry.egress_log else { return Ok(None) };
        let has_login = url.0.authority().is_some_and(|authority| authority.as_str().contains('@'));
        ensure!(
            !has_login,
            "[telemetry] egress_log cannot hold a login; send it as a header, with {}",
            HEADER_VARIABLES[1]
        );
        let set = HEADER_VARIABLES.iter().find_map(|name| Some((name, std::env::var(name).ok()?)));
        let headers = set.map(|(name, list)| {
            parse_headers(&list).with_context(|| format!("expected NAME=VALUE,… in {name}"))
        });
        let client = tls::http_client(tls::client_config(tls::roots_with(&settings.gateway.extra_roots)?));
        Ok(Some(Self {
            url: url.0.clone(),
            headers: headers.transpose()?.unwrap_or_default(),
            client,
            limit: MAX_ENTRIES,
        }))
    }

    /// Every control runs this. They take turns, and a standby goes before the leader.
    pub(crate) async fn keep_exporting(mut self, log: Arc<Log>, is_standby: bool) {
        let (mut backoff, mut last_failure) = (INTERVAL, None);
        loop {
            match self.export_next(&log, is_standby).await {
                Ok(has_more) => {
                    if last_failure.take().is_some() {
                        tracing::info!("the export of the egress log has stopped failing");
                    }
                    backoff = INTERVAL;
                    sleep(if has_more { Duration::ZERO } else { INTERVAL }).await;
                }
                Err(error) => {
                    let failure = format!("{error:#}");
                    if last_failure.replace(failure.clone()).as_ref() != Some(&failure) {
                        let (host, path) = (self.url.host().unwrap_or_default(), self.url.path());
                        tracing::warn!(
                            host,
                            path,
                            "cannot export the egress log, and will keep trying: {failure}"
                        );
                    }
                    sleep(backoff).await;
                    backoff = MAX_BACKOFF.min(2 * backoff);
                }
            }
        }
    }

    /// Returns whether more entries may be waiting.
    async fn export_next(&mut self, log: &Log, is_standby: bool) -> anyhow::Result<bool> {
        if log.read(|log| log.count_unexported()).await? == 0 {
            return Ok(false);
        }
        let Some(after) = log.write(move |log| log.lease_export(is_standby)).await? else { return Ok(false) };
        let limit = self.limit;
        let entries = log.read(move |log| log.entries_after(after, limit)).await?;
        let is_done = self.send(&entries).await;
        let last = entries.last().filter(|_| matches!(is_done, Ok(true))).map(|entry| entry.id);
        log.write(move |log| log.release_export(last.unwrap_or(after))).await?;
        if let Some(lost @ 1..) = last.filter(|_| after > 0).map(|last| last - after - entries.len() as i64) {
            tracing::warn!(
                entries = lost,
                "the egress log deleted entries before they were exported; see [log] max_size"
            );
        }
        Ok(!is_done? || entries.len() == limit as usize)
    }

    /// Returns false if the entries must be sent again at once, in smaller requests.
    async fn send(&mut self, entries: &[StoredEntry]) -> anyhow::Result<bool> {
        let mut request = Request::post(&self.url).body(Full::from(otlp::encode(entries)))?;
        request.headers_mut().clone_from(&self.headers);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        let exchange = async {
            let (head, body) = self.client.request(request).await?.into_parts();
            let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
            // A server that is no receiver, or that expects TLS, answers 400 with text.
            let kind = head.headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
            anyhow::Ok((
                head.status,
                kind.is_some_and(|kind| kind.starts_with(b"application/")),
                body.map(|body| body.to_bytes()).unwrap_or_default(),
            ))
        };
        let rejected = match timeout(TIMEOUT, exchange).await.context("the receiver does not respond")?? {
            (status, _, body) if status.is_success() => {
                self.limit = MAX_ENTRIES.min(self.limit + self.limit.div_ceil(10));
                let partial =
                    ExportLogsServiceResponse::decode(body).ok().and_then(|body| body.partial_success);
                partial.map_or(0, |partial| partial.rejected_log_records)
            }
            (StatusCode::PAYLOAD_TOO_LARGE, ..) if entries.len() > 1 => {
                self.limit = entries.len() as u32 / 2;
                return Ok(false);
            }
            // OTLP forbids a retry, which would also hold up every later entry.
            (StatusCode::BAD_REQUEST, true, _) => entries.len() as i64,
            (StatusCode::NOT_FOUND, ..) => {
                bail!("the receiver responded with 404; its path is usually /v1/logs")
            }
            (status, ..) => bail!("the receiver responded with {status}"),
        };
        if rejected > 0 {
            let [first, last] = [entries.first(), entries.last()].map(|entry| entry.map(|entry| entry.id));
            tracing::error!(
                entries = rejected,
                first,
                last,
                "the receiver of the egress log has rejected entries as invalid"
            );
        }
        Ok(true)
    }
}

fn parse_headers(list: &str) -> Option<HeaderMap> {
    let parse = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let value = HeaderValue::from_bytes(&Vec::from_iter(percent_decode_str(value.trim())));
        Some((name.trim().parse::<HeaderName>().ok()?, value.ok()?))
    };
    list.split(',').filter(|pair| !pair.trim().is_empty()).map(parse).collect()
}

#[cfg(test)]
mod tests {
    use axum::routing::post;
    use jiff::Timestamp;
    use porthole_config::log::{Entry, Event, Protocol};

    use super::*;
    use crate::testing::name;

    /// What `send` returns for two entries, and the limit that it leaves.
    async fn outcome(status: StatusCode, kind: &'static str) -> (Option<bool>, u32) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut settings = Settings::default();
        settings.telemetry.egress_log = format!("http://{}/", listener.local_addr().unwrap()).parse().ok();
        let receiver =
            axum::Router::new().route("/", post(async move |_: Bytes| (status, [(CONTENT_TYPE, kind)])));
        tokio::spawn(axum::serve(listener, receiver).into_future());
        let entries = [1, 2].map(|id| {
            let (time, sandbox_id, event) =
                (Timestamp::now(), crate::random::id(), Event::new(Protocol::Dns, None, None));
            let entry = Entry { time, sandbox: name("a"), sandbox_id, policy: None, event, count: 1 };
            StoredEntry { id, tenant: name("a"), entry }
        });
        let mut exporter = Exporter::new(&settings).unwrap().unwrap();
        (exporter.send(&entries).await.ok(), exporter.limit)
    }

    #[tokio::test]
    async fn only_a_receivers_own_rejection_gives_entries_up() {
        assert_eq!(outcome(StatusCode::BAD_REQUEST, "application/x-protobuf").await.0, Some(true));
        assert_eq!(outcome(StatusCode::BAD_REQUEST, "text/html").await.0, None);
        assert_eq!(outcome(StatusCode::UNAUTHORIZED, "application/json").await.0, None);
        assert_eq!(outcome(StatusCode::PAYLOAD_TOO_LARGE, "text/html").await, (Some(false), 1));
    }
}
