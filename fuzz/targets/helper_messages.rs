//! The frames of the helper inside a guest, and its SFTP packets.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    porthole_wire::helper::invariants::check(bytes);
    let _ = porthole_fuzz::check_sftp(bytes);
});
