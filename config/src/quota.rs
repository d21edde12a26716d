//! What a tenant may have, and what its sandboxes count for.

use std::num::NonZeroU32;

use derive_more::{Add, Mul};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::sandbox::{DEFAULT_OVERLAY_DISK, DEFAULT_PROCESS_DISK, DEFAULT_PROCESS_MEMORY, Driver, Spec};
use crate::{Invalid, Size};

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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Add, Mul, Serialize, Deserialize, ToSchema)]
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
}

impl Quota {
    /// The total after `old`, a part of it, is replaced by `new`. A tenant that is over its quota can still delete.
    pub fn replace(
        &self,
        total: Allocation,
        old: Allocation,
        new: Allocation,
    ) -> Result<Allocation, Invalid> {
        let after = Allocation {
            sandboxes: total.sandboxes.saturating_sub(old.sandboxes) + new.sandboxes,
            memory: total.memory.saturating_sub(old.memory) + new.memory,
            disk: total.disk.saturating_sub(old.disk) + new.disk,
        };
        if let Some(limit) = self.sandboxes
            && new.sandboxes > old.sandboxes
            && after.sandboxes > limit.into()
        {
            bail!("its quota of sandboxes is {limit}");
        }
        for (what, limit, before, after) in
            [("memory", self.memory, total.memory, after.memory), ("disk", self.disk, total.disk, after.disk)]
        {
            let Some(limit) = limit else { continue };
            if after > before && after > limit.0 {
                bail!(
                    "its quota of {what} is {limit}, and {} more would make {}",
                    Size(after - before),
                    Size(after)
                );
            }
            // The guest, its snapshots and its forks would keep the larger size, and count for the smaller.
            if after < before && new.sandboxes > 0 {
                bail!("under a quota of {what}, a sandbox's {what} cannot shrink; create a smaller sandbox");
            }
        }
        Ok(after)
    }
}
