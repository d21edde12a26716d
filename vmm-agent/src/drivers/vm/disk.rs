//! A VM's root disk as a stack of layers: `disk.0` is raw, and each higher layer is a qcow2 overlay. Only the
//! top layer is written, so snapshots and clones share the others. VMMs other than QEMU have only `disk.0`.
//!
//! The order of the layers comes from their file names. The host never parses a file that QEMU could have
//! written.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use porthole_config::Size;

use super::shape::Shape;
use super::{files, qcow2};
use crate::drivers::guest::Guest;
use crate::error::{Context, Result, ensure};
use crate::resources::{ext4, storage};

pub(crate) struct Disk {
    folder: PathBuf,
    /// The layers' numbers, base first.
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

    /// The base layer is always put in place last, so its presence means that the disk is complete.
    pub(crate) fn exists(&self) -> bool {
        self.layers.first() == Some(&0)
    }

    pub(crate) fn size(&self) -> Result<u64> {
        match self.layers[..] {
            [only] => Ok(fs::metadata(self.path(only))?.len()),
            _ => Ok(Shape::load(&self.folder)?.disk),
        }
    }

    /// Copies a raw image to the guest's base layer, and returns its size.
    pub(crate) async fn copy_from(raw: &Path, guest: &Guest, wanted: Option<Size>) -> Result<u64> {
        let (image, draft) = (fs::metadata(raw)?, guest.folder.join("disk.draft"));
        let fits = wanted.is_none_or(|Size(wanted)| wanted >= image.len());
        ensure!(fits, "the disk cannot be smaller than the image's, which has {}", Size(image.len()));
        let _space = guest.reserve_disk(image.blocks() * 512)?;
        storage::copy(raw, &draft).await?;
        files::make_writable(&draft, guest.uid)?;
        fs::rename(draft, guest.folder.join(name(0)))?;
        Ok(image.len())
    }

    /// Formats the guest's base layer, and returns its size.
    pub(crate) async fn create_empty(guest: &Guest, Size(size): Size) -> Result<u64> {
        let (size, draft) = (size.next_multiple_of(1 << 20), guest.folder.join("disk.draft"));
        guest.reserve_disk(0)?;
        ext4::format_growable(&draft, size).await?;
        files::make_writable(&draft, guest.uid)?;
        fs::rename(draft, guest.folder.join(name(0)))?;
        Ok(size)
    }

    /// Gives a clone hard links to these layers, under an empty layer of its own.
    pub(crate) fn share_with(&self, guest: &Guest, size: u64) -> Result<()> {
        let mut clone = Self { folder: guest.folder.clone(), layers: self.layers.clone() };
        clone.add_layer(guest.uid, size)?;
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
        let formatted = qcow2::format(&file, size).and_then(|()| file.sync_all());
        formatted.context("cannot add a layer to the disk")?;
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
