//! Files in a sandbox.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct FileQuery {
    /// A path in the sandbox. A relative path starts at the sandbox's working folder, and `~` is the user's home.
    pub path: String,
    /// `USER[:GROUP]` to act as. The default is the sandbox's user.
    pub user: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct WriteQuery {
    /// Permissions in octal, such as 755. By default a file keeps its permissions, and a new file gets 644.
    pub mode: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct StatQuery {
    /// Describe the target of a symbolic link, instead of the link.
    #[serde(default)]
    pub follow_link: bool,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    /// The last name of the previous page.
    pub after: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct RecursionQuery {
    /// Include everything in the folder's subfolders.
    #[serde(default)]
    pub recursive: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct FileMove {
    pub from: String,
    /// A file at this path is replaced, and missing parent folders are created.
    pub to: String,
    /// `USER[:GROUP]` to act as.
    pub user: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FileInfo {
    /// The last part of the path. Bytes that are not UTF-8 are replaced.
    pub name: String,
    #[serde(rename = "type")]
    pub kind: FileKind,
    pub size: u64,
    /// Permissions in octal, such as 644.
    pub mode: String,
    pub uid: u32,
    pub gid: u32,
    pub modified_at: Timestamp,
    /// What a symbolic link points to.
    pub target: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Other,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FileEvent {
    pub change: FileChange,
    /// Relative to the watched folder.
    pub path: String,
}

/// A rename is `deleted` and then `created`, and a file that a rename or the API replaces is `created`. After
/// `overflow`, events are missing.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileChange {
    Created,
    Modified,
    Deleted,
    Overflow,
}
