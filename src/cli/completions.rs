//! `porthole completions` and `man`: shell completions and man pages, generated from clap's definitions.

use std::path::Path;

use anyhow::{Context as _, Result};
use clap::Command;
use clap_complete::Shell;
use serde_json::json;

use super::context::Context;

pub(super) fn completions(context: &Context, mut cli: Command, shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut cli, "porthole", &mut script);
    let script = String::from_utf8(script)?;
    context.output.show(&json!({ "script": script }), |_| &script)
}

pub(super) fn man_pages(context: &Context, cli: Command, folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(cli, folder))
        .with_context(|| format!("cannot write into {}", folder.display()))?;
    let text = format!("the man pages are in {}", folder.display());
    context.output.show(&json!({ "folder": folder }), |_| text)
}
