//! A guest's first bytes: which protocol they are, and the name in a ClientHello.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_fuzz::check_client_hello(bytes));
