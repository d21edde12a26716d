//! Reads what rules can match in an HTTP request besides its method and path: the query, headers, JSON fields, MCP
//! messages and GraphQL operations.
//!
//! The guest is hostile, so whatever a server could read differently is [`Gap::Unreadable`], and is never guessed.

mod details;
mod gap;
mod github_endpoint;
mod graphql;
mod graphql_http;
mod json;
mod mcp;
mod media_type;
mod message;
mod model_call;
mod parameters;

pub mod github;
#[cfg(any(test, fuzzing))]
pub mod invariants;

pub use self::details::{Details, Head};
pub use self::gap::{Gap, Known};
pub(crate) use self::github_endpoint::{Endpoint, Surface};
pub use self::graphql::OperationType;
pub(crate) use self::json::Pointer;
pub(crate) use self::mcp::McpMessage;
pub use self::mcp::filter_tool_list;
pub(crate) use self::message::Message;
pub use self::message::Reads;
pub use self::model_call::{ModelCall, ModelEndpoint};
pub(crate) use self::parameters::Values;
