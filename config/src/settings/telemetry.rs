//! The table `[telemetry]`.

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::WebUrl;
use crate::Invalid;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [telemetry]")]
pub struct Telemetry {
    pub logs: LogFormat,
    /// Whether each request for a preview gets a line in the logs.
    pub access_log: bool,
    /// The OTLP/HTTP endpoint to which spans are exported.
    pub traces: Option<WebUrl>,
    /// The percentage of requests to trace.
    pub trace_percent: Percent,
    /// The OTLP/HTTP endpoint to which the egress log is exported.
    pub egress_log: Option<WebUrl>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Percent(#[default(100.0)] f64);

impl Percent {
    pub fn fraction(self) -> f64 {
        self.0 / 100.0
    }
}

impl TryFrom<f64> for Percent {
    type Error = Invalid;

    fn try_from(percent: f64) -> Result<Self, Invalid> {
        if !(0.0..=100.0).contains(&percent) {
            bail!("expected 0 to 100, not {percent}");
        }
        Ok(Self(percent))
    }
}
