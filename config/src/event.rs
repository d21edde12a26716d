//! The events of a sandbox's lifecycle, as control stores them and the API lists them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::lifecycle::{Cause, State};
use crate::{Name, SandboxId};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Change {
    pub time: Timestamp,
    pub sandbox: Name,
    pub sandbox_id: SandboxId,
    pub event: EventKind,
    pub cause: Cause,
    pub failure: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum EventKind {
    Created,
    Running,
    Paused,
    Hibernated,
    Archived,
    Moved,
    Stopped,
    Failed,
    Quarantined,
    Released,
    Deleted,
}

impl EventKind {
    /// The event of entering `state`. A transitional state, such as `starting`, has no event.
    pub fn of_entering(state: State) -> Option<Self> {
        match state {
            State::Running => Some(Self::Running),
            State::Paused => Some(Self::Paused),
            State::Hibernated => Some(Self::Hibernated),
            State::Archived => Some(Self::Archived),
            State::Stopped => Some(Self::Stopped),
            State::Failed => Some(Self::Failed),
            _ => None,
        }
    }
}

displayed_as_serialized!(EventKind);
