//! The messages with which a PostgreSQL connection begins.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

/// PostgreSQL's own limit.
const MAX_STARTUP_BYTES: usize = 10_000;
const CANCEL: u32 = 80_877_102;
const SSL: u32 = 80_877_103;
const GSS_ENCRYPTION: u32 = 80_877_104;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum StartupPacket {
    Ssl,
    GssEncryption,
    /// With the process id and key of the session whose query is to be cancelled.
    Cancel(Vec<u8>),
    Startup(Startup),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Startup {
    version: u32,
    parameters: Vec<(String, String)>,
}

impl StartupPacket {
    /// Reads nothing beyond the message, so that plaintext which follows an SSLRequest cannot pass for encrypted.
    pub(crate) async fn read(guest: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let length = guest.read_u32().await? as usize;
        let mut body = vec![0; length.checked_sub(4).filter(|_| length <= MAX_STARTUP_BYTES).unwrap_or(0)];
        guest.read_exact(&mut body).await?;
        Self::parse(&body).ok_or(io::Error::new(
            io::ErrorKind::InvalidData,
            "it does not begin as PostgreSQL's protocol does",
        ))
    }

    fn parse(body: &[u8]) -> Option<Self> {
        let (code, rest) = body.split_first_chunk()?;
        match u32::from_be_bytes(*code) {
            CANCEL => Some(Self::Cancel(rest.into())),
            SSL => rest.is_empty().then_some(Self::Ssl),
            GSS_ENCRYPTION => rest.is_empty().then_some(Self::GssEncryption),
            version if version >> 16 == 3 => {
                let mut words = str::from_utf8(rest).ok()?.strip_suffix("\0\0")?.split('\0');
                let mut parameters = Vec::new();
                while let Some(name) = words.next() {
                    parameters
                        .push((Some(name).filter(|name| !name.is_empty())?.into(), words.next()?.into()));
                }
                Some(Self::Startup(Startup { version, parameters }))
            }
            _ => None,
        }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let (code, rest) = match self {
            Self::Ssl => (SSL, Vec::new()),
            Self::GssEncryption => (GSS_ENCRYPTION, Vec::new()),
            Self::Cancel(key) => (CANCEL, key.clone()),
            Self::Startup(Startup { version, parameters }) => {
                let pairs =
                    String::from_iter(parameters.iter().map(|(name, value)| format!("{name}\0{value}\0")));
                (*version, (pairs + "\0").into())
            }
        };
        [&(rest.len() as u32 + 8).to_be_bytes()[..], &code.to_be_bytes(), &rest].concat()
    }
}

impl Startup {
    /// As for the server, the last value counts.
    pub(crate) fn get(&self, wanted: &str) -> Option<&str> {
        self.parameters.iter().rfind(|(name, _)| name == wanted).map(|(_, value)| value.as_str())
    }

    /// The guest's settings, for this user and database, and without replication.
    pub(crate) fn confined_to(mut self, user: &str, database: &str) -> Self {
        self.parameters.retain(|(name, _)| {
            !["user", "database", "replication"].iter().any(|own| name.eq_ignore_ascii_case(own))
        });
        self.parameters.extend([("user".into(), user.into()), ("database".into(), database.into())]);
        self
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) mod invariants {
    use super::*;

    /// A message is sent on as it came, and a confined startup names only the configured user and database.
    pub(crate) fn check(body: &[u8]) {
        let Some(opening) = StartupPacket::parse(body) else { return };
        assert_eq!(&opening.encode()[4..], body);
        let StartupPacket::Startup(startup) = opening else { return };
        let sent = StartupPacket::Startup(startup.confined_to("u", "d")).encode();
        // Read as the server does: pairs, up to an empty name.
        let words = Vec::from_iter(sent[8..].split(|byte| *byte == 0));
        let pairs = words.chunks(2).take_while(|pair| !pair[0].is_empty());
        let own = Vec::from_iter(
            pairs.filter(|pair| [&b"user"[..], b"database", b"replication"].contains(&pair[0])),
        );
        assert_eq!(own.concat(), [&b"user"[..], b"u", b"database", b"d"]);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_startup_message_names_another_user(text in r"\x00\x03\x00\x00((user|database|replication|a|)\x00(b|)\x00){0,4}\x00") {
            super::invariants::check(text.as_bytes());
        }
    }
}
