//! The table `[approvals]`.

use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::WebUrl;
use crate::Invalid;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the table [approvals]")]
pub struct Approvals {
    /// Is sent each request that waits for approval, and may decide in its response.
    pub webhook: WebhookUrl,
}

#[derive(Debug, Clone, PartialEq, Eq, Display)]
pub struct WebhookUrl(pub WebUrl);

written_as_text!(WebhookUrl, "a URL such as \"https://example.com/approvals\"");

impl FromStr for WebhookUrl {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let url: WebUrl = text.parse()?;
        if !url.is_safe_from_the_network() {
            bail!("an approval from {text:?} could be forged on the way: use https");
        }
        Ok(Self(url))
    }
}
