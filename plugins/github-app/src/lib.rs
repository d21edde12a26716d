//! Authenticates as an installation of a GitHub App, with a token that is restricted to the configured repositories and
//! permissions.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use porthole_plugin::credentials::{basic, jwt};
use porthole_plugin::crypto::Algorithm;
use porthole_plugin::token::{self, Token};
use porthole_plugin::{Outcome, Plugin, Request, Response, Result};
use serde_json::{Value, json};

/// GitHub accepts a JWT for at most ten minutes, and advises backdating it by a minute to allow for clock skew.
const BACKDATING_SECONDS: u64 = 60;
const ASSERTION_SECONDS: u64 = 540;
const GIT_PATHS: [&str; 4] = ["/info/refs", "/git-upload-pack", "/git-receive-pack", "/info/lfs/"];

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GitHubApp {
    /// The app's numeric id, or its client id.
    app_id: Value,
    installation_id: u64,
    repositories: Vec<String>,
    permissions: BTreeMap<String, Access>,
    api_url: Option<String>,
}

#[derive(serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Access {
    Read,
    Write,
    Admin,
}

porthole_plugin::export!(GitHubApp);

impl Plugin for GitHubApp {
    const SECRETS: &[&str] = &["private_key"];

    fn check(&self) -> Result<()> {
        if self.repositories.is_empty() || self.permissions.is_empty() {
            return Err(
                "`repositories` and `permissions` cannot be empty: GitHub would take that for all".into()
            );
        }
        if let Some((_, name)) = self.repositories.iter().find_map(|repository| repository.split_once('/')) {
            return Err(format!("a repository is named without its owner: write {name:?}"));
        }
        porthole_plugin::require_fetch(&self.token_url())
    }

    fn on_request(&self, request: &Request) -> Result<Outcome> {
        let (token, path) = (token::for_request(request, || self.obtain())?, request.path());
        let is_api = request.authority().starts_with("api.") || path.starts_with("/api/");
        let is_git = !is_api && GIT_PATHS.iter().any(|part| path.contains(part));
        request.set(
            "authorization",
            if is_git { basic("x-access-token", &token) } else { format!("Bearer {token}") },
        )?;
        Ok(Outcome::Forward)
    }

    fn on_response(&self, response: &Response) -> Result<()> {
        token::discard_if_refused(response)
    }
}

impl GitHubApp {
    fn token_url(&self) -> String {
        let api = self.api_url.as_deref().unwrap_or("https://api.github.com").trim_end_matches('/');
        format!("{api}/app/installations/{}/access_tokens", self.installation_id)
    }

    fn obtain(&self) -> Result<Token> {
        let now = porthole_plugin::now() / 1000;
        let claims =
            json!({ "iss": self.app_id, "iat": now - BACKDATING_SECONDS, "exp": now + ASSERTION_SECONDS });
        let assertion = jwt(Algorithm::Rs256, &porthole_plugin::secret("private_key")?, None, &claims)?;
        let headers = [
            ("authorization", format!("Bearer {assertion}")),
            ("accept", "application/vnd.github+json".into()),
            ("content-type", "application/json".into()),
        ];
        let body = json!({ "repositories": self.repositories, "permissions": self.permissions }).to_string();
        let headers = headers.map(|(name, value)| (name.into(), value.into()));
        let response = token::post(&self.token_url(), &headers, body.as_bytes())?;

        let json: Value = serde_json::from_slice(&response.body).unwrap_or_default();
        let expiry = json["expires_at"]
            .as_str()
            .and_then(|time| humantime::parse_rfc3339(time).ok()?.duration_since(UNIX_EPOCH).ok());
        match (response.status, json["token"].as_str(), expiry) {
            (201, Some(token), Some(expiry)) => {
                Ok(Token { value: token.into(), lifetime_seconds: expiry.as_secs().saturating_sub(now) })
            }
            (status, ..) => Err(format!(
                "GitHub answered {status} with no token: {}",
                json["message"].as_str().unwrap_or_default()
            )),
        }
    }
}
