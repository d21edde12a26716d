//! Reads the settings file, policy files and other small text files, with a size limit.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use porthole_config::document::Document;
use porthole_config::settings::Settings;

pub(crate) const MAX_FILE_BYTES: u64 = 4 << 20;

pub(crate) fn read_document(path: &Path) -> Result<Document> {
    let (file, mut bytes) = (path.display().to_string(), Vec::new());
    File::open(path)
        .and_then(|opened| opened.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .context(format!("cannot read {file}"))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{file} has more than {MAX_FILE_BYTES} bytes");
    Ok(Document::decode(file, bytes)?)
}

/// Loads the settings, or the defaults if there is no file. Relative paths are resolved from the file's folder.
pub(crate) fn load_settings(file: Option<&Path>) -> Result<Settings> {
    let Some(file) = file else { return Ok(Settings::default()) };
    let absolute = std::path::absolute(file)?;
    let locate = |named: &Path| {
        let path = absolute.with_file_name("").join(named);
        if path.is_file() { Ok(path) } else { Err(format!("expected a file at {}", path.display())) }
    };
    Ok(Settings::parse(&read_document(file)?, locate)?)
}
