//! The table `[archive]`: where hosts put the sandboxes that are archived.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::WebUrl;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Archive {
    /// A folder that all hosts share.
    Folder(PathBuf),
    S3(Bucket),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the table [archive.s3]")]
pub struct Bucket {
    pub endpoint: WebUrl,
    pub bucket: String,
    pub region: String,
    /// A file that holds `KEY_ID:SECRET_KEY`.
    pub credentials: PathBuf,
}

impl Archive {
    /// A keyword by which to find the invalid line, and the error message.
    pub(super) fn validation_error(&self) -> Option<(&'static str, String)> {
        match self {
            Self::Folder(path) if !path.is_absolute() => Some(("folder", "expected an absolute path".into())),
            Self::S3(Bucket { endpoint, .. }) if !endpoint.is_safe_from_the_network() => {
                Some(("endpoint", "the archive holds guests' memory, so the endpoint must be https".into()))
            }
            _ => None,
        }
    }
}
