//! Fuzzes the scrubbing of a secret from a response.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_fuzz::check_scrubbing(bytes));
