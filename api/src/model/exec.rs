//! The input and output of a program that runs in a sandbox.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The first value of the request's body. Any number of `ExecInput` values follow. The program's input ends with the
/// body.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    pub command: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecInput {
    /// Base64.
    pub stdin: String,
}

/// One line of the response. The last line is `exit` or `error`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExecEvent {
    /// Base64.
    Stdout(String),
    /// Base64.
    Stderr(String),
    Exit(u8),
    Error(String),
}
