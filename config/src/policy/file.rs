//! The top level of a policy file.

use serde::{Deserialize, Serialize};
use toml::Spanned;
use utoipa::ToSchema;

use super::inject_table::InjectTable;
use super::limits::Limits;
use super::rule::Rule;
use super::service::ServiceTable;
use crate::Name;
use crate::document::{Diagnostic, Document};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    pub(super) name: Name,
    #[serde(default)]
    pub(super) mode: Mode,
    #[serde(default)]
    pub(super) include: Vec<Spanned<Name>>,
    #[serde(default)]
    pub(super) limits: Limits,
    #[serde(default)]
    pub(super) allow: Vec<Spanned<Rule>>,
    #[serde(default)]
    pub(super) ask: Vec<Spanned<Rule>>,
    #[serde(default)]
    pub(super) deny: Vec<Spanned<Rule>>,
    #[serde(default)]
    pub(super) inject: Vec<Spanned<InjectTable>>,
    #[serde(default)]
    pub(super) service: Vec<Spanned<ServiceTable>>,
}

impl File {
    pub(super) fn read(document: &Document) -> Result<Self, Diagnostic> {
        document.parse().map_err(|mut diagnostic| {
            let unknown =
                diagnostic.message.strip_prefix("unknown key `").and_then(|rest| rest.split('`').next());
            if let Some(key @ ("name" | "mode" | "include")) = unknown {
                diagnostic.message = format!("`{key}` belongs at the top, above the first table");
            } else if diagnostic.message.starts_with("invalid type: table, expected a list") {
                diagnostic.message += "; a rule starts with two brackets, as in [[allow]]";
            }
            diagnostic
        })
    }
}

/// From the strictest to the most lenient.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// Asks a person about the traffic that no rule allows or denies.
    Ask,
    /// Allows, and logs, the traffic that the policy's own rules would deny or ask about.
    Audit,
}

displayed_as_serialized!(Mode);
