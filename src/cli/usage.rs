//! `porthole usage`: the bytes and tokens of each sandbox, model or label.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;
use porthole_api::model::Usage;
use porthole_config::log::ModelUsage;
use serde::Serialize;

use super::context::Context;
use crate::output::{cells, escaped, or_dash};

#[derive(Args)]
pub(super) struct UsageArgs {
    /// Sum up the tokens of each model
    #[arg(long, conflicts_with = "by_label")]
    by_model: bool,
    /// Sum up the sandboxes that have the same value of this label
    #[arg(long, value_name = "KEY")]
    by_label: Option<String>,
}

#[derive(Serialize)]
struct ModelTotal {
    #[serde(flatten)]
    usage: ModelUsage,
    tokens: u64,
}

#[derive(Default, Serialize)]
struct LabelTotal {
    /// `None` for the sandboxes without the label.
    value: Option<String>,
    sandboxes: u64,
    bytes_in: u64,
    bytes_out: u64,
    tokens: u64,
}

impl UsageArgs {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (usage, output): (Vec<Usage>, _) = (context.get("/v1/usage").await?, context.output);
        if self.by_model {
            let headings = ["MODEL", "CALLS", "INPUT", "OUTPUT", "TOKENS", "ESTIMATED"];
            output.show_table(&by_model(&usage), headings, |ModelTotal { usage, tokens }| {
                cells([
                    &escaped(&usage.model),
                    &usage.calls,
                    &usage.input,
                    &usage.output,
                    tokens,
                    &usage.estimated,
                ])
            })
        } else if let Some(key) = self.by_label {
            let headings = ["VALUE", "SANDBOXES", "BYTES IN", "BYTES OUT", "TOKENS"];
            output.show_table(
                &by_label(&usage, &key),
                headings,
                |LabelTotal { value, sandboxes, bytes_in, bytes_out, tokens }| {
                    cells([&or_dash(value.as_deref().map(escaped)), sandboxes, bytes_in, bytes_out, tokens])
                },
            )
        } else {
            let headings = ["NAME", "ID", "BYTES IN", "BYTES OUT", "TOKENS", "DELETED"];
            output.show_table(&usage, headings, |Usage { id, name, traffic, tokens, deleted_at, .. }| {
                cells([name, id, &traffic.bytes_in, &traffic.bytes_out, tokens, &or_dash(*deleted_at)])
            })
        }
    }
}

fn by_model(usage: &[Usage]) -> Vec<ModelTotal> {
    let mut totals = BTreeMap::<&str, ModelUsage>::new();
    for model in usage.iter().flat_map(|sandbox| &sandbox.models) {
        totals.entry(&model.model).and_modify(|total| total.add(model)).or_insert_with(|| model.clone());
    }
    totals.into_values().map(|usage| ModelTotal { tokens: usage.tokens(), usage }).collect()
}

fn by_label(usage: &[Usage], key: &str) -> Vec<LabelTotal> {
    let mut totals = BTreeMap::new();
    for Usage { labels, traffic, tokens, .. } in usage {
        let total = totals
            .entry(labels.get(key))
            .or_insert_with(|| LabelTotal { value: labels.get(key).cloned(), ..LabelTotal::default() });
        total.sandboxes += 1;
        total.bytes_in += traffic.bytes_in;
        total.bytes_out += traffic.bytes_out;
        total.tokens += tokens;
    }
    totals.into_values().collect()
}
