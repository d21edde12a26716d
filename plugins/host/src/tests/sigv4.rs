//! Tests of the shipped `aws-sigv4` plugin.

use std::fs;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use super::*;

const SUITE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/data/sigv4");
/// The suite's cases that the `http` crate cannot represent: a folded header, or a space in the request target.
const INEXPRESSIBLE: [&str; 3] =
    ["get-header-value-multiline", "get-space-normalized", "get-space-unnormalized"];
const SUITE_TIME: (&str, u64) = ("2015-08-30T12:36:00Z", 1_440_938_160);
const GUEST_AUTHORIZATION: &str = "AWS4-HMAC-SHA256 Credential=porthole-placeholder-a/20010101/us-east-1/SERVICE/aws4_request, SignedHeaders=HEADERS, Signature=0";

fn grant(rest: &str, secrets: &[(&str, &str)]) -> Grant {
    Grant { placeholder: Some("porthole-placeholder-a".into()), ..super::grant(rest, secrets) }
}

struct AtSuiteTime(Arc<dyn HostServices>);

impl HostServices for AtSuiteTime {
    fn secret(&self, name: &str) -> Option<Secret> {
        self.0.secret(name)
    }

    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(SUITE_TIME.1)
    }
}

#[tokio::test]
#[ignore = "needs Amazon's cases in ../shared/data/sigv4; ./dev test runs it where they are"]
async fn it_passes_amazons_suite() {
    let mut cases: Vec<_> =
        fs::read_dir(SUITE).unwrap().map(|case| case.unwrap().path()).filter(|case| case.is_dir()).collect();
    cases.retain(|case| !INEXPRESSIBLE.iter().any(|name| case.ends_with(name)));
    assert!(cases.len() >= 30);
    for case in cases {
        let read = |file: &str| fs::read_to_string(case.join(file)).unwrap();
        let (context, signed): (Value, _) =
            (serde_json::from_str(&read("context.json")).unwrap(), read("header-signed-request.txt"));
        assert_eq!(context["timestamp"], SUITE_TIME.0);
        let (head, body) = signed.split_once("\n\n").unwrap();
        let mut headers: Vec<_> = head.lines().skip(1).map(|line| line.split_once(':').unwrap()).collect();
        let (_, expected) = headers.pop().unwrap();

        // The guest's signature has neither the real key, nor the session token, nor the right time.
        let names = expected.split_once("SignedHeaders=").unwrap().1.split(',').next().unwrap();
        let from_guest = GUEST_AUTHORIZATION
            .replace("SERVICE", context["service"].as_str().unwrap())
            .replace("HEADERS", names);
        headers.retain(|(name, _)| !["X-Amz-Date", "X-Amz-Security-Token"].contains(name));
        headers.extend([("authorization", &*from_guest), ("x-amz-date", "20010101T000000Z")]);
        let secrets = [
            ("access_key_id", "access_key_id"),
            ("secret_access_key", "secret_access_key"),
            ("session_token", "token"),
        ];
        let mut secrets: Vec<_> = secrets
            .iter()
            .filter_map(|(name, field)| Some((*name, context["credentials"][field].as_str()?)))
            .collect();
        let token = head.lines().find_map(|line| line.strip_prefix("X-Amz-Security-Token:"));
        secrets.extend(token.filter(|_| secrets.len() == 2).map(|token| ("session_token", token)));

        let config = format!(
            "config = {{ normalize_path = {}, sign_session_token = {} }}",
            context["normalize"],
            context["omit_session_token"] != true
        );
        let grant = grant(&config, &secrets);
        let grant = Grant { services: Arc::new(AtSuiteTime(Arc::clone(&grant.services))), ..grant };
        let line = head.lines().next().unwrap().trim_end_matches(" HTTP/1.1");
        let sent =
            forwarded(&Invocation::new(plugin("aws-sigv4"), grant), request(line, &headers, body.to_owned()))
                .await
                .unwrap();
        assert_eq!(values(&sent, "authorization"), [expected], "{}", case.display());
        assert_eq!(values(&sent, "x-amz-security-token"), Vec::from_iter(token));
    }
}

#[tokio::test]
async fn it_signs_only_for_its_own_service_and_only_whole_chunks() {
    let sign = async |service: &str, body: String| {
        let grant =
            grant("config = { service = 's3' }", &[("access_key_id", "id"), ("secret_access_key", "key")]);
        let from_guest = GUEST_AUTHORIZATION.replace("SERVICE", service);
        let headers =
            [("authorization", &*from_guest), ("x-amz-content-sha256", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD")];
        let sent =
            forwarded(&Invocation::new(plugin("aws-sigv4"), grant), request("PUT /", &headers, body)).await?;
        sent.into_body().collect().await.map(|body| body.to_bytes().len()).map_err(|error| error.to_string())
    };
    let chunk = |size: &str| format!("{size};chunk-signature={}\r\n", "0".repeat(64));
    let whole = format!("{}abc\r\n{}\r\n", chunk("3"), chunk("0"));
    assert_eq!(sign("s3", whole.clone()).await, Ok(whole.len()));
    assert_eq!(sign("sts", whole).await.unwrap_err(), "requests are signed only for the service s3");
    for broken in [chunk("9") + "abc", chunk("ffffffff"), "x".repeat(200)] {
        assert!(sign("s3", broken).await.unwrap_err().contains("malformed"));
    }
}

#[tokio::test]
async fn it_leaves_a_request_with_other_credentials_unchanged() {
    let assumed = GUEST_AUTHORIZATION.replace("porthole-placeholder-a", "ASIAOTHER").replace("SERVICE", "s3");
    for authorization in [&*assumed, "AWS AKIAOTHER:signature", "Bearer other"] {
        let secrets = [("access_key_id", "id"), ("secret_access_key", "key")];
        let invocation = Invocation::new(
            plugin("aws-sigv4"),
            grant("config = { service = 's3', region = 'us-east-1' }", &secrets),
        );
        let sent =
            forwarded(&invocation, request("GET /", &[("authorization", authorization)], "")).await.unwrap();
        assert_eq!(values(&sent, "authorization"), [authorization]);
        assert!(!invocation.has_edits_besides(&[]));
    }
}
