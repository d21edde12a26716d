//! Fuzzes policy parsing, and the evaluation of a request against the policy.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_config::policy::invariants::check(
    &String::from_utf8_lossy(bytes)
));
