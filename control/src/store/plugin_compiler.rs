//! Compiles each version of a plugin once, and caches the machine code on disk. Control sends that code to the roles.
//!
//! A transaction carries the compiler, because the code is part of the messages that a transaction builds.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use porthole_config::Digest;
use porthole_plugin_host::Runtime;
use porthole_runtime::write_atomically;
use porthole_wire::plugins::Compiled;

use crate::error::Result;

pub(crate) struct PluginCompiler {
    folder: PathBuf,
    /// One lock for each digest, so that concurrent callers compile a plugin only once, and share its code.
    locks: Mutex<HashMap<Digest, Arc<Mutex<Weak<Compiled>>>>>,
}

impl PluginCompiler {
    /// `folder` is control's.
    pub(crate) fn new(folder: &Path) -> Self {
        Self { folder: folder.join("compiled"), locks: Mutex::default() }
    }

    /// Blocks. Calls `wasm` only on a cache miss.
    pub(crate) fn code<'a>(
        &self,
        digest: &Digest,
        wasm: impl FnOnce() -> Result<Cow<'a, [u8]>>,
    ) -> Result<Arc<Compiled>> {
        let lock = Arc::clone(self.locks.lock().entry(digest.clone()).or_default());
        let mut in_memory = lock.lock();
        let code =
            in_memory.upgrade().map_or_else(|| self.read_or_compile(digest, wasm).map(Arc::new), Ok)?;
        *in_memory = Arc::downgrade(&code);
        Ok(code)
    }

    fn read_or_compile<'a>(
        &self,
        digest: &Digest,
        wasm: impl FnOnce() -> Result<Cow<'a, [u8]>>,
    ) -> Result<Compiled> {
        let path = self.path_of(digest)?;
        if let Ok(code) = fs::read(&path) {
            return Ok(Compiled::from_trusted(code));
        }
        let code = Runtime::get()?.compile(&wasm()?)?;
        tracing::info!(%digest, "compiled a plugin");
        let kept = fs::create_dir_all(&self.folder).and_then(|()| write_atomically(&path, code.as_bytes()));
        if let Err(error) = kept {
            tracing::warn!(%error, "cannot keep a compiled plugin");
        }
        Ok(code)
    }

    /// Deletes the cached code of all other digests, and the code that other versions of the compiler made.
    pub(crate) fn keep_only(&self, digests: &[Digest]) -> Result<()> {
        let mut locks = self.locks.lock();
        locks.retain(|digest, lock| Arc::strong_count(lock) > 1 || digests.contains(digest));
        let kept = digests.iter().chain(locks.keys()).map(|digest| self.path_of(digest));
        let kept = kept.collect::<Result<Vec<_>>>()?;
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|file| file.path());
        // Comparing prefixes also keeps the temporary file of code that is being written.
        let unused = files.filter(|file| kept.iter().all(|kept| kept.file_name() != file.file_prefix()));
        unused.for_each(|file| drop(fs::remove_file(file)));
        Ok(())
    }

    fn path_of(&self, digest: &Digest) -> Result<PathBuf> {
        Ok(self.folder.join(format!("{digest}-{:x}", Runtime::get()?.compatibility())))
    }
}

#[cfg(test)]
mod tests {
    use porthole_plugin_host::digest_of;

    use super::*;

    #[test]
    fn pruning_keeps_the_temporary_file_of_a_plugin_that_is_in_use() {
        let folder = tempfile::tempdir().unwrap();
        let compiler = PluginCompiler::new(folder.path());
        fs::create_dir(&compiler.folder).unwrap();
        let (used, unused) = (digest_of(b"used"), digest_of(b"unused"));
        let code = [&used, &unused].map(|digest| compiler.path_of(digest).unwrap());
        let temporary = code.clone().map(|path| path.with_added_extension("7.draft"));
        let files = [code, temporary].concat();
        files.iter().for_each(|file| fs::write(file, "").unwrap());

        compiler.keep_only(&[used]).unwrap();
        assert_eq!(Vec::from_iter(files.iter().map(|file| file.exists())), [true, false, true, false]);
    }
}
