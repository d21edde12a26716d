//! Preview tokens, ports and SSH keys.

use jiff::Timestamp;
use porthole_config::plugin::Setup;
use porthole_config::policy::PathPattern;
use porthole_config::preview::PortSettings;
use porthole_config::{HostName, Period, Port, Principal};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    pub ports: Vec<Port>,
    /// The default is one day.
    pub ttl: Option<Period>,
    /// The name of the visitor, which is passed to the port's plugins.
    pub visitor: Option<String>,
}

/// A token, with the URLs of its first port. The token is shown only in this response.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Link {
    pub id: String,
    pub url: String,
    pub token: String,
    pub link: String,
    /// For a domain under `.localhost`: the same link without TLS, which a browser opens with no warning.
    pub http_link: Option<String>,
    /// If the token covers port 22: the command that logs in.
    pub ssh: Option<String>,
    pub expires_at: Timestamp,
}

/// A token that has neither expired nor been revoked.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Token {
    pub id: String,
    pub ports: Vec<Port>,
    pub expires_at: Timestamp,
}

/// An omitted field keeps its value.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PortChange {
    /// `false` also removes the public paths, apart from those that this change adds.
    pub public: Option<bool>,
    pub host: Option<HostChoice>,
    /// Paths that need no token, such as `/hooks/**`.
    pub add_public_paths: Vec<PathPattern>,
    pub remove_public_paths: Vec<PathPattern>,
    /// Who may visit after signing in. Needs `[edge.oidc]`.
    pub share_with: Vec<Principal>,
    /// Also closes the connections of those who lose access.
    pub unshare_with: Vec<Principal>,
    /// Custom domains to route to this port.
    pub add_domains: Vec<HostName>,
    pub remove_domains: Vec<HostName>,
    /// Replaces the port's plugins.
    pub plugins: Option<Vec<Setup>>,
}

/// Which host name the app gets. With `auto`, the edge learns that from the app's responses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum HostChoice {
    Auto,
    Localhost,
    Public,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    pub port: Port,
    pub url: String,
    #[serde(flatten)]
    pub settings: PortSettings,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ListedPort {
    #[serde(flatten)]
    pub preview: Preview,
    pub listening: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSshKey {
    /// The line of a `.pub` file.
    pub key: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SshKey {
    /// The fingerprint, as `ssh-keygen -l` prints it.
    pub fingerprint: String,
    pub key: String,
}

/// The TXT record by which a tenant proves that it controls a domain and its subdomains.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DomainProof {
    pub name: String,
    /// The same for all of the tenant's domains.
    pub value: String,
}
