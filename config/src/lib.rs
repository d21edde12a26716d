//! What can be declared to Porthole: settings, sandboxes and policies, with the one evaluator of
//! policies. Nothing here does I/O.

#[macro_use]
mod text_value;

pub mod address;
pub mod approval;
pub mod document;
pub mod event;
pub mod key_role;
pub mod lifecycle;
pub mod link;
pub mod log;
pub mod plugin;
pub mod policy;
pub mod preview;
pub mod quota;
pub mod request;
pub mod sandbox;
pub mod secret_source;
pub mod settings;

mod digest;
mod driver;
mod host;
mod name;
mod period;
mod port;
mod port_set;
mod principal;
mod secret;
mod size;

pub use self::principal::Principal;
pub use self::secret::Secret;
pub use digest::Digest;
#[cfg(fuzzing)]
pub use host::invariants::check as check_host;
pub use host::{Host, HostName, HostPattern};
pub use name::{EnvName, Name, SandboxId, ScopedName, SnapshotId};
pub use period::Period;
pub use port::Port;
pub use port_set::{PortRange, PortSet};
pub use size::Size;
pub use text_value::Invalid;
