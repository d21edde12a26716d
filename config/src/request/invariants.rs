//! Invariants of reading any request, shared by the property tests and the fuzzer.

use http::{HeaderMap, HeaderValue, Uri};
use serde_json::Value;

use super::json::Json;
use super::{Details, Head, ModelCall, ModelEndpoint, Reads, filter_tool_list};

/// Reads `body` as JSON, as a GraphQL document, and as a query string.
pub fn check(body: &[u8]) {
    let reads = Reads {
        pointers: ["/a/0".parse().expect("it is a pointer")].into(),
        parameters: true,
        ..Reads::default()
    }
    .with_calls();
    let read = |uri: &Uri, kind: &'static str, body: &[u8]| {
        let headers = HeaderMap::from_iter([(http::header::CONTENT_TYPE, HeaderValue::from_static(kind))]);
        Details::read(&reads, Head { uri, headers: &headers }, Ok(body))
    };
    let root = Uri::from_static("/");
    let as_json = read(&root, "application/json", body);

    // A document has the same operations in each form of a request.
    if let Ok(query @ [_, ..]) = str::from_utf8(body).map(str::as_bytes) {
        let text = String::from_utf8_lossy(query);
        let operations = read(&root, "application/graphql", query).operations();
        let in_json = serde_json::json!({ "query": text }).to_string();
        assert_eq!(read(&root, "application/json", in_json.as_bytes()).operations(), operations);
        if let Ok(uri) =
            format!("/?query={}", String::from_iter(form_urlencoded::byte_serialize(query))).parse()
        {
            assert_eq!(read(&uri, "application/json", b"").operations(), operations);
        }
        assert!(
            text.contains("mutation")
                || operations.iter().all(|operation| !operation.starts_with("mutation"))
        );
    }

    // What is accepted has one meaning: written again by another parser, it reads the same.
    let Some(value) = Json::parse(body).ok().and_then(|_| serde_json::from_slice::<Value>(body).ok()) else {
        return assert!(as_json.tools().is_empty() || body.windows(12).any(|part| part == b"$serde_json:"));
    };
    let again = read(&root, "application/json", value.to_string().as_bytes());
    assert_eq!((again.tools(), again.operations()), (as_json.tools(), as_json.operations()));
    if let Some(filtered) = filter_tool_list(body, |_| false) {
        assert!(
            serde_json::from_str::<Value>(&filtered).is_ok()
                && filter_tool_list(filtered.as_bytes(), |_| false).is_none()
        );
    }
    let call =
        ModelCall::read(ModelEndpoint::Completions, Head { uri: &root, headers: &HeaderMap::new() }, body);
    if let Ok(ModelCall { body_with_usage: Some(rewritten), .. }) = call {
        let rewritten: Value = serde_json::from_str(&rewritten).expect("the rewritten body is JSON");
        assert_eq!(
            (&rewritten["stream_options"]["include_usage"], &rewritten["model"]),
            (&true.into(), &value["model"])
        );
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_document_reads_alike_in_every_form(
            text in r#"(query|mutation)? ?\{( a| b: c| \.\.\.F| d\(x: "é"\)| e \{ f \}| #g\n){1,4}\}( fragment F on T \{ (h|\.\.\.F) \})?"#,
        ) {
            super::check(text.as_bytes());
        }

        #[test]
        fn accepted_json_has_one_meaning(
            text in r#"\{("(method|METHOD|stream|a)":("tools/call"|true|\[1e0\]),){0,3}"params":\{("name":"[ab]",){0,2}"n\\u0061me":"c"\}\}"#,
        ) {
            super::check(text.as_bytes());
        }
    }
}
