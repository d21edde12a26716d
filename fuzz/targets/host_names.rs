//! Host names, addresses and patterns.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_config::check_host(&String::from_utf8_lossy(bytes)));
