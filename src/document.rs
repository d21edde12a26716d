//! Reads a file of settings, a policy or the like, up to a size.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use porthole_config::document::Document;

pub(crate) const MAX_FILE_BYTES: u64 = 4 << 20;

pub(crate) fn read_document(path: &Path) -> Result<Document> {
    let (file, mut bytes) = (path.display().to_string(), Vec::new());
    File::open(path)
        .and_then(|opened| opened.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .context(format!("cannot read {file}"))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{file} has more than {MAX_FILE_BYTES} bytes");
    Ok(Document::decode(file, bytes)?)
}
