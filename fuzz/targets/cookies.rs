//! A visitor's `Cookie`, and an app's `Set-Cookie`.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_fuzz::check_cookies(bytes));
