//! The frames of WebSocket and of HTTP/3.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| porthole_fuzz::check_frames(bytes));
