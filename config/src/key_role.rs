//! The roles of API keys.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Every role can read. `policy` can also change policies, plugins and secrets. `sandboxes` can also run and enter sandboxes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum KeyRole {
    Admin,
    Policy,
    Sandboxes,
    ReadOnly,
}

displayed_as_serialized!(KeyRole);
