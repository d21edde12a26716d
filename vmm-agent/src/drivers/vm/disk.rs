//! A VM's root disk, as a stack of files: `disk.0` is raw, and each higher one is qcow2 and holds what has
//! changed since. Only the highest is written, so snapshots and their children share the others.
//! Only QEMU reads qcow2: with another VMM there is never more than `disk.0`.
//!
//! The names alone say what lies on what. Nothing that QEMU could have written is believed or parsed.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use porthole_config::Size;

use super::{Shape, files, qcow2};
use crate::guest::Guest;
use crate::storage;

pub(crate) struct Disk {
    folder: PathBuf,
    /// From the lowest up.
    pub(crate) layers: Vec<u32>,
}

impl Disk {
    pub(crate) fn in_folder(folder: &Path) -> Result<Self> {
        let names =
            fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?.into_iter().map(|entry| entry.file_name());
        let mut layers: Vec<_> =
            names.filter_map(|name| name.to_str()?.strip_prefix("disk.")?.parse().ok()).collect();
        layers.sort();
        Ok(Self { folder: folder.into(), layers })
    }

    /// The lowest layer is always put in place last.
    pub(crate) fn exists(&self) -> bool {
        self.layers.first() == Some(&0)
    }

    pub(crate) fn size(&self) -> Result<u64> {
        match self.layers[..] {
            [only] => Ok(fs::metadata(self.path(only))?.len()),
            _ => Ok(Shape::load(&self.folder)?.disk),
        }
    }

    /// Returns its size.
    pub(crate) async fn copy_from(raw: &Path, guest: &Guest, wanted: Option<Size>) -> Result<u64> {
        let (image, draft) = (fs::metadata(raw)?, guest.folder.join("disk.draft"));
        ensure!(
            wanted.is_none_or(|Size(wanted)| wanted >= image.len()),
            "the disk cannot be smaller than the image's, which has {}",
            Size(image.len())
        );
        let _space = storage::reserve_space(guest, image.blocks() * 512)?;
        storage::copy(raw, &draft).await?;
        files::make_writable(&draft, guest.uid)?;
        fs::rename(draft, guest.folder.join(name(0)))?;
        Ok(image.len())
    }

    /// Gives a sandbox these layers, under an empty one of its own.
    pub(crate) fn branch(&self, guest: &Guest, size: u64) -> Result<()> {
        let mut branch = Self { folder: guest.folder.clone(), layers: self.layers.clone() };
        branch.add_layer(guest.uid, size)?;
        self.link(&self.layers, &guest.folder)
    }

    pub(crate) fn grow(&mut self, uid: u32, size: u64) -> Result<()> {
        match self.layers[..] {
            [only] => Ok(File::options().write(true).open(self.path(only))?.set_len(size)?),
            _ => self.add_layer(uid, size).map(drop),
        }
    }

    pub(crate) fn add_layer(&mut self, uid: u32, size: u64) -> Result<u32> {
        let (layer, draft) = (self.layers.last().map_or(0, |top| top + 1), self.folder.join("disk.draft"));
        let file = File::create(&draft)?;
        files::make_writable(&draft, uid)?;
        qcow2::format(&file, size)
            .and_then(|()| file.sync_all())
            .context("cannot add a layer to the disk")?;
        fs::rename(draft, self.path(layer))?;
        File::open(&self.folder)?.sync_all()?;
        self.layers.push(layer);
        Ok(layer)
    }

    pub(crate) fn link(&self, layers: &[u32], folder: &Path) -> Result<()> {
        for layer in layers.iter().rev() {
            let _ = fs::remove_file(folder.join(name(*layer)));
            fs::hard_link(self.path(*layer), folder.join(name(*layer))).context("cannot share the disk")?;
        }
        Ok(File::open(folder)?.sync_all()?)
    }

    pub(crate) fn path(&self, layer: u32) -> PathBuf {
        self.folder.join(name(layer))
    }
}

pub(crate) fn name(layer: u32) -> String {
    format!("disk.{layer}")
}
