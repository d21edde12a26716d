//! Sends each held request to `[approvals] webhook`, and carries out the decision in the response, if it has one.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http_body_util::{BodyExt, Limited};
use jiff::Timestamp;
use porthole_api::model::Approve;
use porthole_config::Period;
use porthole_runtime::webhook::signed_request;
use serde::Deserialize;
use serde_json::json;

use super::{audit, decisions, views};
use crate::held_requests::Held;
use crate::leader::Leader;
use crate::store::Purpose;

const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// The pauses before the second and later attempts.
const BACKOFF_SECONDS: [u64; 4] = [1, 4, 15, 60];

#[derive(Deserialize)]
#[serde(tag = "decision", rename_all = "lowercase")]
enum Answer {
    Approve {
        #[serde(rename = "for")]
        period: Option<Period>,
        #[serde(default)]
        whole_host: bool,
    },
    Reject,
}

/// The receiver may keep its response waiting for as long as the request waits.
pub(super) async fn ask(leader: Arc<Leader>, held: Arc<Held>) {
    let Some(Some(answer)) = held.ended.run_until_cancelled(deliver(&leader, &held)).await else { return };
    let key = audit::internal_key("webhook");
    let (action, decided) = match answer {
        Answer::Approve { period, whole_host } => (
            "approve",
            decisions::approve(&leader, key.clone(), &held, Approve { period, whole_host, add_rule: false })
                .await,
        ),
        Answer::Reject => ("reject", decisions::reject(&leader, key.clone(), &held).await),
    };
    let (status, detail) =
        decided.map_or_else(|error| (409, error.to_string()), |decided| (200, decided.result.summary));
    if let Err(error) = audit::record(&leader.queue, &key, &held, action, status, detail).await {
        tracing::warn!(%error, "cannot record a webhook's decision");
    }
}

async fn deliver(leader: &Leader, held: &Held) -> Option<Answer> {
    let mut pauses = BACKOFF_SECONDS.into_iter();
    loop {
        match post(leader, held).await {
            Ok(answer) => return answer,
            Err(error) => tracing::warn!("the approvals' webhook failed: {error:#}"),
        }
        tokio::time::sleep(Duration::from_secs(pauses.next()?)).await;
    }
}

/// `None` if the receiver has only taken note.
async fn post(leader: &Leader, held: &Held) -> Result<Option<Answer>> {
    let (url, client) = leader.installation.approval_webhook.as_ref().context("there is none")?;
    let secret = leader.queue.transact(|tx| tx.authority(Purpose::Hooks)).await?.key;
    let message = json!({ "type": "approval.requested", "timestamp": held.request.created_at, "data": views::describe(held) });
    let request = signed_request(
        url,
        &secret,
        held.request.id.as_str(),
        Timestamp::now().as_second(),
        message.to_string(),
    )?;
    let (head, body) = client.request(request).await?.into_parts();
    ensure!(head.status.is_success(), "it responded with {}", head.status);
    let body =
        Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(|error| anyhow!(error))?.to_bytes();
    let has_decision =
        serde_json::from_slice::<serde_json::Value>(&body).is_ok_and(|json| json.get("decision").is_some());
    let answer = has_decision.then(|| serde_json::from_slice(&body)).transpose();
    Ok(answer
        .inspect_err(|error| tracing::warn!(%error, "ignored the decision of the approvals' webhook"))
        .unwrap_or_default())
}
