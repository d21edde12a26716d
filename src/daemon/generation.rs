//! A generation: the binary, settings and listening sockets from which roles are started. A reload creates a new one.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use porthole_config::Period;
use porthole_config::settings::{Settings, UidBlock};
use porthole_runtime::StateDir;
use porthole_wire::{Role, Version};
use serde::{Deserialize, Serialize};

use super::file_copies::FileCopies;
use super::inherited_fd::InheritedFd;
use super::ports::Ports;

#[derive(Serialize, Deserialize)]
pub(super) struct Generation {
    /// The binary, held open because an upgrade may replace its file.
    pub(super) program: InheritedFd,
    /// The newest protocol version that `program` speaks.
    #[serde(default)]
    pub(super) version: Version,
    /// The settings as they were loaded, so that a later mistake in the file cannot stop a role from restarting.
    /// Untyped, because a supervisor of another release may not understand them.
    pub(super) settings: serde_json::Value,
    pub(super) ports: Ports,
    pub(super) copies: FileCopies,
    /// How long replaced processes may keep their connections.
    pub(super) drain: Period,
    uids: UidBlock,
}

impl Generation {
    /// Creates a generation for the running binary. Fails if a setting that needs a restart differs from `previous`.
    pub(super) fn new(state: &StateDir, mut settings: Settings, previous: Option<&Self>) -> Result<Self> {
        let (uids, uses_sqlite) = (settings.host.first_uid, settings.store.url.is_none());
        ensure!(
            previous.is_none_or(|previous| previous.uids == uids),
            "a change of [host] first_uid takes a restart, with `porthole down` in between"
        );
        ensure!(
            previous.is_none_or(|previous| previous.settings["store"]["url"].is_null() == uses_sqlite),
            "a change between SQLite and PostgreSQL takes a restart, with `porthole move-store` in between"
        );
        let roles = serde_json::json!(settings.cluster.as_ref().map(|cluster| &cluster.roles));
        ensure!(
            previous.is_none_or(|previous| previous.settings["cluster"]["roles"] == roles),
            "a change of [cluster] roles takes a restart, as does adding or removing [cluster]; sandboxes run on"
        );
        Ok(Self {
            program: InheritedFd(File::open("/proc/self/exe").context("cannot open this program")?.into()),
            version: Version::NEWEST,
            ports: Ports::bind(&settings, &Role::enabled_by(&settings), previous.map(|old| &old.ports))?,
            copies: FileCopies::create(state, &mut settings)?,
            drain: settings.reload.drain,
            settings: serde_json::to_value(settings)?,
            uids,
        })
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = &InheritedFd> {
        self.ports.descriptors().chain([&self.program])
    }
}
