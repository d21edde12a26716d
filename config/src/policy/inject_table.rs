//! One `[[inject]]` table of a policy file, as written.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};

use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use smart_default::SmartDefault;

use super::github_scope::GithubScope;
use super::list::List;
use super::login::LoginProtocol;
use super::path::PathPattern;
use super::placeholder::PlaceholderShape;
use super::rule::Method;
use crate::{Digest, EnvName, HostPattern, Invalid, Name, Period, PortRange};

/// How much an injection serves in a period.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { tokens = 1000000, per = \"1d\" }")]
pub struct Budget {
    /// Each sandbox has its own count.
    pub requests: Option<NonZeroU32>,
    /// A model API's input and output tokens. A sandbox shares this count with its forks.
    pub tokens: Option<NonZeroU64>,
    pub per: Period,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[inject]] table")]
pub(super) struct InjectTable {
    pub(super) hosts: List<HostPattern>,
    #[serde(default)]
    pub(super) ports: List<PortRange>,
    #[serde(default)]
    pub(super) methods: List<Method>,
    #[serde(default)]
    pub(super) paths: List<PathPattern>,
    pub(super) plugin: Option<Name>,
    pub(super) protocol: Option<LoginProtocol>,
    #[serde(default)]
    pub(super) host_keys: List<String>,
    pub(super) client_certificate: Option<Name>,
    pub(super) placeholder: Option<PlaceholderShape>,
    pub(super) digest: Option<Digest>,
    #[serde(default)]
    pub(super) secrets: BTreeMap<String, Name>,
    #[serde(default)]
    pub(super) writable: Vec<String>,
    #[serde(default, deserialize_with = "one_or_more")]
    pub(super) env: Vec<EnvName>,
    #[serde(default)]
    pub(super) config: serde_json::Map<String, serde_json::Value>,
    #[serde(default)]
    pub(super) plaintext: bool,
    pub(super) scrub: Option<bool>,
    #[serde(default)]
    pub(super) guest_credentials: GuestCredentials,
    pub(super) budget: Option<Budget>,
    #[serde(default)]
    pub(super) fetch: List<HostPattern>,
    #[serde(default)]
    pub(super) fetch_private: bool,
    /// The `[[service]]` that the injection stands for.
    #[serde(skip)]
    pub(super) service: Option<Service>,
    #[serde(skip)]
    pub(super) github: Option<GithubScope>,
}

impl InjectTable {
    /// Refuses the keys that would have no effect in this kind of injection.
    pub(super) fn check(&self) -> Result<(), Invalid> {
        let is_ssh = self.protocol == Some(LoginProtocol::Ssh);
        let (has_plugin, is_http) = (self.plugin.is_some(), self.protocol.is_none());
        let keys = [
            ("plugin", has_plugin && !is_http),
            ("host_keys", !self.host_keys.is_empty() && !is_ssh),
            ("client_certificate", self.client_certificate.is_some() && is_ssh),
            ("plaintext", self.plaintext && (is_ssh || self.client_certificate.is_some())),
            ("methods", !self.methods.is_empty() && !is_http),
            ("paths", !self.paths.is_empty() && !is_http),
            ("scrub", self.scrub.is_some() && !is_http),
            ("tokens", self.budget.is_some_and(|budget| budget.tokens.is_some()) && !is_http),
            ("digest", self.digest.is_some() && !has_plugin),
            ("writable", !self.writable.is_empty() && !has_plugin),
            ("fetch", !self.fetch.is_empty() && !has_plugin),
        ];
        let has_secrets = !self.secrets.is_empty() || self.client_certificate.is_some();
        let is_for_any_host =
            self.hosts.iter().chain(self.fetch.iter()).any(|host| *host == HostPattern::Any);
        let wanted = self.protocol.map(LoginProtocol::secret);
        if is_http
            && !has_plugin
            && (self.client_certificate.is_none() || !self.secrets.is_empty() || !self.config.is_empty())
        {
            bail!(
                "missing key `plugin`; without one, an injection needs `protocol`, or only `client_certificate`"
            );
        } else if let Some((key, _)) = keys.iter().find(|(_, is_misplaced)| *is_misplaced) {
            bail!("`{key}` has no meaning in this kind of injection");
        } else if let Some(wanted) =
            wanted.filter(|wanted| !has_secrets || self.secrets.keys().any(|key| key != wanted))
        {
            bail!("it needs exactly one secret: write secrets = {{ {wanted} = \"<stored secret>\" }}");
        } else if has_secrets && is_for_any_host {
            bail!(
                "an injection for \"*\" would hand its secrets to any host that a guest picks: name the hosts"
            );
        } else if let Some(unknown) = self.writable.iter().find(|name| !self.secrets.contains_key(*name)) {
            bail!("`writable` names {unknown:?}, which is not a key of `secrets`");
        } else if self.budget.is_some_and(|budget| budget.requests.is_none() && budget.tokens.is_none()) {
            bail!("a budget needs `tokens` or `requests`");
        } else if self.placeholder.is_some() && self.env.is_empty() {
            bail!("`placeholder` needs `env`, the variable that holds it");
        }
        Ok(())
    }
}

/// The APIs that a `[[service]]` can name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Service {
    Anthropic,
    Deepseek,
    Fireworks,
    Gemini,
    Github,
    Groq,
    Openai,
    Openrouter,
    Together,
    Xai,
}

/// Which of its own credentials a guest may send to an injection's hosts. The default is none, since such a
/// credential lets the guest store data in an account that the operator does not control.
#[derive(Debug, Clone, SmartDefault, Deserialize)]
#[serde(untagged, expecting = "expected true, false, or a list of names of headers and query parameters")]
pub enum GuestCredentials {
    #[default]
    All(bool),
    Named(Vec<String>),
}

impl GuestCredentials {
    /// `name` is the name of a header or a query parameter.
    pub fn allows(&self, name: &str) -> bool {
        match self {
            Self::All(all) => *all,
            Self::Named(names) => names.iter().any(|allowed| allowed.eq_ignore_ascii_case(name)),
        }
    }
}

pub(super) fn one_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<EnvName>, D::Error> {
    struct Names;

    impl<'de> Visitor<'de> for Names {
        type Value = Vec<EnvName>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            formatter.write_str("the name of an environment variable, or a list of them")
        }

        fn visit_str<E: de::Error>(self, name: &str) -> Result<Self::Value, E> {
            Ok(vec![name.parse().map_err(E::custom)?])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, names: A) -> Result<Self::Value, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(names))
        }
    }

    deserializer.deserialize_any(Names)
}
