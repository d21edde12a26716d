//! Preview tokens, with and without a good signature.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    porthole_runtime::token::invariants::check(&String::from_utf8_lossy(bytes));
});
