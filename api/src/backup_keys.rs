//! The age keys that decrypt backups: the operator's recovery keys, and an installation's own keys.

use age::pq::{Identity, Recipient};
use age::secrecy::ExposeSecret;
use anyhow::{Context, Result, anyhow};
use porthole_config::Secret;

const KEY_PREFIX: &str = "AGE-SECRET-KEY-PQ-";
const MAX_RECOVERY_KEYS: usize = 64;

/// Secret keys, from the oldest to the newest.
#[derive(Clone, Default)]
pub struct BackupKeys(Vec<Identity>);

impl BackupKeys {
    pub fn generate() -> Self {
        Self(vec![Identity::generate()])
    }

    /// Finds the recovery keys in a file that a person saved, and ignores any text around the keys.
    pub fn from_saved(saved: &[u8]) -> Result<Self> {
        let keys = find_keys(saved).into_iter().collect::<Result<Vec<_>, _>>();
        match keys.map_err(|_| anyhow!("the key in it is cut short or mistyped"))? {
            keys if keys.is_empty() => Err(anyhow!("it holds no key that begins with {KEY_PREFIX}")),
            keys if keys.len() > MAX_RECOVERY_KEYS => Err(anyhow!("it holds over {MAX_RECOVERY_KEYS} keys")),
            keys => Ok(Self(keys)),
        }
    }

    /// Parses an installation's key file. A damaged line is skipped, so that the other keys still work.
    pub fn from_lines(lines: &[u8]) -> Self {
        Self(find_keys(lines).into_iter().flatten().collect())
    }

    /// Appends the `newer` keys. A key that is in both lists moves to the end.
    pub fn and(mut self, newer: Self) -> Self {
        let added = newer.join("\n");
        self.0.retain(|key| !added.expose().contains(key.to_string().expose_secret()));
        self.0.extend(newer.0);
        self
    }

    pub fn join(&self, separator: &str) -> Secret {
        let keys = Vec::from_iter(self.0.iter().map(Identity::to_string));
        Secret::new(Vec::from_iter(keys.iter().map(ExposeSecret::expose_secret)).join(separator))
    }

    pub fn identities(&self) -> &[Identity] {
        &self.0
    }

    /// The public half of the newest key.
    pub fn recipient(&self) -> Result<Recipient> {
        Ok(self.0.last().context("there is no key for backups")?.to_public())
    }
}

fn find_keys(text: &[u8]) -> Vec<Result<Identity, &'static str>> {
    // PowerShell saves files in UTF-16. A key is ASCII, so removing the zero bytes is enough to read it.
    let text = String::from_utf8_lossy(text).replace('\0', "").to_ascii_uppercase();
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-');
    words.filter(|word| word.starts_with(KEY_PREFIX)).map(str::parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saved_key_is_found_in_whatever_surrounds_it() {
        let key = BackupKeys::generate().join("").expose().to_owned();
        let utf16 = format!("\u{feff}{key}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            format!("\u{feff}{key}\r\n"),
            format!("# for the server\r\n\r\n  {key}  # since May"),
            format!("{{\"key\":\"{key}\",\"public_key\":\"age1pq1x\"}}"),
            format!("$ porthole recovery-key new\n{key}\nKeep this key elsewhere."),
            format!("RECOVERY_KEY='{}'", key.to_lowercase()),
        ];
        for saved in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(BackupKeys::from_saved(&saved).unwrap().join(" ").expose(), key);
        }
        for (saved, reason) in
            [("", "holds no key"), (&key[..60], "cut short"), (&format!("{key}\n").repeat(65), "over 64")]
        {
            assert!(BackupKeys::from_saved(saved.as_bytes()).err().unwrap().to_string().contains(reason));
        }
    }
}
