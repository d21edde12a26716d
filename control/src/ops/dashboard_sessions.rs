//! Gives a person who has signed in to the dashboard an API key that expires.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use porthole_config::key_role::KeyRole;
use porthole_config::settings::{DashboardSignIn, Oidc};
use porthole_config::{Name, Secret};
use porthole_runtime::oidc::Identity;

use crate::error::{Error, Result};
use crate::random;
use crate::store::{ApiKeyRow, new_api_key};
use crate::write_queue::WriteQueue;

/// A person gets the first of these roles that lists them.
const ROLES: [KeyRole; 4] = [KeyRole::Admin, KeyRole::Policy, KeyRole::Sandboxes, KeyRole::ReadOnly];
/// A further sign-in ends the person's oldest.
const MAX_SESSIONS_PER_PERSON: usize = 16;
const DIGEST_LENGTH: usize = 8;
const SUFFIX_LENGTH: usize = 4;
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) async fn begin(
    queue: &Arc<WriteQueue>,
    oidc: &Oidc,
    dashboard: &DashboardSignIn,
    identity: &Identity,
) -> Result<Secret> {
    let has = |role: &KeyRole| {
        dashboard.roles.get(role).into_iter().flatten().any(|principal| identity.is_in(principal))
    };
    let role = ROLES
        .into_iter()
        .find(has)
        .ok_or_else(|| Error::Invalid(format!("{} has no role in the dashboard", identity.name)))?;
    // The audit log shows a key's name, so that is made of the person's. The digest tells similar names apart.
    let name = identity.name.to_ascii_lowercase().replace(|char: char| !char.is_ascii_alphanumeric(), "-");
    let name = String::from_iter(name.chars().take(Name::MAX_LENGTH - DIGEST_LENGTH - SUFFIX_LENGTH - 2));
    let digest = digest(&SHA256, identity.name.as_bytes());
    let digest =
        String::from_iter(digest.as_ref()[..DIGEST_LENGTH / 2].iter().map(|byte| format!("{byte:02x}")));
    let prefix = format!("{name}-{digest}-").trim_start_matches('-').to_owned();
    let mut row = ApiKeyRow::new(format!("{prefix}{}", random::text::<SUFFIX_LENGTH>()).parse()?, role, None);
    row.expires_at = Some(row.created_at + oidc.session_length());

    let issued = queue.commit(move |tx, changes| {
        let mut earlier = tx.api_keys(None)?;
        earlier.retain(|key| key.expires_at.is_some() && key.name.as_str().starts_with(&prefix));
        if let Some(oldest) = earlier
            .iter()
            .min_by_key(|key| key.created_at)
            .filter(|_| earlier.len() >= MAX_SESSIONS_PER_PERSON)
        {
            tx.revoke_api_key(&oldest.id)?;
            changes.api_keys = Some(tx.api_key_fingerprints()?);
        }
        let secret = new_api_key();
        tx.add_api_key(&row, &secret).map(|()| secret)
    });
    issued.await
}

/// An expired key begins no call. Revoking it also ends its open calls.
pub(crate) async fn keep_revoking_expired(queue: Arc<WriteQueue>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let revoked = queue.commit(|tx, changes| {
            let expired = Vec::from_iter(tx.api_keys(None)?.into_iter().filter(ApiKeyRow::has_expired));
            expired.iter().try_for_each(|key| tx.revoke_api_key(&key.id))?;
            changes.api_keys = (!expired.is_empty()).then(|| tx.api_key_fingerprints()).transpose()?;
            Ok(())
        });
        if let Err(error) = revoked.await {
            tracing::warn!(%error, "cannot revoke the keys that have expired");
        }
    }
}
