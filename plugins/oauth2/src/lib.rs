//! Gets an OAuth 2.0 access token with credentials that the guest never sees, and sends it as a bearer token.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use porthole_plugin::credentials::{basic, escape, jwt};
use porthole_plugin::crypto::Algorithm;
use porthole_plugin::token::{self, Token};
use porthole_plugin::{Outcome, Plugin, Request, Response, Result, is_granted, require_secret, secret};
use serde::Deserialize;
use serde_json::{Value, json};

const GOOGLE: &str = "https://oauth2.googleapis.com/token";
/// Used if the token endpoint sends no `expires_in`.
const ASSUMED_LIFETIME_SECONDS: u64 = 300;
const ASSERTION_SECONDS: u64 = 3600;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OAuth2 {
    grant: Grant,
    token_url: Option<String>,
    client_id: Option<String>,
    #[serde(default)]
    client_auth: ClientAuth,
    #[serde(default)]
    scopes: Vec<String>,
    audience: Option<String>,
    /// The user that a service account impersonates.
    subject: Option<String>,
    /// Asks Google for an ID token for this service, instead of an access token.
    target_audience: Option<String>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Grant {
    ClientCredentials,
    RefreshToken,
    JwtBearer,
}

#[derive(Deserialize, Default, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ClientAuth {
    #[default]
    Basic,
    Body,
}

/// The fields used from a Google service account's JSON key file.
#[derive(Deserialize)]
struct ServiceAccount {
    client_email: String,
    private_key: String,
    private_key_id: Option<String>,
}

porthole_plugin::export!(OAuth2);

impl Plugin for OAuth2 {
    const OPTIONAL_SECRETS: &[&str] = &["client_secret", "refresh_token", "service_account"];

    fn check(&self) -> Result<()> {
        require_secret(match self.grant {
            Grant::ClientCredentials => "client_secret",
            Grant::RefreshToken => "refresh_token",
            Grant::JwtBearer => "service_account",
        })?;
        if self.grant != Grant::JwtBearer && self.client_id.is_none() {
            return Err("missing field `client_id`".into());
        }
        self.check_scope_and_target_audience()?;
        self.require_writable_refresh_token()?;
        porthole_plugin::require_fetch(self.token_url()?)
    }

    fn on_request(&self, request: &Request) -> Result<Outcome> {
        request.set("authorization", format!("Bearer {}", token::for_request(request, || self.obtain())?))?;
        Ok(Outcome::Forward)
    }

    fn on_response(&self, response: &Response) -> Result<()> {
        token::discard_if_refused(response)
    }
}

impl OAuth2 {
    fn token_url(&self) -> Result<&str> {
        let default = (self.grant == Grant::JwtBearer).then_some(GOOGLE);
        self.token_url.as_deref().or(default).ok_or("missing field `token_url`".into())
    }

    /// `None` rather than an empty scope, which servers reject.
    fn scope(&self) -> Option<String> {
        let scopes: Vec<_> = self.scopes.iter().flat_map(|scope| scope.split_whitespace()).collect();
        (!scopes.is_empty()).then(|| scopes.join(" "))
    }

    fn check_scope_and_target_audience(&self) -> Result<()> {
        let is_service_account = self.grant == Grant::JwtBearer;
        match (self.scope(), self.target_audience.as_deref()) {
            (_, Some(_)) if !is_service_account => {
                Err("`target_audience` needs grant = \"jwt_bearer\"".into())
            }
            (_, Some("")) => Err("`target_audience` cannot be empty".into()),
            (Some(_), Some(_)) => Err("give only one of `scopes` and `target_audience`".into()),
            (None, None) if is_service_account && self.token_url()? == GOOGLE => {
                Err("Google needs `scopes` for an access token, or `target_audience` for an ID token".into())
            }
            _ => Ok(()),
        }
    }

    /// Using a refresh token may invalidate it, so the plugin must be able to store the replacement.
    fn require_writable_refresh_token(&self) -> Result<()> {
        match self.grant == Grant::RefreshToken && !porthole_plugin::is_writable("refresh_token") {
            true => Err(
                "it needs writable = [\"refresh_token\"], and a secret that comes from no file or command"
                    .into(),
            ),
            false => Ok(()),
        }
    }

    fn obtain(&self) -> Result<Token> {
        self.require_writable_refresh_token()?;
        let mut form = match self.grant {
            Grant::ClientCredentials => vec![("grant_type", "client_credentials".into())],
            Grant::RefreshToken => {
                vec![("grant_type", "refresh_token".into()), ("refresh_token", secret("refresh_token")?)]
            }
            Grant::JwtBearer => {
                vec![
                    ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer".into()),
                    ("assertion", self.assertion()?),
                ]
            }
        };
        if self.grant != Grant::JwtBearer {
            form.extend(self.scope().map(|scope| ("scope", scope)));
        }
        form.extend(self.audience.clone().map(|audience| ("audience", audience)));

        let mut headers = vec![
            ("content-type", "application/x-www-form-urlencoded".into()),
            ("accept", "application/json".into()),
        ];
        match (&self.client_id, is_granted("client_secret").then(|| secret("client_secret")).transpose()?) {
            (Some(id), Some(password)) if self.client_auth == ClientAuth::Basic => {
                headers.push(("authorization", basic(&escape(id), &escape(password))))
            }
            (id, password) => {
                form.extend(id.clone().map(|id| ("client_id", id)));
                form.extend(password.map(|password| ("client_secret", password)));
            }
        }
        let headers: Vec<_> =
            headers.into_iter().map(|(name, value): (_, String)| (name.into(), value.into())).collect();
        let form: Vec<_> = form.iter().map(|(name, value)| format!("{name}={}", escape(value))).collect();
        let response = token::post(self.token_url()?, &headers, form.join("&").as_bytes())?;
        self.parse_token_response(
            response.status,
            &serde_json::from_slice(&response.body).unwrap_or_default(),
        )
    }

    fn parse_token_response(&self, status: u16, response: &Value) -> Result<Token> {
        if let (Grant::RefreshToken, Some(rotated)) = (self.grant, response["refresh_token"].as_str())
            && rotated != secret("refresh_token")?
        {
            porthole_plugin::store_secret("refresh_token", rotated)?;
        }
        let field = if self.target_audience.is_some() { "id_token" } else { "access_token" };
        let (200, Some(value)) = (status, response[field].as_str()) else {
            let details =
                ["error", "error_description"].map(|field| response[field].as_str().unwrap_or_default());
            return Err(format!(
                "the token endpoint answered {status} with no token: {}",
                details.join(" ").trim()
            ));
        };
        let lifetime = &response["expires_in"];
        let lifetime =
            lifetime.as_f64().map(|seconds| seconds as u64).or_else(|| lifetime.as_str()?.parse().ok());
        let lifetime = self.target_audience.as_ref().and_then(|_| seconds_until_expiry(value)).or(lifetime);
        Ok(Token { value: value.into(), lifetime_seconds: lifetime.unwrap_or(ASSUMED_LIFETIME_SECONDS) })
    }

    fn assertion(&self) -> Result<String> {
        let account: ServiceAccount = serde_json::from_str(&secret("service_account")?)
            .map_err(|_| "the secret `service_account` is not a service account's key file")?;
        let now = porthole_plugin::now() / 1000;
        let mut claims = json!({
            "iss": account.client_email,
            "aud": self.token_url()?,
            "iat": now,
            "exp": now + ASSERTION_SECONDS,
        });
        for (name, value) in
            [("scope", &self.scope()), ("sub", &self.subject), ("target_audience", &self.target_audience)]
        {
            if let Some(value) = value {
                claims[name] = value.as_str().into();
            }
        }
        jwt(Algorithm::Rs256, &account.private_key, account.private_key_id.as_deref(), &claims)
    }
}

/// An ID token comes without `expires_in`, but is a JWT with an `exp` claim.
fn seconds_until_expiry(jwt: &str) -> Option<u64> {
    let claims: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(jwt.split('.').nth(1)?).ok()?).ok()?;
    Some(claims["exp"].as_u64()?.saturating_sub(porthole_plugin::now() / 1000))
}
