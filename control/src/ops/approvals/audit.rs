//! Writes the audit entries of the decisions that are not calls of the API: a webhook's answer, and a timeout.

use std::sync::Arc;

use porthole_api::model::KeyRole;

use crate::error::Result;
use crate::held_requests::Held;
use crate::store::{ApiKeyRow, AuditNote};
use crate::write_queue::WriteQueue;

/// A key that is not stored. Its empty id tells it from any real key of the same name.
pub(super) fn internal_key(name: &str) -> ApiKeyRow {
    ApiKeyRow {
        id: String::new(),
        ..ApiKeyRow::new(name.parse().expect("a fixed name is valid"), KeyRole::Admin, None)
    }
}

/// The entry reads as the API call that would have had the same effect.
pub(super) async fn record(
    queue: &Arc<WriteQueue>,
    key: &ApiKeyRow,
    held: &Held,
    action: &str,
    status: u16,
    detail: String,
) -> Result<()> {
    let (key, path) = (key.clone(), format!("/v1/approvals/{}/{action}", held.request.id));
    let note = AuditNote { sandbox: held.sandbox.clone(), detail };
    let recorded = queue.transact(move |tx| {
        let entry = tx.begin_audit(&key, None, "POST", &path)?;
        tx.finish_audit(entry, status, &[]).and_then(|()| tx.annotate_audit(entry, &note))
    });
    recorded.await
}
