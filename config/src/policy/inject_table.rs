//! One `[[inject]]` table of a policy file, as written.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};

use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use smart_default::SmartDefault;

use super::github_scope::GithubScope;
use super::list::List;
use super::path::PathPattern;
use super::rule::Method;
use crate::{Digest, EnvName, HostPattern, Name, Period, PortRange};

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
    pub(super) plugin: Name,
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
