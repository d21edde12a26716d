//! Fuzzes PostgreSQL's startup message, and the commands that git sends over SSH.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_fuzz::check_logins(bytes));
