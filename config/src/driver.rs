//! The drivers that run sandboxes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What runs a sandbox.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Driver {
    /// Processes on the host's own kernel.
    #[default]
    Process,
    /// A QEMU microvm.
    Qemu,
    Firecracker,
    CloudHypervisor,
    /// The platform runs the VM or container, in a slot that Porthole sets up.
    External,
}

impl Driver {
    /// Whether Porthole itself runs a VM for this driver.
    pub fn runs_vm(self) -> bool {
        !matches!(self, Self::Process | Self::External)
    }
}

displayed_as_serialized!(Driver);
