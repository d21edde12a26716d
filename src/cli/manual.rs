//! `porthole completions` and `man`, both made from the command line's own description.

use std::path::Path;

use anyhow::{Context as _, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use super::{Cli, Context};

pub(super) fn completions(context: &Context, shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "porthole", &mut script);
    let script = String::from_utf8(script)?;
    context.output.show(&json!({ "script": script }), |_| &script)
}

pub(super) fn pages(context: &Context, folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
        .with_context(|| format!("cannot write into {}", folder.display()))?;
    context
        .output
        .show(&json!({ "folder": folder }), |_| format!("the man pages are in {}", folder.display()))
}
