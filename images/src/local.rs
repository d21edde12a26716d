//! Reads an image from a disk: an OCI layout, an archive of one, or an archive from `docker save`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor, ImageConfiguration, MediaType};
use porthole_config::Digest;
use porthole_wire::images::Blob;
use serde::Deserialize;
use serde_json::json;

use crate::compression;
use crate::manifest::{self, Document, MAX_DOCUMENT_BYTES, MAX_NESTING, Manifest};
use crate::source::Local;

const OCI_INDEX: &str = "index.json";
const DOCKER_INDEX: &str = "manifest.json";

pub struct LocalImage {
    pub manifest: Manifest,
    files: Files,
    /// Where a Docker archive keeps each blob.
    paths: HashMap<Digest, PathBuf>,
}

enum Files {
    Folder(PathBuf),
    /// A tar archive, and the (offset, size) of each of its files.
    Archive(File, HashMap<PathBuf, (u64, u64)>),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerEntry {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

impl LocalImage {
    /// What the path holds decides how it is read, since users confuse the two kinds of archive. A compressed archive
    /// is first decompressed into `scratch`, up to `max_bytes`. Blocks.
    pub fn open(Local { path, tag, .. }: &Local, scratch: &Path, max_bytes: u64) -> Result<Self> {
        ensure!(path.is_absolute(), "its path is not absolute");
        let files = if path.metadata()?.is_dir() {
            Files::Folder(path.clone())
        } else {
            Files::index(path, scratch, max_bytes)?
        };
        let (manifest, paths) = match [DOCKER_INDEX, OCI_INDEX]
            .map(|index| files.open(index.as_ref()).is_ok())
        {
            [true, _] => read_docker(&files, tag.as_deref())?,
            [false, true] => (read_oci(&files, tag.as_deref())?, HashMap::new()),
            [false, false] => bail!(
                "it has neither {OCI_INDEX} nor {DOCKER_INDEX}; write it with `docker save`, not `docker export`"
            ),
        };
        Ok(Self { manifest, files, paths })
    }

    /// The caller verifies the contents.
    pub fn open_blob(&self, digest: &Digest) -> Result<Take<File>> {
        self.files.open(&self.paths.get(digest).cloned().unwrap_or_else(|| blob_path(digest)))
    }
}

fn read_oci(files: &Files, tag: Option<&str>) -> Result<Manifest> {
    let Document::Index(entries) = Document::parse(files.read(OCI_INDEX.as_ref())?)? else {
        bail!("its {OCI_INDEX} is no index")
    };
    let name_of = |entry: &Descriptor| entry.annotations().as_ref()?.get(ANNOTATION_REF_NAME).cloned();
    let mut entries = choose(entries, tag, |entry| Vec::from_iter(name_of(entry)))?;
    for _ in 0..MAX_NESTING {
        let Blob { digest, .. } = manifest::for_this_platform(&entries)?;
        let bytes = files.read(&blob_path(&digest))?;
        manifest::verify(&bytes, &digest)?;
        match Document::parse(bytes)? {
            Document::Index(inner) => entries = inner,
            Document::Manifest(manifest) => return Ok(manifest),
        }
    }
    bail!("its indexes are nested too deeply")
}

/// A Docker archive has no manifest of the usual form, so this writes one.
fn read_docker(files: &Files, tag: Option<&str>) -> Result<(Manifest, HashMap<Digest, PathBuf>)> {
    let entries = serde_json::from_slice(&files.read(DOCKER_INDEX.as_ref())?)
        .with_context(|| format!("its {DOCKER_INDEX} is not valid"))?;
    let entry =
        choose(entries, tag, |entry: &DockerEntry| entry.repo_tags.clone().unwrap_or_default())?.remove(0);
    let config = files.read(&entry.config)?;
    let parsed: ImageConfiguration =
        serde_json::from_slice(&config).context("its configuration is not valid")?;
    ensure!(
        parsed.rootfs().diff_ids().len() == entry.layers.len(),
        "its configuration lists other layers than it has"
    );

    let mut paths = HashMap::new();
    let mut describe = |kind: MediaType, digest: Digest, path: PathBuf| {
        let descriptor = json!({ "mediaType": kind, "digest": digest, "size": files.open(&path)?.limit() });
        paths.insert(digest, path);
        anyhow::Ok(descriptor)
    };
    let config = describe(MediaType::ImageConfig, manifest::digest_of(&config), entry.config)?;
    let layer = |(path, uncompressed): (PathBuf, &String)| {
        // A layer that is not named by its digest is not compressed either.
        let stem = path.file_prefix().unwrap_or_default().to_string_lossy();
        let digest = Digest::from_hex(&stem).map_or_else(|| uncompressed.parse(), Ok)?;
        describe(MediaType::ImageLayer, digest, path)
    };
    let layers =
        entry.layers.into_iter().zip(parsed.rootfs().diff_ids()).map(layer).collect::<Result<Vec<_>>>()?;
    Ok((
        Manifest::parse(json!({ "schemaVersion": 2, "config": config, "layers": layers }).to_string())?,
        paths,
    ))
}

/// The entries that have the tag. Without a tag, all entries must be of one image. The result is never empty.
fn choose<T>(mut entries: Vec<T>, tag: Option<&str>, names_of: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>> {
    let mut names = Vec::from_iter(entries.iter().map(&names_of));
    names.dedup();
    let listed = names.concat().join(", ");
    ensure!(
        tag.is_some() || names.len() <= 1,
        "it holds several images; add one of these after a colon: {listed}"
    );
    let matches = |name: &String, tag: &str| {
        name == tag || [':', '/'].iter().any(|before| name.ends_with(&format!("{before}{tag}")))
    };
    entries.retain(|entry| tag.is_none_or(|tag| names_of(entry).iter().any(|name| matches(name, tag))));
    ensure!(!entries.is_empty(), "it has no such image; its tags are: {listed}");
    Ok(entries)
}

fn blob_path(digest: &Digest) -> PathBuf {
    Path::new("blobs/sha256").join(digest.hex())
}

impl Files {
    fn index(path: &Path, scratch: &Path, max_bytes: u64) -> Result<Self> {
        ensure!(path.is_file(), "it is not a folder or a regular file");
        let (mut file, mut start) = (File::open(path)?, [0; 4]);
        if file.read_exact_at(&mut start, 0).is_ok() && compression::is_compressed(&start) {
            let mut plain = tempfile::tempfile_in(scratch)?;
            let size = io::copy(&mut compression::decompress(file)?.take(max_bytes), &mut plain)?;
            ensure!(size < max_bytes, "it decompresses to more than {max_bytes} bytes");
            plain.rewind()?;
            file = plain;
        }
        let (mut archive, mut files, mut links) = (tar::Archive::new(file), HashMap::new(), Vec::new());
        for entry in archive.entries_with_seek()? {
            let entry = entry.ok().context("it is not a whole tar archive")?;
            let path = relative(&entry.path()?);
            match entry.link_name()? {
                Some(target) => links.push((path, relative(&target))),
                None => _ = files.insert(path, (entry.raw_file_position(), entry.size())),
            }
        }
        // Docker links a repeated layer to its first copy, as `../ID/layer.tar`.
        for (link, target) in links {
            files.extend(files.get(&target).map(|place| (link, *place)));
        }
        Ok(Self::Archive(archive.into_inner(), files))
    }

    /// Only one file of an archive can be read at a time.
    fn open(&self, path: &Path) -> Result<Take<File>> {
        let missing = || format!("it has no file {path:?}");
        match self {
            Self::Folder(folder) => {
                let path =
                    Some(folder.join(relative(path))).filter(|path| path.is_file()).with_context(missing)?;
                Ok(File::open(&path)?.take(path.metadata()?.len()))
            }
            Self::Archive(archive, files) => {
                let (&(offset, size), mut archive) =
                    (files.get(&relative(path)).with_context(missing)?, archive.try_clone()?);
                archive.seek(SeekFrom::Start(offset))?;
                Ok(archive.take(size))
            }
        }
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let (mut file, mut bytes) = (self.open(path)?, Vec::new());
        ensure!(file.limit() <= MAX_DOCUMENT_BYTES, "{path:?} has more than {MAX_DOCUMENT_BYTES} bytes");
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

/// Keeps only a path's names, so that it cannot lead out of the image.
fn relative(path: &Path) -> PathBuf {
    path.components().filter(|component| matches!(component, std::path::Component::Normal(_))).collect()
}
