//! The key `guest_credentials` of `[[inject]]`.

use serde::Deserialize;

/// Which credentials of its own a guest may send to an injection's hosts. With those it could store data in
/// an account that the operator does not control, so by default it may send none.
#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "expected true, false, or a list of names of headers and query parameters")]
pub enum GuestCredentials {
    All(bool),
    Named(Vec<String>),
}

impl GuestCredentials {
    /// `name` is a header's or a query parameter's.
    pub fn allows(&self, name: &str) -> bool {
        match self {
            Self::All(all) => *all,
            Self::Named(names) => names.iter().any(|allowed| allowed.eq_ignore_ascii_case(name)),
        }
    }
}

impl Default for GuestCredentials {
    fn default() -> Self {
        Self::All(false)
    }
}
