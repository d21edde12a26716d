//! The table `[e2b]`: what a sandbox gets when it is created through E2B's API, whose callers name only a template.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::driver::Driver;
use crate::{Name, Size};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [e2b]")]
pub struct E2b {
    pub driver: Driver,
    /// The default is the tenant's policy named `e2b`, if it has one.
    pub policy: Option<Name>,
    /// Whether previews are public if the caller does not say.
    pub public: bool,
    /// The policy of each API key's sandboxes, by the key's name, or by `TENANT/NAME` for a key of another tenant than
    /// the default. It comes before a template's.
    pub keys: BTreeMap<String, Name>,
    pub templates: BTreeMap<String, Template>,
}

/// Overrides `[e2b]` for one template.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table [e2b.templates.NAME]")]
pub struct Template {
    /// The default is the snapshot or image that has the template's name.
    pub image: Option<String>,
    pub driver: Option<Driver>,
    pub policy: Option<Name>,
    pub public: Option<bool>,
    pub cpus: Option<u8>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}
