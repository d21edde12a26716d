//! A policy's limits on a sandbox's connections, DNS queries, bandwidth and waits for approval.

use serde::{Deserialize, Serialize};

use crate::{Invalid, Period, Size};

/// The table `[limits]`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [limits]")]
pub(super) struct Limits {
    connections: Option<Count>,
    connections_per_second: Option<Count>,
    dns_queries_per_second: Option<Count>,
    bytes_per_second: Option<Size>,
    approval_timeout: Option<ApprovalTimeout>,
}

/// The limits in force, after defaults and the ceiling have been applied.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct EffectiveLimits {
    pub connections: u32,
    pub connections_per_second: u32,
    pub dns_queries_per_second: u32,
    /// Applies to each direction separately.
    pub bytes_per_second: Option<u64>,
    /// How long a request waits for a person.
    pub approval_seconds: u64,
}

impl EffectiveLimits {
    /// The maximum of each limit that is a count.
    pub const HIGHEST: u32 = 8192;
}

impl Limits {
    /// Takes the lower of each limit and the ceiling's. The ceiling also caps the defaults.
    pub(super) fn under(self, ceiling: Self) -> EffectiveLimits {
        let lower = |own: Option<Count>, ceiling: Option<Count>, default| {
            own.map_or(default, |own| own.0).min(ceiling.map_or(u32::MAX, |ceiling| ceiling.0))
        };
        let bandwidth = self.bytes_per_second.into_iter().chain(ceiling.bytes_per_second).min();
        EffectiveLimits {
            connections: lower(self.connections, ceiling.connections, 1024),
            connections_per_second: lower(self.connections_per_second, ceiling.connections_per_second, 500),
            dns_queries_per_second: lower(self.dns_queries_per_second, ceiling.dns_queries_per_second, 500),
            bytes_per_second: bandwidth.map(|size| size.0),
            approval_seconds: self
                .approval_timeout
                .map_or(300, |own| own.0)
                .min(ceiling.approval_timeout.map_or(u64::MAX, |ceiling| ceiling.0)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Count(u32);

impl std::str::FromStr for Count {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.parse() {
            Ok(count @ 1..=EffectiveLimits::HIGHEST) => Ok(Self(count)),
            _ => bail!("expected a number from 1 to {}, not {text}", EffectiveLimits::HIGHEST),
        }
    }
}

read_as_number!(Count, "a whole number");

/// In seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Period")]
struct ApprovalTimeout(u64);

impl TryFrom<Period> for ApprovalTimeout {
    type Error = Invalid;

    /// A sleeping guest answers no keepalive probes, and its connections last eight hours without.
    fn try_from(period: Period) -> Result<Self, Invalid> {
        match period {
            Period::Seconds(seconds @ ..=28_800) => Ok(Self(seconds)),
            Period::Seconds(_) | Period::Never => bail!("a request can wait for at most 8h, not {period}"),
        }
    }
}
