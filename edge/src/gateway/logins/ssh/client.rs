//! The gateway's SSH connection to the server.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use porthole_wire::plugins::StoredSecret;
use russh::client::{Config, Handle, Handler, connect_stream};
use russh::keys::{
    Algorithm, HashAlg, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate, decode_secret_key,
};

use crate::gateway::upstream::UpstreamStream;

pub(super) type Client = Handle<HostKeyCheck>;

pub(super) struct HostKeyCheck(Vec<PublicKey>);

impl Handler for HostKeyCheck {
    type Error = anyhow::Error;

    async fn check_server_key(&mut self, offered: &PublicKeyOrCertificate) -> Result<bool> {
        let PublicKeyOrCertificate::PublicKey { key, .. } = offered else {
            bail!("the server presents a certificate")
        };
        let is_known = self.0.iter().any(|known| known.key_data() == key.key_data());
        ensure!(
            is_known,
            "the server's host key, {}, is not among `host_keys`",
            key.fingerprint(HashAlg::Sha256)
        );
        Ok(true)
    }
}

pub(super) async fn sign_in(
    stream: UpstreamStream,
    host_keys: &[PublicKey],
    user: &str,
    secret: &StoredSecret,
) -> Result<Client> {
    let name = &secret.name.name;
    let is_public = PublicKey::from_openssh(secret.value.expose().trim()).is_ok();
    ensure!(!is_public, "the secret `{name}` is a public key: store the file without `.pub`");
    // The parser's errors could quote the secret.
    let key = decode_secret_key(secret.value.as_pem().expose().trim(), None).ok();
    let key =
        key.with_context(|| format!("the secret `{name}` is not a private key without a passphrase"))?;
    // A server has several keys, and must be asked for one that is known.
    let algorithms = host_keys.iter().flat_map(|known| match known.algorithm() {
        Algorithm::Rsa { .. } => {
            [HashAlg::Sha512, HashAlg::Sha256].map(|hash| Algorithm::Rsa { hash: Some(hash) }).into()
        }
        algorithm => vec![algorithm],
    });
    let mut config = Config::default();
    config.preferred.key = Vec::from_iter(algorithms).into();
    config.channel_buffer_size = 4;
    let mut client = connect_stream(config.into(), stream, HostKeyCheck(host_keys.into())).await?;
    let key = PrivateKeyWithHashAlg::new(Arc::new(key), Some(HashAlg::Sha512));
    ensure!(
        client.authenticate_publickey(user, key).await?.success(),
        "the server refuses the key for the user {user:.64?}"
    );
    Ok(client)
}
