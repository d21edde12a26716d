//! Fuzzes the reading of a request's JSON, MCP messages and GraphQL operations.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_config::request::invariants::check(bytes));
