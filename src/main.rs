//! The `porthole` program: the command line, and the processes that it starts.

mod cli;
mod daemon;
mod demo;
mod doctor;
mod document;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::Cli::parse().run().unwrap_or_else(|error| {
        // In one write, since the roles share this stream.
        let _ = std::io::stderr().write_all(format!("porthole: {error:#}\n").as_bytes());
        ExitCode::FAILURE
    })
}
