//! Reads and rotates what the installation signs with: the local roots, the keys for tokens, and the secret for hooks.

use std::sync::Arc;

use porthole_api::model::{Applied, HookSecret, RootCertificate, RootQuery, SigningKey};
use porthole_wire::watch::EdgeChange;

use crate::credentials::{provisioning, roots};
use crate::error::Result;
use crate::installation::Installation;
use crate::store::Purpose;
use crate::watch::{messages, unconfirmed};
use crate::write_queue::WriteQueue;

pub(crate) async fn roots(
    queue: &Arc<WriteQueue>,
    installation: &Arc<Installation>,
    query: RootQuery,
) -> Result<RootCertificate> {
    let shared = Arc::clone(installation);
    queue.transact(move |tx| roots::to_trust(tx, &shared.settings, query.domain.as_ref())).await
}

pub(crate) async fn rotate_roots(
    queue: &Arc<WriteQueue>,
    installation: &Arc<Installation>,
) -> Result<Applied<RootCertificate>> {
    let shared = Arc::clone(installation);
    let replaced = queue.apply(move |tx, changes| {
        tx.replace_authority(Purpose::Previews)?;
        tx.replace_authority(Purpose::Api)?;
        changes.edge.push(EdgeChange::Authority(roots::for_previews(tx, &shared.settings)?.into()));
        roots::to_trust(tx, &shared.settings, None)
    });
    let mut replaced = replaced.await?;
    replaced.unconfirmed.extend(unconfirmed(provisioning::install_roots(queue, installation).await?).await);
    Ok(replaced)
}

pub(crate) async fn hook_secret(queue: &Arc<WriteQueue>) -> Result<HookSecret> {
    Ok(HookSecret { secret: queue.transact(|tx| tx.authority(Purpose::Hooks)).await?.key.expose().into() })
}

pub(crate) async fn token_keys(queue: &Arc<WriteQueue>) -> Result<Vec<SigningKey>> {
    let keys = queue.read(|tx| tx.signing_keys()).await?;
    let keys =
        keys.into_iter().map(|(signer, current)| SigningKey { id: signer.public_key().id.clone(), current });
    Ok(keys.collect())
}

pub(crate) async fn rotate_token_key(queue: &Arc<WriteQueue>) -> Result<Applied<SigningKey>> {
    // Two steps, so that every edge can verify the key before the key signs a token.
    let added = queue.apply(|tx, changes| {
        let id = tx.add_signing_key()?;
        changes.edge.push(messages::token_keys(tx)?);
        Ok(id)
    });
    let id = added.await?.result;
    let switched = queue.apply(|tx, changes| {
        tx.sign_with(&id)?;
        changes.edge.push(messages::token_keys(tx)?);
        Ok(SigningKey { id, current: true })
    });
    switched.await
}
