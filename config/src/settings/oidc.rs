//! The table `[edge.oidc]`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::WebUrl;
use crate::key_role::KeyRole;
use crate::preview::Origin;
use crate::{Period, Principal};

const MAX_SESSION: Duration = Duration::from_secs(30 * 86_400);

/// The OpenID Connect provider at which visitors sign in.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the table [edge.oidc]")]
pub struct Oidc {
    /// Text and not a URL, since it must equal the provider's `iss` byte for byte.
    pub issuer: String,
    pub client_id: String,
    /// A file.
    pub client_secret: PathBuf,
    /// The claim that lists a person's groups.
    #[serde(default = "default_groups_claim")]
    pub groups_claim: String,
    /// How long a sign-in lasts.
    #[serde(default = "default_session")]
    pub session: Period,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dashboard: Option<DashboardSignIn>,
}

/// Who may sign in to the dashboard.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the table [edge.oidc.dashboard]")]
pub struct DashboardSignIn {
    /// Where browsers reach the API.
    pub url: Origin,
    pub roles: HashMap<KeyRole, Vec<Principal>>,
}

impl Oidc {
    pub fn session_length(&self) -> Duration {
        self.session.duration().unwrap_or(MAX_SESSION)
    }

    /// A word of the line at fault, and the reason.
    pub(super) fn validation_error(&self) -> Option<(&'static str, String)> {
        let is_safe = |url: &str| url.parse().is_ok_and(|url: WebUrl| url.is_safe_from_the_network());
        let (keyword, reason) = if !is_safe(&self.issuer) {
            ("issuer", "`issuer` must be an https URL")
        } else if self.issuer.contains("/.well-known/") {
            ("issuer", "end `issuer` before /.well-known/")
        } else if self.session.duration().is_none_or(|length| length.is_zero() || length > MAX_SESSION) {
            ("session", "`session` takes 1s to 30d")
        } else if self.dashboard.as_ref().is_some_and(|dashboard| !is_safe(dashboard.url.as_str())) {
            ("url", "the dashboard's `url` must be https, or on loopback")
        } else {
            return None;
        };
        Some((keyword, reason.into()))
    }
}

fn default_groups_claim() -> String {
    "groups".into()
}

fn default_session() -> Period {
    Period::Seconds(12 * 3600)
}
