//! Compiles each version of a plugin once, and keeps the code on disk. The other roles are sent that code.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use porthole_config::plugin::Digest;
use porthole_plugin_host::Runtime;
use porthole_runtime::write_atomically;
use porthole_wire::plugins::Compiled;

use crate::error::Result;

pub(crate) struct Compiler {
    folder: PathBuf,
    turns: Mutex<HashMap<Digest, Arc<Mutex<()>>>>,
}

impl Compiler {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { folder, turns: Mutex::default() }
    }

    /// Blocks. `wasm` is called only if the code is not on disk.
    pub(crate) fn code<'a>(
        &self,
        digest: &Digest,
        wasm: impl FnOnce() -> Result<Cow<'a, [u8]>>,
    ) -> Result<Compiled> {
        let turn = Arc::clone(
            self.turns.lock().unwrap_or_else(PoisonError::into_inner).entry(digest.clone()).or_default(),
        );
        let (_turn, path) = (turn.lock(), self.path_of(digest)?);
        if let Ok(code) = fs::read(&path) {
            return Ok(Compiled::trusting(code));
        }
        let code = Runtime::get()?.compile(&wasm()?)?;
        tracing::info!(%digest, "compiled a plugin");
        if let Err(error) =
            fs::create_dir_all(&self.folder).and_then(|()| write_atomically(&path, code.as_bytes()))
        {
            tracing::warn!(%error, "cannot keep a compiled plugin");
        }
        Ok(code)
    }

    /// Also removes what an earlier release has compiled.
    pub(crate) fn keep_only(&self, digests: &[Digest]) -> Result<()> {
        let mut turns = self.turns.lock().unwrap_or_else(PoisonError::into_inner);
        turns.retain(|_, turn| Arc::strong_count(turn) > 1);
        let kept = digests
            .iter()
            .chain(turns.keys())
            .map(|digest| self.path_of(digest))
            .collect::<Result<Vec<_>>>()?;
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|file| file.path());
        files
            .filter(|file| !kept.contains(&file.with_extension("")))
            .for_each(|file| drop(fs::remove_file(file)));
        Ok(())
    }

    fn path_of(&self, digest: &Digest) -> Result<PathBuf> {
        Ok(self.folder.join(format!("{digest}-{:x}", Runtime::get()?.compatibility())))
    }
}
