//! Keeps the images that control is working on from being collected.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use porthole_config::Digest;
use porthole_images::manifest::Manifest;
use porthole_wire::images::ImageId;

#[derive(Default)]
pub(super) struct Pins(Mutex<HashMap<ImageId, Arc<Pinned>>>);

pub(super) struct Pinned {
    pub(super) blobs: Vec<Digest>,
    /// Held while the image is downloaded and unpacked, so that only one caller does that.
    pub(super) preparing: Arc<tokio::sync::Mutex<()>>,
    released_at: Mutex<Instant>,
}

#[derive(derive_more::Deref)]
pub(super) struct Pin(Arc<Pinned>);

impl Pins {
    pub(super) fn pin(&self, image: &ImageId, manifest: &Manifest) -> Pin {
        let new = || {
            let blobs = manifest.blobs().map(|blob| blob.digest.clone()).collect();
            Arc::new(Pinned { blobs, preparing: Arc::default(), released_at: Mutex::new(Instant::now()) })
        };
        Pin(Arc::clone(self.0.lock().entry(image.clone()).or_insert_with(new)))
    }

    /// The images that have been pinned at any time since `start`. No other is pinned while the result lives.
    pub(super) fn since(&self, start: Instant) -> MutexGuard<'_, HashMap<ImageId, Arc<Pinned>>> {
        let mut pins = self.0.lock();
        pins.retain(|_, pinned| Arc::strong_count(pinned) > 1 || *pinned.released_at.lock() >= start);
        pins
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        *self.0.released_at.lock() = Instant::now();
    }
}
