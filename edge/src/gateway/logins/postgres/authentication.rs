//! Answers a PostgreSQL server's authentication requests.

use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use porthole_config::Secret;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::gateway::sandbox::Sandbox;
use crate::proxy::scrub::SecretFinder;

const MAX_MESSAGE_BYTES: u32 = 16 << 10;
const MAX_MESSAGES: usize = 16;
const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

pub(super) struct Credentials<'a> {
    pub(super) user: &'a str,
    pub(super) password: Option<&'a Secret>,
    /// Without TLS, only SCRAM is used, since it never sends anything that could be replayed.
    pub(super) has_tls: bool,
}

/// Returns the messages for the guest, which end with `AuthenticationOk`.
pub(super) async fn authenticate(
    server: &mut (impl AsyncRead + AsyncWrite + Unpin),
    sandbox: &Sandbox,
    Credentials { user, password: secret, has_tls }: Credentials<'_>,
) -> Result<Vec<u8>> {
    let password = || {
        secret
            .map(|secret| secret.expose().as_bytes())
            .context("the server wants a password, and the injection has none")
    };
    let (mut for_guest, mut scram) = (Vec::new(), None::<ScramSha256>);
    for _ in 0..MAX_MESSAGES {
        let (tag, length) = (server.read_u8().await?, server.read_u32().await?);
        ensure!((8..=MAX_MESSAGE_BYTES).contains(&length), "the server does not speak PostgreSQL's protocol");
        let mut body = vec![0; length as usize - 4];
        server.read_exact(&mut body).await?;
        let ((code, data), mut reply) =
            (body.split_first_chunk().context("it is too short")?, BytesMut::new());
        match (tag, u32::from_be_bytes(*code)) {
            (b'E', _) => bail!("the server refuses the login: {}", error_text(&body, secret)),
            // The server says which version of the protocol it speaks.
            (b'v', _) => for_guest.extend(message(tag, &body)),
            (b'R', OK) => {
                ensure!(scram.is_none(), "the server did not prove that it knows the password");
                return Ok([for_guest, message(tag, &body)].concat());
            }
            (b'R', CLEARTEXT) if has_tls => frontend::password_message(password()?, &mut reply)?,
            (b'R', MD5) if has_tls => frontend::password_message(
                md5_hash(user.as_bytes(), password()?, data.try_into()?).as_bytes(),
                &mut reply,
            )?,
            (b'R', SASL) if data.split(|byte| *byte == 0).any(|name| name == SCRAM_SHA_256.as_bytes()) => {
                let first =
                    scram.insert(ScramSha256::new(password()?, ChannelBinding::unsupported())).message();
                frontend::sasl_initial_response(SCRAM_SHA_256, first, &mut reply)?
            }
            (b'R', SASL_CONTINUE) => {
                let (mut state, data) =
                    (scram.take().context("the server's messages are out of order")?, data.to_vec());
                let state = sandbox.run_blocking(move || state.update(&data).map(|()| state)).await?;
                frontend::sasl_response(scram.insert(state).message(), &mut reply)?
            }
            (b'R', SASL_FINAL) => {
                scram.take().context("the server's messages are out of order")?.finish(data)?
            }
            _ if has_tls => bail!("the server asks for a kind of authentication other than a password"),
            _ => bail!("without TLS, the gateway signs in only by SCRAM-SHA-256"),
        }
        server.write_all(&reply).await?;
        server.flush().await?;
    }
    bail!("the server sends too many messages before the login")
}

pub(super) fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

/// The message of an ErrorResponse. A server that was sent the password could quote it.
fn error_text(fields: &[u8], password: Option<&Secret>) -> String {
    let text = fields.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(b"M")).unwrap_or_default();
    let masked = password.and_then(|password| SecretFinder::of(std::slice::from_ref(password))?.masked(text));
    String::from_utf8_lossy(masked.as_deref().unwrap_or(text)).chars().take(300).collect()
}
