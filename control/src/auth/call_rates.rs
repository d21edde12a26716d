//! Limits the rate of each tenant's calls, with the generic cell rate algorithm.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use porthole_config::Name;

use crate::error::{Error, Result};

/// A tenant can make this much time's calls at once.
const BURST: Duration = Duration::from_secs(1);

/// When each tenant's calls so far would have ended, if they had come at its rate.
#[derive(Default)]
pub(crate) struct CallRates(Mutex<HashMap<Name, Instant>>);

impl CallRates {
    pub(crate) fn admit(&self, tenant: &Name, per_second: NonZeroU32, now: Instant) -> Result<()> {
        let mut all = self.0.lock();
        let end = all.entry(tenant.clone()).or_insert(now);
        let next = now.max(*end) + Duration::from_secs(1) / per_second.get();
        if next > now + BURST {
            return Err(Error::RateExceeded(per_second.get()));
        }
        *end = next;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::name;

    #[test]
    fn a_tenant_gets_a_burst_and_then_its_rate() {
        let (rates, start) = (CallRates::default(), Instant::now());
        let admitted = |tenant, millis| {
            let now = start + Duration::from_millis(millis);
            (0..100).filter(|_| rates.admit(&name(tenant), NonZeroU32::new(10).unwrap(), now).is_ok()).count()
        };
        assert_eq!(
            [admitted("a", 0), admitted("b", 0), admitted("a", 300), admitted("a", 60_000)],
            [10, 10, 3, 10]
        );
    }
}
