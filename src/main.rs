//! The `porthole` binary: the command line, and the processes that it starts.

mod cli;
mod config_file;
mod daemon;
mod demo;
mod doctor;
mod edge_client;
mod flag_values;
mod output;

use std::io::Write;
use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::usage_errors::parse::<cli::Cli>().run().unwrap_or_else(|error| {
        // A single write, so that the message does not interleave with roles that share this stream.
        let _ = std::io::stderr().write_all(format!("porthole: {error:#}\n").as_bytes());
        ExitCode::FAILURE
    })
}
