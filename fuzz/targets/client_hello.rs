//! Fuzzes protocol detection on a guest's first bytes, and the ClientHello parser.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_fuzz::check_client_hello(bytes));
