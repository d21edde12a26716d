//! What an image or a guest supplies: sources, manifests, configurations, account files and archives of folders.

#![no_main]

use porthole_guest::accounts::Account;
use porthole_images::manifest::{Defaults, Manifest};
use porthole_images::source::Source;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(source) = text.parse::<Source>() {
        // The store tells an unnamed image from a named one by this.
        assert!(source.to_string().parse::<porthole_config::Name>().is_err());
    }
    let _ = (Manifest::parse(text.to_string()).map(|manifest| manifest.size()), Defaults::parse(bytes));
    if let Ok(account) = Account::resolve(text.lines().next().unwrap_or_default(), &text, &text) {
        assert!(account.uid != u32::MAX && account.gid != u32::MAX);
    }

    let around = tempfile::tempdir().unwrap();
    let _ = porthole_guest::tree::unpack(bytes, &around.path().join("target"));
    assert_eq!(std::fs::read_dir(around.path()).unwrap().count(), 1);
});
