//! Tokens that a platform signs, and its login page.

use std::process::Command;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp as now};
use serde_json::{Value, json};

use crate::harness::*;

struct Key(EncodingKey, Header);

impl Key {
    fn new(id: &str, algorithm: Algorithm) -> Self {
        let key = match algorithm {
            Algorithm::EdDSA => {
                EncodingKey::from_ed_der(Ed25519KeyPair::generate().unwrap().to_pkcs8v1().unwrap().as_ref())
            }
            Algorithm::ES256 => EncodingKey::from_ec_der(
                EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &SystemRandom::new())
                    .unwrap()
                    .as_ref(),
            ),
            Algorithm::RS256 => {
                let pkcs8 = aws_lc_rs::rsa::KeyPair::generate(aws_lc_rs::rsa::KeySize::Rsa2048)
                    .unwrap()
                    .as_der()
                    .unwrap();
                // The PKCS #1 key follows a header of fixed length.
                EncodingKey::from_rsa_der(&pkcs8.as_ref()[26..])
            }
            _ => EncodingKey::from_secret(&[7; 32]).unwrap(),
        };
        Self(key, Header { kid: Some(id.into()), ..Header::new(algorithm) })
    }

    fn visit(&self, app: &Sandbox<'_>, changes: Value) -> Reply {
        let mut claims = json!({"iss": "https://id.test", "aud": "previews", "sub": "ada", "sandbox": app.id(), "ports": [3000], "iat": now(), "exp": now() + 600});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        Preview { token: jsonwebtoken::encode(&self.1, &claims, &self.0).unwrap(), ..app.preview("3000") }
            .get("/")
    }
}

fn key_set(keys: &[&Key]) -> String {
    let public = |Key(key, header): &&Key| {
        let mut jwk = Jwk::from_encoding_key(key, header.alg).unwrap();
        jwk.common.key_id = header.kid.clone();
        json!(jwk)
    };
    json!({ "keys": keys.iter().map(public).chain([json!({"kty": "future"})]).collect::<Vec<_>>() })
        .to_string()
}

fn trusting(jwks: &str) -> String {
    format!("[[edge.issuers]]\nissuer = 'https://id.test'\naudience = 'previews'\njwks = '{jwks}'")
}

#[test]
fn a_trusted_issuers_tokens_are_checked_in_full() {
    let keys = [Algorithm::EdDSA, Algorithm::ES256, Algorithm::RS256, Algorithm::HS256]
        .map(|algorithm| Key::new(&format!("{algorithm:?}"), algorithm));
    let [key, elliptic, rsa, shared] = &keys;
    let mut world = World::new();
    world.write("keys.json", &key_set(&keys.each_ref()));
    world.configure(&trusting("keys.json"));
    world.up();
    let app = world.app("app");

    for key in [key, elliptic, rsa] {
        key.visit(&app, json!({})).ok();
    }
    key.visit(&app, json!({"sandbox": null, "sub": app.id()})).ok();
    shared.visit(&app, json!({})).assert_refused(401, "token_invalid");
    Key::new("EdDSA", Algorithm::EdDSA).visit(&app, json!({})).assert_refused(401, "token_invalid");
    for (changes, code) in [
        (json!({"iss": "https://other.test"}), "token_invalid"),
        (json!({"aud": "billing"}), "token_invalid"),
        (json!({"aud": null}), "token_invalid"),
        (json!({"exp": null}), "token_invalid"),
        (json!({"nbf": now() + 600}), "token_invalid"),
        (json!({"exp": now() - 1}), "token_expired"),
        (json!({"ports": [8080]}), "forbidden"),
    ] {
        assert_eq!(key.visit(&app, changes.clone()).header("porthole-error"), [code], "{changes}");
    }

    let before = now();
    world.cli("revoke app").ok();
    key.visit(&app, json!({"iat": before})).assert_refused(401, "token_invalid");
    key.visit(&app, json!({"iat": null})).assert_refused(401, "token_invalid");
    key.visit(&app, json!({})).ok();

    world.write("keys.json", &key_set(&[elliptic]));
    eventually("the withdrawn key is refused", || key.visit(&app, json!({})).status == 401);
}

#[test]
fn keys_at_a_url_are_fetched_when_needed_and_their_absence_is_no_401() {
    let world = World::with_edge(&trusting("http://127.0.0.1:9000/keys.json"));
    let app = world.app("app");
    let (first, second) = (Key::new("first", Algorithm::ES256), Key::new("second", Algorithm::ES256));
    first.visit(&app, json!({})).assert_refused(503, "control_unavailable");

    world.write("keys.json", &key_set(&[&first]));
    let server = Command::new("busybox")
        .args(["httpd", "-f", "-p", "127.0.0.1:9000"])
        .current_dir(world.path(""))
        .in_background();
    eventually("the keys are served", || std::net::TcpStream::connect("127.0.0.1:9000").is_ok());
    first.visit(&app, json!({})).ok();
    second.visit(&app, json!({})).assert_refused(401, "token_invalid");

    world.write("keys.json", &key_set(&[&first, &second]));
    second.visit(&app, json!({})).ok();
    drop(server);
    first.visit(&app, json!({})).ok();
}

#[test]
fn only_a_browser_without_a_token_is_sent_to_log_in() {
    let world = World::with_edge("login_url = 'https://id.test/login?app=1'");
    let preview = world.app("app").preview("3000");
    let here: String =
        form_urlencoded::byte_serialize(format!("{}/a?b=c&d", preview.origin).as_bytes()).collect();
    world.cli("revoke app").ok();

    for request in [preview.anonymous("/a?b=c&d"), preview.by_cookie("/a?b=c&d")] {
        let reply = request.navigated().send();
        assert_eq!(
            (reply.status, reply.header("location")),
            (303, vec![&*format!("https://id.test/login?app=1&return_to={here}")])
        );
    }
    world.curl(&preview.link).navigated().send().assert_refused(401, "token_invalid");
    preview.anonymous("/").send().assert_refused(401, "token_missing");
    preview.anonymous("/").navigated().data("a form").send().assert_refused(401, "token_missing");
    assert_eq!(preview.socket_with(&[]).err(), Some(401));
}

#[test]
fn a_provider_that_does_not_answer_is_reported_to_the_visitor_and_the_operator() {
    let mut world = World::new();
    world.configure(
        "[edge.oidc]\nissuer = 'http://127.0.0.1:9100'\nclient_id = 'a'\nclient_secret = 'secret'",
    );
    world.write("secret", "b");
    world.up();
    let preview = world.app("web").preview("3000");
    let sent = preview.anonymous("/").navigated().send();
    world.curl(sent.header("location")[0]).send().assert_refused(503, "sign_in_unavailable");
    assert_contains(&world.read("log"), "no provider answers");
}
