//! What the other roles ask of the host, and what it tells them.

use porthole_config::sandbox::Goal;
use porthole_config::{Port, SandboxId};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    Call {
        tag: u64,
        sandbox: SandboxId,
        request: Request,
    },
    /// Answers [`FromHost::Quiesce`].
    Quiet {
        tag: u64,
    },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Request {
    /// Wakes the sandbox, waits for the port, and passes back a connection to it.
    Dial(Port),
    /// The same for the guest's helper. Only control may ask.
    DialHelper,
    /// Only control may ask.
    Reach(Goal),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromHost {
    Reply {
        tag: u64,
        result: Result<(), Refusal>,
    },
    /// To the edge: this sandbox is about to stop answering. Send it nothing more without dialling.
    Quiesce {
        tag: u64,
        sandbox: SandboxId,
    },
    /// To the gateway, with the descriptors of its sockets in the slot.
    Wired {
        sandbox: SandboxId,
    },
    /// To every role: the guest has ended, and whatever is connected to it should be closed.
    Unwired {
        sandbox: SandboxId,
    },
}

/// Why a request to the host came to nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the sandbox has been deleted")]
    NoSandbox,
    #[error("nothing listens on that port")]
    PortClosed { open: Vec<Port> },
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Failed(String),
    #[error("the sandbox did not answer in time")]
    Timeout,
    #[error("too many requests are waiting for the sandbox")]
    Overloaded,
    #[error("the sandbox is in quarantine, so nothing wakes it")]
    Quarantined,
    #[error("the host role is not running")]
    HostUnavailable,
}
