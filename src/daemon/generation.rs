//! What roles are started from: one program, with settings and ports.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use porthole_config::Period;
use porthole_config::settings::{Settings, UidBlock};
use porthole_runtime::StateDir;
use porthole_wire::{Role, Version};
use serde::{Deserialize, Serialize};

use super::copies::Copies;
use super::descriptor::Descriptor;
use super::ports::Ports;

#[derive(Serialize, Deserialize)]
pub(super) struct Generation {
    /// Open, since its file may be replaced.
    pub(super) program: Descriptor,
    /// The newest that this program speaks.
    #[serde(default)]
    pub(super) version: Version,
    /// As they were read, so that a later slip in the file cannot keep a role down. Only that program need understand them.
    pub(super) settings: serde_json::Value,
    pub(super) ports: Ports,
    pub(super) copies: Copies,
    pub(super) drain: Period,
    uids: UidBlock,
}

impl Generation {
    /// Of this very program.
    pub(super) fn new(state: &StateDir, mut settings: Settings, former: Option<&Self>) -> Result<Self> {
        let uids = settings.host.first_uid;
        ensure!(
            former.is_none_or(|former| former.uids == uids),
            "a change of [host] first_uid takes a restart, with `porthole down` in between"
        );
        ensure!(
            former.is_none_or(
                |former| former.settings["store"]["url"].is_null() == settings.store.url.is_none()
            ),
            "a change between SQLite and PostgreSQL takes a restart, with `porthole move-store` in between"
        );
        let roles = serde_json::json!(settings.cluster.as_ref().map(|cluster| &cluster.roles));
        ensure!(
            former.is_none_or(|former| former.settings["cluster"]["roles"] == roles),
            "a change of [cluster] roles takes a restart, as does adding or removing [cluster]; sandboxes run on"
        );
        Ok(Self {
            program: Descriptor(File::open("/proc/self/exe").context("cannot open this program")?.into()),
            version: Version::NEWEST,
            ports: Ports::bind(
                &settings,
                &Role::all_under(&settings),
                former.map_or(&Ports::default(), |former| &former.ports),
            )?,
            copies: Copies::make(state, &mut settings)?,
            drain: settings.reload.drain,
            settings: serde_json::to_value(settings)?,
            uids,
        })
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        self.ports.descriptors().chain([&self.program])
    }
}
