//! Injections for protocols other than HTTP, in which the gateway signs in for the guest.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ssh_key::PublicKey;

use super::glob::Glob;
use super::list::List;
use crate::document::reword;
use crate::{Invalid, Port};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum LoginProtocol {
    #[serde(alias = "postgresql")]
    Postgres,
    Ssh,
}

#[derive(Debug)]
pub enum Login {
    Postgres(PostgresLogin),
    Ssh(SshLogin),
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PostgresLogin {
    pub user: String,
    pub database: String,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SshLogin {
    /// By default, the user that the guest names.
    pub user: Option<String>,
    /// If there are any, only git may run, and only on these.
    #[serde(default)]
    repositories: List<Glob>,
    #[serde(skip)]
    pub host_keys: Vec<PublicKey>,
}

/// A command with which git reaches a repository over SSH.
#[derive(Debug, PartialEq, Eq)]
pub struct GitCommand<'a> {
    /// Without outer slashes and `.git`.
    pub repository: &'a str,
    pub is_push: bool,
}

impl LoginProtocol {
    pub(super) fn default_port(self) -> Port {
        Port::new(match self {
            Self::Postgres => 5432,
            Self::Ssh => 22,
        })
        .expect("it is not zero")
    }

    /// The key of `secrets`.
    pub(super) fn secret(self) -> &'static str {
        match self {
            Self::Postgres => "password",
            Self::Ssh => "private_key",
        }
    }
}

impl Login {
    pub(super) fn new(
        protocol: LoginProtocol,
        config: serde_json::Map<String, serde_json::Value>,
        host_keys: &[String],
    ) -> Result<Self, Invalid> {
        match protocol {
            LoginProtocol::Postgres => {
                let login: PostgresLogin = read_config(config)?;
                if [&login.user, &login.database].iter().any(|name| name.is_empty() || name.contains('\0')) {
                    bail!("`user` and `database` must be names");
                }
                Ok(Self::Postgres(login))
            }
            LoginProtocol::Ssh if host_keys.is_empty() => {
                bail!("it needs `host_keys`, the server's public keys, as `ssh-keyscan` prints them")
            }
            LoginProtocol::Ssh => {
                let host_keys = host_keys.iter().map(|line| read_host_key(line)).collect::<Result<_, _>>()?;
                Ok(Self::Ssh(SshLogin { host_keys, ..read_config(config)? }))
            }
        }
    }
}

impl SshLogin {
    pub fn is_only_for_git(&self) -> bool {
        !self.repositories.is_empty()
    }

    /// Whether a guest cannot rename a repository by what it puts in front, such as `~/` or the home folder.
    pub fn fixes_names(&self) -> bool {
        self.is_only_for_git()
            && self.repositories.iter().all(|pattern| !bare_name(pattern.as_str()).starts_with('*'))
    }

    pub fn allows(&self, command: &GitCommand<'_>) -> bool {
        let matches =
            |pattern: &Glob| Glob::new(bare_name(pattern.as_str()).into()).matches(command.repository);
        self.repositories.is_empty() || self.repositories.iter().any(matches)
    }
}

impl<'a> GitCommand<'a> {
    /// A shell runs the command, so only the form that git itself sends is accepted, with a plain path.
    pub fn parse(command: &'a [u8]) -> Option<Self> {
        let (program, path) = str::from_utf8(command).ok()?.strip_suffix('\'')?.split_once(" '")?;
        let is_push = match program.strip_prefix("git-").or(program.strip_prefix("git "))? {
            "receive-pack" => true,
            "upload-pack" | "upload-archive" => false,
            _ => return None,
        };
        let repository = bare_name(path);
        let is_plain = |segment: &str| {
            !["", ".", ".."].contains(&segment)
                && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.~@+".contains(&byte))
        };
        (!path.starts_with('-') && repository.split('/').all(is_plain))
            .then_some(Self { repository, is_push })
    }

    /// To a shell, an accepted command is a git program and one quoted word.
    #[cfg(any(test, fuzzing))]
    pub fn check(command: &'a [u8]) {
        let Some(Self { repository, .. }) = Self::parse(command) else { return };
        assert!(command.starts_with(b"git") && command.iter().filter(|byte| **byte == b'\'').count() == 2);
        assert!(!command.iter().any(|byte| b"\\!$`;&|\n\0".contains(byte)));
        assert!(!repository.split('/').any(|segment| segment == ".."));
    }
}

fn bare_name(path: &str) -> &str {
    let path = path.trim_matches('/');
    path.strip_suffix(".git").unwrap_or(path)
}

fn read_config<T: DeserializeOwned>(
    config: serde_json::Map<String, serde_json::Value>,
) -> Result<T, Invalid> {
    serde_json::from_value(config.into())
        .map_err(|error| Invalid(format!("in `config`: {}", reword(&error.to_string()))))
}

/// Takes a line of a `.pub` file, or of `known_hosts`, which starts with the host's name.
fn read_host_key(line: &str) -> Result<PublicKey, Invalid> {
    let words = Vec::from_iter(line.split_whitespace());
    let key = words.windows(2).take(2).find_map(|pair| PublicKey::from_openssh(&pair.join(" ")).ok());
    key.ok_or_else(|| {
        Invalid("each of `host_keys` must be a public key, such as \"ssh-ed25519 AAAA…\"".into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gits_own_commands_are_taken_for_git() {
        let parse = |command: &'static str| GitCommand::parse(command.as_bytes());
        assert_eq!(
            parse("git-receive-pack '/acme/app.git'"),
            Some(GitCommand { repository: "acme/app", is_push: true })
        );
        assert_eq!(
            parse("git upload-pack 'acme/app/'"),
            Some(GitCommand { repository: "acme/app", is_push: false })
        );
        for command in [
            "git-upload-pack 'acme/app'; id",
            "git-upload-pack 'acme/app'; id 'a'",
            "git-upload-pack 'acme/app/../secret'",
            "git-upload-pack 'acme/app/...git'",
            "git-upload-pack '--help'",
            "git-upload-pack 'acme/$(id)'\n",
            "id; git-upload-pack 'acme/app'",
            "git-lfs-authenticate 'acme/app'",
        ] {
            assert_eq!(parse(command), None, "{command}");
        }
        GitCommand::check(b"git-upload-archive '~git/app.git/'");
    }
}
