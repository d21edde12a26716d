//! These tests need root, as unpacking does.

use std::os::unix::fs::MetadataExt;

use tar::EntryType::{Char, Directory, Fifo, Link, Regular, Symlink, XHeader};
use tar::Header;

use super::*;

/// (type, path, link target or contents)
type Item<'a> = (EntryType, &'a str, &'a str);

/// Has none of `tar::Builder`'s checks.
fn layer(items: &[Item<'_>]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (kind, path, text) in items {
        let mut header = Header::new_ustar();
        let (link, contents) = if matches!(kind, Symlink | Link) { (*text, "") } else { ("", *text) };
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(*kind);
        header.set_mode(0o4755);
        header.set_uid(7);
        header.set_gid(8);
        header.set_size(contents.len() as u64);
        header.set_cksum();
        archive.append(&header, contents.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn unpack_into(root: &Path, layers: &[Vec<u8>]) -> io::Result<Usage> {
    unpack(layers.iter().map(Vec::as_slice).collect(), root, tempfile::tempfile()?, Size(1 << 20))
}

fn files_in(root: &Path) -> Vec<String> {
    let found = std::process::Command::new("find")
        .arg(root)
        .args(["-mindepth", "1", "-printf", "%P\n"])
        .output()
        .unwrap();
    let mut names = Vec::from_iter(str::from_utf8(&found.stdout).unwrap().lines().map(String::from));
    names.sort();
    names
}

#[test]
#[ignore = "needs root"]
fn later_layers_replace_and_hide_earlier_ones_but_not_themselves() {
    let root = tempfile::tempdir().unwrap();
    let lower = ["gone/a", "opaque/old", "opaque/both/old", "becomes-file/a", "usr/lib/old"]
        .map(|path| (Regular, path, "old"));
    let upper = [
        (Regular, ".wh.gone", ""),
        (Regular, "opaque/both/new", "new"),
        (Regular, "opaque/.wh..wh..opq", ""),
        (Regular, "becomes-file", "new"),
        (Regular, ".wh.becomes-file", ""),
        (Symlink, "lib", "/usr/lib"),
        (Regular, "lib/new", "new"),
        (Regular, "lib/.wh.old", ""),
        (Link, "hard", "lib/new"),
        (Char, "device", ""),
        (Fifo, "pipe", ""),
    ];
    unpack_into(root.path(), &[layer(&lower), zstd::encode_all(&layer(&upper)[..], 1).unwrap()]).unwrap();
    let expected = [
        "becomes-file",
        "hard",
        "lib",
        "opaque",
        "opaque/both",
        "opaque/both/new",
        "usr",
        "usr/lib",
        "usr/lib/new",
    ];
    assert_eq!(files_in(root.path()), expected);
    let file = root.path().join("hard").metadata().unwrap();
    assert_eq!((file.nlink(), file.uid(), file.gid(), file.mode() & 0o7777), (2, 7, 8, 0o4755));
}

#[test]
#[ignore = "needs root"]
fn no_layer_touches_anything_outside_the_image() {
    let around = tempfile::tempdir().unwrap();
    let (victim, outside) = (around.path().join("victim"), around.path().to_str().unwrap());
    fs::write(&victim, "intact").unwrap();
    let (absolute, before) = (victim.to_str().unwrap(), victim.metadata().unwrap());
    let cases: [&[Item<'_>]; 10] = [
        &[(Regular, "../victim", "x")],
        &[(Regular, absolute, "x")],
        &[(Symlink, "up", ".."), (Regular, "up/victim", "x")],
        &[(Symlink, "up", outside), (Regular, "up/victim", "x")],
        &[(Symlink, "up", ".."), (Regular, "up/.wh.victim", "")],
        &[(Symlink, "up", ".."), (Regular, "up/.wh..wh..opq", "")],
        &[(Regular, ".wh...", "")],
        &[(Link, "hard", absolute)],
        &[(Symlink, "up", ".."), (Link, "hard", "up/victim")],
        &[(Symlink, "soft", absolute), (Directory, "soft", "")],
    ];
    for items in cases {
        let root = tempfile::tempdir_in(around.path()).unwrap();
        let _ = unpack_into(root.path(), &[layer(items)]);
        let after = victim.metadata().unwrap();
        assert_eq!(
            (after.ctime(), after.ctime_nsec(), after.nlink()),
            (before.ctime(), before.ctime_nsec(), 1),
            "{items:?}"
        );
        assert_eq!(fs::read_dir(around.path()).unwrap().count(), 2, "{items:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn only_harmless_extended_attributes_are_kept() {
    let root = tempfile::tempdir().unwrap();
    let records = "41 SCHILY.xattr.trusted.overlay.opaque=y\n38 SCHILY.xattr.user.overlay.opaque=y\n28 SCHILY.xattr.user.note=y\n";
    unpack_into(root.path(), &[layer(&[(XHeader, "pax", records), (Directory, "folder", "")])]).unwrap();
    let mut names = [0; 256];
    let length = rustix::fs::listxattr(root.path().join("folder"), &mut names).unwrap();
    assert_eq!(&names[..length], b"user.note\0");
}

#[test]
#[ignore = "needs root"]
fn a_layer_that_explodes_or_ends_early_is_refused() {
    let error =
        |layer: Vec<u8>| unpack_into(tempfile::tempdir().unwrap().path(), &[layer]).unwrap_err().to_string();
    assert!(error(layer(&[(Regular, "large", &"\0".repeat(2 << 20))])).contains("more than 1MiB"));
    assert!(error(layer(&[(Regular, "same", ""); 300])).contains("more than 1MiB"));
    assert!(error(layer(&[(Regular, "short", "text")])[..514].into()).contains("ends within this file"));
}
