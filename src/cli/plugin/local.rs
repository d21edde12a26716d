//! Reads and compiles plugins in the command line's own process, without a server.

use std::path::Path;

use anyhow::{Context as _, Result};
use porthole_plugin_host::{Error, Plugin, Runtime};

pub(crate) fn load(wasm: &[u8]) -> Result<Plugin, Error> {
    let runtime = Runtime::get()?;
    runtime.load(&runtime.compile(wasm)?)
}

pub(super) fn read(file: &Path) -> Result<Vec<u8>> {
    std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}
