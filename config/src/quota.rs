//! What a tenant may have, and what its sandboxes count for.

use std::num::NonZeroU32;

use derive_more::Add;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Size;
use crate::sandbox::{DEFAULT_OVERLAY_DISK, DEFAULT_PROCESS_DISK, DEFAULT_PROCESS_MEMORY, Driver, Spec};

/// `null` is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Quota {
    pub sandboxes: Option<u32>,
    /// The sum over all the tenant's sandboxes, like `disk`. A sleeping sandbox counts, since any request can wake it.
    pub memory: Option<Size>,
    pub disk: Option<Size>,
    pub images: Option<u32>,
    pub snapshots: Option<u32>,
    /// The rate of API calls with the keys that are confined to the tenant.
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub calls_per_second: Option<NonZeroU32>,
}

/// What some sandboxes count for. Sizes are in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Add, Serialize, Deserialize, ToSchema)]
pub struct Allocation {
    pub sandboxes: u64,
    pub memory: u64,
    pub disk: u64,
}

impl Allocation {
    pub fn of(spec: &Spec) -> Self {
        let (memory, disk) = match spec.driver {
            Driver::External => (0, 0),
            Driver::Process => (DEFAULT_PROCESS_MEMORY.0, DEFAULT_PROCESS_DISK.0),
            // Only its host knows the size of an image folder's disk.
            Driver::Qemu | Driver::Firecracker | Driver::CloudHypervisor => {
                (spec.memory_to_start(), DEFAULT_OVERLAY_DISK.0)
            }
        };
        let (own_memory, own_disk) = (spec.resources.memory, spec.resources.disk);
        Self {
            sandboxes: 1,
            memory: own_memory.map_or(memory, |size| size.0),
            disk: own_disk.map_or(disk, |size| size.0),
        }
    }

    pub fn without(self, part: Self) -> Self {
        Self {
            sandboxes: self.sandboxes.saturating_sub(part.sandboxes),
            memory: self.memory.saturating_sub(part.memory),
            disk: self.disk.saturating_sub(part.disk),
        }
    }
}

impl Quota {
    /// What is wrong with going from `before` to `after`. A tenant that is over its quota can still shrink.
    pub fn objection(&self, before: Allocation, after: Allocation) -> Option<String> {
        let exceeds = |limit: u64, before, after| after > before && after > limit;
        let too_many =
            self.sandboxes.filter(|limit| exceeds((*limit).into(), before.sandboxes, after.sandboxes));
        let sizes = [
            ("memory", self.memory, before.memory, after.memory),
            ("disk", self.disk, before.disk, after.disk),
        ];
        too_many.map(|limit| format!("its quota of sandboxes is {limit}")).or_else(|| {
            sizes.into_iter().find_map(|(what, limit, before, after)| {
                let limit = limit.filter(|limit| exceeds(limit.0, before, after))?;
                Some(format!(
                    "its quota of {what} is {limit}, and {} more would make {}",
                    Size(after - before),
                    Size(after)
                ))
            })
        })
    }
}
