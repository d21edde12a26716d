//! The key injection that many tests share.

use super::Sandbox;

/// Policy rules that inject the secret `example` for `api.example.test`, with its placeholder in `API_KEY`.
pub(crate) const INJECT_API_KEY: &str = "[[allow]]\nhosts = ['api.example.test']
    [[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }\nenv = 'API_KEY'
    config = { header = 'authorization', prefix = 'Bearer ' }";

/// Asserts that a call with the guest's own placeholder and trust store reaches the API with the real key.
#[track_caller]
pub(crate) fn assert_gets_key(sandbox: &Sandbox<'_>) {
    let call = "-H \"Authorization: Bearer $API_KEY\" https://api.example.test/key";
    assert_eq!(sandbox.curl(call).ok(), "accepted 200");
}
