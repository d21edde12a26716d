//! The `porthole` program: the command line, and the processes that it starts.

mod cli;
mod daemon;
mod demo;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    cli::Cli::parse().run().unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "porthole: {error:#}");
        ExitCode::FAILURE
    })
}
