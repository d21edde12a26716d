//! Fuzzes the counting of tokens in a model API's response.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_fuzz::check_usage(bytes));
