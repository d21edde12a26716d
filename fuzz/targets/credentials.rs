//! The value of a header that carries a credential.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_fuzz::check_credentials(bytes));
