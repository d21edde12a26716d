//! The external source of a secret's value.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Period;

/// Where a secret's value comes from: a file or a command. Control reads or runs the source as its own user.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Source {
    #[schema(value_type = Option<String>)]
    pub file: Option<PathBuf>,
    /// A program and its arguments. The program's output is the secret's value.
    pub command: Vec<String>,
    /// How often to read the source. The default is one second for a file, and five minutes for a command.
    pub refresh: Option<Period>,
}
