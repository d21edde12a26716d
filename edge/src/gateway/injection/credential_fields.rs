//! Heuristics that recognise a credential in a header or query parameter, and tell it from a placeholder.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// Suffixes of the header and parameter names that carry credentials, ignoring case and punctuation.
const CREDENTIAL_ENDINGS: [&str; 26] = [
    "accessid",
    "accesskey",
    "accesskeyid",
    "apikey",
    "appkey",
    "applicationkey",
    "auth",
    "authentication",
    "authkey",
    "authorization",
    "bearer",
    "consumerkey",
    "credential",
    "credentials",
    "jwt",
    "jwtassertion",
    "licensekey",
    "passwd",
    "password",
    "privatekey",
    "pwd",
    "secret",
    "secretkey",
    "subscriptionkey",
    "token",
    "userkey",
];
/// Whole parameter names that carry credentials. `sig` is the only mark of an Azure shared access signature.
const CREDENTIAL_PARAMETERS: [&str; 3] = ["key", "pass", "sig"];
/// Suffixes of names that look like credentials, but identify no account.
const HARMLESS_ENDINGS: [&str; 22] = [
    "cachekey",
    "clientrequesttoken",
    "clienttoken",
    "consistencytoken",
    "continuationtoken",
    "csrftoken",
    "customerkey",
    "deltatoken",
    "encryptionkey",
    "idempotencykey",
    "idempotencytoken",
    "locktoken",
    "nexttoken",
    "pagetoken",
    "paginationtoken",
    "partitionkey",
    "resumetoken",
    "secwebsocketkey",
    "skiptoken",
    "synctoken",
    "xmssessiontoken",
    "xsrftoken",
];
/// The longest text that counts as a user name. Some APIs take the key as the user name, and keys are longer
/// than this.
const MAX_USER_NAME_BYTES: usize = 19;
/// The length of `AWS4-HMAC-SHA256`, the longest known scheme. A longer first word could be a key.
const MAX_SCHEME_BYTES: usize = 16;

/// A credential that is not a placeholder, and whether the same value also contains a placeholder.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Credential {
    Alone,
    BesidePlaceholder,
}

#[derive(Clone, Copy)]
pub(crate) struct Placeholders<'a>(pub(crate) &'a [&'a str]);

impl Placeholders<'_> {
    /// `name` is in lower case. `is_configured` says that an injection puts its key in this header.
    pub(crate) fn in_header(self, name: &str, value: &[u8], is_configured: bool) -> Option<Credential> {
        let text = || String::from_utf8_lossy(value);
        match name {
            "cookie" => None,
            "sec-websocket-protocol" => self.in_subprotocols(&text()),
            _ if is_configured || names_credential(name, |name| name.ends_with("key")) => {
                self.in_value(&text())
            }
            _ => None,
        }
    }

    pub(crate) fn in_parameter(self, name: &str, value: &str, is_configured: bool) -> Option<Credential> {
        let is_credential =
            is_configured || names_credential(name, |name| CREDENTIAL_PARAMETERS.contains(&name));
        is_credential.then(|| self.in_value(value)).flatten()
    }

    /// A cookie's name can be long, such as WordPress's, which ends in a hash.
    pub(super) fn is_cookies_value(self, cookie: &str) -> bool {
        let is_name = |name: &str| !name.contains([' ', '\t', ',', '"']);
        let value =
            cookie.split_once('=').filter(|(name, _)| is_name(name)).map_or(cookie, |(_, value)| value);
        self.0.contains(&value.trim_matches('"'))
    }

    /// Whether `pair` is `PLACEHOLDER`, `name=PLACEHOLDER` or `name="PLACEHOLDER"`.
    fn is_only_value_of(self, pair: &str) -> bool {
        let value = pair.split_once('=').filter(|(name, _)| is_word(name)).map_or(pair, |(_, value)| value);
        self.0.contains(&value.trim_matches('"'))
    }

    fn in_value(self, value: &str) -> Option<Credential> {
        let (scheme, credentials) = split_scheme(value);
        let is_only_placeholder = match credentials.split_once(':') {
            // A placeholder's shape can have a colon.
            Some(_) if self.0.contains(&&*credentials) => true,
            Some((user, password)) => self.is_login(user, password),
            None => self.is_only_value_of(&credentials) || self.is_aws_signature(scheme, &credentials),
        };
        // `Bearer $KEY` with `KEY` unset arrives as a bare `Bearer`, which is no credential.
        let is_empty = value.is_empty() || value.trim_end().eq_ignore_ascii_case("bearer");
        (!is_empty && !is_only_placeholder).then(|| self.kind_of(&credentials))
    }

    /// Whether one half of `user:password` is a placeholder, and the other half is a placeholder, a user name
    /// or a mail address.
    fn is_login(self, user: &str, password: &str) -> bool {
        let is_name = |half: &str| {
            let is_plain = half.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+@$".contains(&byte));
            is_plain && (half.len() <= MAX_USER_NAME_BYTES || half.contains('@'))
        };
        match (self.0.contains(&user), self.0.contains(&password)) {
            (true, true) => true,
            (false, true) => is_name(user),
            // A dummy password, such as GitHub's `x-oauth-basic`.
            (true, false) => is_name(password) && !password.contains('@'),
            (false, false) => false,
        }
    }

    /// Whether `text` is an AWS Signature Version 4 header or `X-Amz-Credential` value whose key id is a
    /// placeholder.
    fn is_aws_signature(self, scheme: &str, text: &str) -> bool {
        let is_placeholder = |scope: &str| scope.split_once('/').is_some_and(|(id, _)| self.0.contains(&id));
        match text.split("Credential=").collect::<Vec<_>>()[..] {
            ["", scope] => scheme.starts_with("AWS4-") && is_placeholder(scope),
            [scope] => scheme.is_empty() && is_placeholder(scope) && scope.ends_with("/aws4_request"),
            _ => false,
        }
    }

    /// Browsers cannot set headers on a WebSocket, so APIs accept `token, KEY` or `some-api-key.KEY` as
    /// subprotocols.
    fn in_subprotocols(self, value: &str) -> Option<Credential> {
        let parts: Vec<_> = value.split([',', '.']).map(str::trim).collect();
        let is_foreign =
            |pair: &[&str]| names_credential(pair[0], |name| name == "key") && !self.0.contains(&pair[1]);
        parts.windows(2).any(is_foreign).then(|| self.kind_of(value))
    }

    fn kind_of(self, text: &str) -> Credential {
        let has_placeholder = self.0.iter().any(|placeholder| text.contains(placeholder));
        if has_placeholder { Credential::BesidePlaceholder } else { Credential::Alone }
    }
}

/// The authentication scheme, if there is one, and what follows it. Basic credentials are decoded.
pub(super) fn split_scheme(value: &str) -> (&str, Cow<'_, str>) {
    let is_scheme = |text: &str| text.len() <= MAX_SCHEME_BYTES && is_word(text);
    let (scheme, rest) = value.split_once(' ').filter(|(scheme, _)| is_scheme(scheme)).unwrap_or(("", value));
    let basic =
        scheme.eq_ignore_ascii_case("basic").then(|| BASE64_STANDARD.decode(rest.trim()).ok()).flatten();
    (scheme, basic.map_or(rest.trim().into(), |login| String::from_utf8_lossy(&login).into_owned().into()))
}

fn names_credential(name: &str, also_matches: impl Fn(&str) -> bool) -> bool {
    let mut name = name.to_ascii_lowercase();
    name.retain(|char| char.is_ascii_alphabetic());
    // This runs for every header, and the last letter rules out most endings.
    let last = name.as_bytes().last();
    let ends_with = |ending: &&str| ending.as_bytes().last() == last && name.ends_with(ending);
    let ends_in = |endings: &[&str]| endings.iter().any(ends_with);
    (ends_in(&CREDENTIAL_ENDINGS) || also_matches(&name)) && !ends_in(&HARMLESS_ENDINGS)
}

/// Whether `text` could be an authentication scheme, or the name of an attribute.
fn is_word(text: &str) -> bool {
    text.len() <= 32 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

#[cfg(any(test, fuzzing))]
pub(crate) mod invariants {
    use super::*;

    /// A key in a credential header is detected whatever surrounds the key, including placeholders.
    pub(crate) fn check(bytes: &[u8]) {
        const KEY: &str = "sk-0123456789abcdef0123456789abcdef01234567";
        // Removing `@` and `4` rules out mail addresses and AWS signatures, parts of which are not checked.
        let text = String::from_utf8_lossy(bytes).replace(['@', '4'], "");
        let (before, after) = text.split_once('\n').unwrap_or((&text, ""));
        let (value, placeholders) = (format!("{before}{KEY}{after}"), Placeholders(&["PH"]));
        for value in [format!("Basic {}", BASE64_STANDARD.encode(&value)), value] {
            assert!(placeholders.in_header("x-api-key", value.as_bytes(), false).is_some(), "{value:?}");
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Credential::{Alone, BesidePlaceholder};
    use super::*;

    const OWN: Placeholders<'_> = Placeholders(&["PH", "PH2"]);

    #[test]
    fn a_header_passes_if_it_holds_no_credential_or_only_a_placeholder() {
        let basic = |login: &str| format!("Basic {}", BASE64_STANDARD.encode(login));
        let aws =
            |id: &str| format!("AWS4-HMAC-SHA256 Credential={id}/20250101/r/s3/aws4_request, Signature=0");
        for (name, value, expected) in [
            ("authorization", "Bearer PH", None),
            ("authorization", "Token token=\"PH2\"", None),
            ("authorization", &basic("x-access-token:PH"), None),
            ("authorization", &basic("somebody.with.a.long.name@example.com:PH"), None),
            ("authorization", &basic("PH:"), None),
            ("authorization", &aws("PH"), None),
            ("x-api-key", "", None),
            ("authorization", "Bearer", None),
            ("x-jwt-assertion", "theirs", Some(Alone)),
            ("idempotency-key", "abc", None),
            ("x-session-id", "abc", None),
            ("sec-websocket-protocol", "realtime, openai-insecure-api-key.PH, v1.chat", None),
            ("authorization", "Bearer theirs", Some(Alone)),
            ("authorization", &basic("git:theirs"), Some(Alone)),
            ("authorization", &aws("ASIATHEIRS"), Some(Alone)),
            ("x-goog-api-key", "theirs", Some(Alone)),
            ("x_api_key", "theirs", Some(Alone)),
            ("private-token", "theirs", Some(Alone)),
            ("fastly-key", "theirs", Some(Alone)),
            ("sec-websocket-protocol", "token, theirs", Some(Alone)),
            ("authorization", "Bearer theirs PH", Some(BesidePlaceholder)),
            ("authorization", "Bearer theirs @:PH", Some(BesidePlaceholder)),
            ("x-api-key", "0123456789abcdef0123 PH", Some(BesidePlaceholder)),
            ("authorization", "Bearer theirs, Bearer PH", Some(BesidePlaceholder)),
            ("authorization", &basic("sk_live_0123456789abcdef:PH"), Some(BesidePlaceholder)),
            ("authorization", &format!("{}, Credential=theirs/", aws("PH")), Some(BesidePlaceholder)),
            ("sec-websocket-protocol", "PH, openai-insecure-api-key.theirs", Some(BesidePlaceholder)),
        ] {
            assert_eq!(OWN.in_header(name, value.as_bytes(), false), expected, "{name}: {value}");
        }
        assert_eq!(OWN.in_header("x-unusual", b"theirs", true), Some(Alone));
    }

    #[test]
    fn parameters_for_paging_and_sorting_are_no_credentials() {
        for name in [
            "pageToken",
            "clientToken",
            "continuation-token",
            "$skiptoken",
            "sort_key",
            "author",
            "max_tokens",
        ] {
            assert_eq!(OWN.in_parameter(name, "abc", false), None, "{name}");
        }
        for name in
            ["key", "$key", "apiKey", "access_token", "token[]", "X-Amz-Credential", "AWSAccessKeyId", "sig"]
        {
            assert_eq!(OWN.in_parameter(name, "abc", false), Some(Alone), "{name}");
        }
        assert_eq!(OWN.in_parameter("X-Amz-Credential", "PH/20250101/r/s3/aws4_request", false), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_key_is_found_wherever_it_stands(text in r#"(PH|Bearer|[ :=",;/\n]){0,6}"#) {
            invariants::check(text.as_bytes());
        }
    }
}
