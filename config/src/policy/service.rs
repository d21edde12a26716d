//! One `[[service]]` table of a policy file, and the rules and injections that it stands for.

use std::str::FromStr;

use serde::Deserialize;
use serde_json::{Value, json};

use super::conditions::Conditions;
use super::github_scope::{Access, GithubScope};
use super::glob::Glob;
use super::inject_table::{Budget, GuestCredentials, InjectTable, Service, one_or_more};
use super::list::List;
use super::placeholder::PlaceholderShape;
use super::rule::Rule;
use crate::request::Surface;
use crate::{EnvName, HostPattern, Invalid, Name, Port, PortRange};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[service]] table")]
pub(super) struct ServiceTable {
    name: Service,
    secret: Name,
    #[serde(default)]
    hosts: List<HostPattern>,
    #[serde(default)]
    ports: List<PortRange>,
    #[serde(default)]
    private: bool,
    #[serde(default)]
    plaintext: bool,
    #[serde(default, deserialize_with = "one_or_more")]
    env: Vec<EnvName>,
    placeholder: Option<PlaceholderShape>,
    budget: Option<Budget>,
    #[serde(default)]
    repositories: List<String>,
    access: Option<Access>,
}

#[derive(Default)]
pub(super) struct Expansion {
    pub(super) rules: Vec<Rule>,
    pub(super) injections: Vec<InjectTable>,
}

impl Service {
    /// The maker's API hosts, and the variables in which its clients look for the key.
    fn defaults(self) -> (&'static [&'static str], &'static [&'static str]) {
        match self {
            Self::Anthropic => (&["api.anthropic.com"], &["ANTHROPIC_API_KEY"]),
            Self::Deepseek => (&["api.deepseek.com"], &["DEEPSEEK_API_KEY"]),
            Self::Fireworks => (&["api.fireworks.ai"], &["FIREWORKS_API_KEY"]),
            Self::Gemini => (&["generativelanguage.googleapis.com"], &["GEMINI_API_KEY"]),
            Self::Github => (&["api.github.com", "uploads.github.com"], &["GH_TOKEN", "GITHUB_TOKEN"]),
            Self::Groq => (&["api.groq.com"], &["GROQ_API_KEY"]),
            Self::Openai => (&["api.openai.com"], &["OPENAI_API_KEY"]),
            Self::Openrouter => (&["openrouter.ai"], &["OPENROUTER_API_KEY"]),
            Self::Together => (&["api.together.ai", "api.together.xyz"], &["TOGETHER_API_KEY"]),
            Self::Xai => (&["api.x.ai"], &["XAI_API_KEY"]),
        }
    }
}

impl ServiceTable {
    pub(super) fn expand(&self) -> Result<Expansion, Invalid> {
        let hosts =
            if self.hosts.is_empty() { parse_all(self.name.defaults().0)? } else { self.hosts.clone() };
        if self.name == Service::Github {
            return self.expand_github(hosts);
        } else if !self.repositories.is_empty() || self.access.is_some() {
            bail!("`repositories` and `access` belong to the service \"github\"");
        }
        let mut expansion = Expansion { rules: vec![self.rule(&hosts, None)], injections: Vec::new() };
        let mut inject = |config, paths| {
            expansion
                .injections
                .push(InjectTable { paths: parse_all(paths)?, ..self.injection(&hosts, config, None)? });
            Ok::<_, Invalid>(())
        };
        if self.name == Service::Anthropic {
            inject(json!({ "header": "x-api-key" }), &[])?;
        } else if self.name == Service::Gemini {
            inject(json!({ "header": "x-goog-api-key" }), &[])?;
            // Gemini also serves OpenAI's API.
            inject(bearer(), &["/*/openai/**"])?;
        } else {
            inject(bearer(), &[])?;
        }
        if self.name == Service::Anthropic && self.hosts.is_empty() {
            // Claude Code checks this at its first start, and exits if it cannot.
            let (methods, paths) = (parse_all(&["GET"])?, parse_all(&["/v1/oauth/hello"])?);
            expansion.rules.push(Rule {
                methods,
                paths,
                ..self.rule(&parse_all(&["platform.claude.com"])?, None)
            });
        }
        Ok(expansion)
    }

    fn expand_github(&self, api_hosts: List<HostPattern>) -> Result<Expansion, Invalid> {
        let is_name = |text: &&String| {
            text.split('/').filter(|part| !part.is_empty()).count() == 2 && !text.contains([':', ' '])
        };
        if let Some(name) = self.repositories.iter().find(|name| !is_name(name) || name.ends_with(".git")) {
            bail!("{name:?} is not a repository: write \"OWNER/NAME\" or \"OWNER/*\"");
        } else if self.budget.is_some_and(|budget| budget.tokens.is_some()) {
            bail!("GitHub has no tokens to count: give its budget `requests`");
        }
        let repositories = Vec::from_iter(self.repositories.iter().cloned().map(Glob::new));
        let scope = |surface| {
            Some(GithubScope {
                surface,
                repositories: repositories.clone(),
                access: self.access.unwrap_or_default(),
            })
        };
        let git_hosts = if self.hosts.is_empty() { parse_all(&["github.com"])? } else { self.hosts.clone() };
        let mut rules =
            vec![self.rule(&api_hosts, scope(Surface::Api)), self.rule(&git_hosts, scope(Surface::Git))];
        let mut injections = vec![
            self.injection(&api_hosts, bearer(), scope(Surface::Api))?,
            self.injection(&git_hosts, json!({ "username": "x-access-token" }), scope(Surface::Git))?,
        ];
        if self.hosts.is_empty() {
            let raw = parse_all(&["raw.githubusercontent.com"])?;
            // The API gives out addresses there that carry a token of their own, for reading one file.
            let guest_credentials = GuestCredentials::Named(vec!["token".into()]);
            injections.push(InjectTable {
                guest_credentials,
                ..self.injection(&raw, bearer(), scope(Surface::Files))?
            });
            let files = parse_all(&["github.com", "codeload.github.com", "raw.githubusercontent.com"])?;
            // Downloads are redirected to these, with signed URLs.
            let storage = ["github-cloud", "objects", "release-assets"]
                .map(|name| format!("{name}.githubusercontent.com"));
            let storage = self.rule(&parse_all(&storage.each_ref().map(String::as_str))?, None);
            rules.extend([
                self.rule(&files, scope(Surface::Files)),
                Rule { methods: parse_all(&["GET", "HEAD"])?, ..storage },
            ]);
        } else if self.env.is_empty() {
            // `gh` reads this variable for every host but github.com.
            let variable: EnvName = "GH_ENTERPRISE_TOKEN".parse()?;
            injections.iter_mut().for_each(|injection| injection.env.push(variable.clone()));
        }
        Ok(Expansion { rules, injections })
    }

    fn ports(&self) -> List<PortRange> {
        let default = if self.plaintext {
            vec![Port::HTTP.into(), Port::HTTPS.into()]
        } else {
            vec![Port::HTTPS.into()]
        };
        if self.ports.is_empty() { List(default) } else { self.ports.clone() }
    }

    fn rule(&self, hosts: &List<HostPattern>, github: Option<GithubScope>) -> Rule {
        let conditions = Conditions { github, ..Conditions::default() }.into();
        Rule {
            hosts: hosts.clone(),
            ports: self.ports(),
            private: self.private,
            inspect: Some(true),
            conditions,
            ..Rule::default()
        }
    }

    fn injection(
        &self,
        hosts: &List<HostPattern>,
        config: Value,
        github: Option<GithubScope>,
    ) -> Result<InjectTable, Invalid> {
        Ok(InjectTable {
            hosts: hosts.clone(),
            ports: self.ports(),
            methods: List::default(),
            paths: List::default(),
            plugin: Some("api-key".parse()?),
            protocol: None,
            host_keys: List::default(),
            client_certificate: None,
            placeholder: self.placeholder.clone(),
            digest: None,
            secrets: [("key".into(), self.secret.clone())].into(),
            writable: Vec::new(),
            env: if self.env.is_empty() { parse_all(self.name.defaults().1)?.0 } else { self.env.clone() },
            config: config.as_object().cloned().unwrap_or_default(),
            plaintext: self.plaintext,
            scrub: None,
            guest_credentials: GuestCredentials::default(),
            budget: self.budget,
            fetch: List::default(),
            fetch_private: self.private,
            service: Some(self.name),
            github,
        })
    }
}

fn bearer() -> Value {
    json!({ "header": "authorization", "prefix": "Bearer " })
}

fn parse_all<T: FromStr<Err = Invalid>>(texts: &[&str]) -> Result<List<T>, Invalid> {
    texts.iter().map(|text| text.parse()).collect::<Result<_, _>>().map(List)
}
