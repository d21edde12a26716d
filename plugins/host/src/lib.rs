//! Runs plugins, which are WebAssembly components of the world in `plugins/wit`. Each call has a deadline and a
//! memory limit, and can access only what it is granted.

mod body_buffer;
mod cached_edits;
mod encodings;
mod grant;
mod idle_instances;
mod imports;
mod injection_state;
mod instance;
mod invocation;
mod request_state;
mod runtime;
mod ticker;
mod validation;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use porthole_config::Digest;

pub use crate::encodings::{secret_anchors, secret_encodings, trimmed_secret};
pub use crate::grant::{Grant, HostServices, SEALED_PREFIX, SandboxLimits};
pub use crate::injection_state::InjectionState;
pub use crate::invocation::{Invocation, Outcome};
pub use crate::request_state::Edit;
pub use crate::runtime::{Plugin, Runtime};
pub use crate::validation::validate_injection;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

macro_rules! shipped {
    ($($name:literal),*) => { [$(($name, include_bytes!(concat!("../../dist/", $name, ".wasm")))),*] };
}

/// The wasm of the shipped plugins, by name.
pub static SHIPPED: [(&str, &[u8]); 6] =
    shipped!["api-key", "aws-sigv4", "git-guard", "github-app", "oauth2", "sign-in"];

pub fn shipped(name: &str) -> Option<&'static [u8]> {
    SHIPPED.iter().find(|(own, _)| *own == name).map(|(_, wasm)| *wasm)
}

pub fn digest_of(wasm: &[u8]) -> Digest {
    Digest::from_sha256(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, wasm).as_ref())
}

/// Why a plugin failed. No message contains a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is not a valid plugin: {0}")]
    Invalid(String),
    /// The plugin returned this error.
    #[error("{0}")]
    Failed(String),
    #[error("it ran for too long")]
    TooSlow,
    #[error("it crashed: {0}")]
    Crashed(String),
    /// The request body could not be read, or the plugin broke the rules for bodies.
    #[error("{0}")]
    Body(&'static str),
}

#[cfg(test)]
mod tests;
