//! Builds a VM's initramfs: the helper as `/init`, and the image's kernel modules.

use std::path::Path;
use std::{fs, io};

use porthole_wire::helper::image_disk;

use crate::helper::HELPER;

const FOLDER: usize = 0o040_755;
const PROGRAM: usize = 0o100_755;

pub(super) fn build(modules: &Path, has_oci_image: bool) -> io::Result<Vec<u8>> {
    let mut archive = Vec::new();
    append(&mut archive, "init", PROGRAM, HELPER);
    append(&mut archive, "modules", FOLDER, &[]);
    if has_oci_image {
        append(&mut archive, image_disk::MARKER, PROGRAM, &[]);
    }
    if modules.exists() {
        for module in fs::read_dir(modules)? {
            let module = module?;
            let name = format!("modules/{}", module.file_name().display());
            append(&mut archive, &name, PROGRAM, &fs::read(module.path())?);
        }
    }
    append(&mut archive, "TRAILER!!!", 0, &[]);
    Ok(archive)
}

/// Appends one entry in cpio's "newc" format.
fn append(archive: &mut Vec<u8>, name: &str, mode: usize, contents: &[u8]) {
    let (inode, links) = (archive.len(), 1);
    archive.extend(b"070701");
    for field in [inode, mode, 0, 0, links, 0, contents.len(), 0, 0, 0, 0, name.len() + 1, 0] {
        archive.extend(format!("{field:08x}").bytes());
    }
    for part in [format!("{name}\0").as_bytes(), contents] {
        archive.extend(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
