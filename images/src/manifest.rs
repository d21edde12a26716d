//! Reads indexes, manifests and configurations, in OCI's and in Docker's formats.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use oci_spec::image::{Arch, Descriptor, ImageConfiguration, ImageIndex, ImageManifest, Os};
use porthole_config::Digest;
use porthole_wire::images::Blob;
use serde::{Deserialize, Serialize};

/// The most bytes of an index, a manifest or a configuration.
pub const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
/// How many indexes may lead to a manifest.
pub(crate) const MAX_NESTING: usize = 4;

/// The manifest of an image for one platform.
#[derive(Debug, Clone)]
pub struct Manifest {
    pub text: String,
    pub digest: Digest,
    pub config: Blob,
    /// The lowest comes first.
    pub layers: Vec<Blob>,
}

/// What a registry or a layout returns for a name.
pub(crate) enum Document {
    Index(Vec<Descriptor>),
    Manifest(Manifest),
}

/// What an image's configuration says about running it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Defaults {
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub cwd: Option<String>,
}

impl Manifest {
    pub fn parse(text: String) -> Result<Self> {
        let manifest: ImageManifest = serde_json::from_str(&text).context("its manifest is not valid")?;
        ensure!(manifest.layers().len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
        let layer = |layer: &Descriptor| {
            let kind = layer.media_type().to_string();
            ensure!(
                kind.contains("tar") && !kind.contains("encrypted"),
                "it is not a container image: it has a layer of type {kind:?}"
            );
            blob_of(layer)
        };
        let layers = manifest.layers().iter().map(layer).collect::<Result<_>>()?;
        Ok(Self { digest: digest_of(text.as_bytes()), config: blob_of(manifest.config())?, layers, text })
    }

    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        [&self.config].into_iter().chain(&self.layers)
    }

    /// The size of the download.
    pub fn size(&self) -> u64 {
        self.blobs().fold(0, |sum, blob| sum.saturating_add(blob.size))
    }
}

impl Document {
    pub(crate) fn parse(bytes: Vec<u8>) -> Result<Self> {
        let text = String::from_utf8(bytes).context("its manifest is not text")?;
        let json: serde_json::Value = serde_json::from_str(&text).context("its manifest is not JSON")?;
        ensure!(
            json["schemaVersion"] != 1,
            "its manifest has Docker's obsolete schema 1; push it again with a current tool"
        );
        if json.get("manifests").is_none() {
            return Manifest::parse(text).map(Self::Manifest);
        }
        let index: ImageIndex = serde_json::from_value(json).context("its index is not valid")?;
        Ok(Self::Index(index.manifests().clone()))
    }
}

/// Chooses the entry of an index that runs on this machine.
pub(crate) fn for_this_platform(entries: &[Descriptor]) -> Result<Blob> {
    let rank = |entry: &Descriptor| match entry.platform() {
        Some(platform) if *platform.os() != Os::Linux || *platform.architecture() != Arch::default() => None,
        // The lowest variant runs on every CPU.
        Some(platform) => Some((false, platform.variant().clone())),
        None => Some((true, None)),
    };
    let Some((_, best)) =
        entries.iter().filter_map(|entry| Some((rank(entry)?, entry))).min_by(|a, b| a.0.cmp(&b.0))
    else {
        let platforms = entries
            .iter()
            .flat_map(Descriptor::platform)
            .map(|platform| format!("{}/{}", platform.os(), platform.architecture()));
        bail!(
            "it has no image for linux/{}, only for: {}",
            Arch::default(),
            Vec::from_iter(platforms).join(", ")
        );
    };
    blob_of(best)
}

impl Defaults {
    pub fn parse(configuration: &[u8]) -> Result<Self> {
        let image: ImageConfiguration =
            serde_json::from_slice(configuration).context("its configuration is not valid")?;
        let (os, architecture) = (image.os(), image.architecture());
        ensure!(
            *os == Os::Linux && *architecture == Arch::default(),
            "it is for {os}/{architecture}, and this machine is linux/{}",
            Arch::default()
        );
        let Some(config) = image.config() else { return Ok(Self::default()) };
        let variables = config.env().iter().flatten().filter_map(|variable| variable.split_once('='));
        Ok(Self {
            // An entrypoint is cleared by setting it to one empty word.
            entrypoint: config.entrypoint().clone().filter(|words| *words != [""]).unwrap_or_default(),
            command: config.cmd().clone().unwrap_or_default(),
            env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            user: config.user().clone().filter(|user| !user.is_empty()),
            cwd: config
                .working_dir()
                .as_ref()
                .filter(|cwd| !cwd.is_empty())
                .map(|cwd| format!("/{}", cwd.trim_start_matches('/'))),
        })
    }
}

pub(crate) fn digest_of(bytes: &[u8]) -> Digest {
    Digest::from_sha256(digest(&SHA256, bytes).as_ref())
}

pub(crate) fn verify(bytes: &[u8], expected: &Digest) -> Result<()> {
    ensure!(digest_of(bytes) == *expected, "the contents of {expected} do not match that digest");
    Ok(())
}

fn blob_of(descriptor: &Descriptor) -> Result<Blob> {
    let digest = descriptor.digest().to_string().parse().context("only SHA-256 digests are supported")?;
    Ok(Blob { digest, size: descriptor.size() })
}
