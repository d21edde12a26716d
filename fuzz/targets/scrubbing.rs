//! A secret, and an answer that gives it back.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_fuzz::check_scrubbing(bytes));
