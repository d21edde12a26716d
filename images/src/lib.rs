//! OCI images. Control uses this crate to pull from a registry, and a host to read images on its disk and to unpack
//! layers. Every byte of an image is hostile input.

pub mod chroot;
pub mod layers;
pub mod local;
pub mod manifest;
pub mod registry;
pub mod source;

mod compression;
