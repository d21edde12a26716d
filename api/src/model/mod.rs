//! The bodies and query parameters of the API's requests and responses.
//!
//! The doc comments here become the descriptions in `control/openapi.json`.

mod access;
mod approvals;
mod backups;
mod egress;
mod exec;
mod files;
mod hosts;
mod images;
mod outcome;
mod previews;
mod sandboxes;
mod secrets;
mod system;

pub use self::access::*;
pub use self::approvals::*;
pub use self::backups::*;
pub use self::egress::*;
pub use self::exec::*;
pub use self::files::*;
pub use self::hosts::*;
pub use self::images::*;
pub use self::outcome::*;
pub use self::previews::*;
pub use self::sandboxes::*;
pub use self::secrets::*;
pub use self::system::*;
