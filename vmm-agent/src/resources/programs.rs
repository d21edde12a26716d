//! Finds the programs that drivers need. Each error says how to get what is missing.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use parking_lot::Mutex;

use crate::error::{Context, Result, ensure};

#[derive(Clone, Copy)]
pub(crate) struct Program {
    pub(crate) name: &'static str,
    /// How to install the program.
    advice: &'static str,
    oldest: Option<Oldest>,
}

/// The oldest release of a program that works, and how to tell from the program's `--help`. The help is a better
/// guide than the version, since distributions backport options.
#[derive(Clone, Copy)]
struct Oldest {
    version: &'static str,
    options: &'static [&'static str],
}

pub(crate) const BUBBLEWRAP: Program = Program {
    oldest: Some(Oldest { version: "0.10", options: &["--size", "--bind-fd"] }),
    ..Program::new("bwrap", "install it with: sudo apt-get install bubblewrap")
};
pub(crate) const MKE2FS: Program = Program::new("mke2fs", "install it with: sudo apt-get install e2fsprogs");
pub(crate) const QEMU: Program =
    Program::new("qemu-system-x86_64", "install it with: sudo apt-get install qemu-system-x86");
pub(crate) const FIRECRACKER: Program = Program::new("firecracker", "take it from a release of Firecracker");
pub(crate) const JAILER: Program = Program::new("jailer", "take it from the same release as `firecracker`");
pub(crate) const CLOUD_HYPERVISOR: Program = Program {
    // An older release ignores `image_type`, and would let a guest turn its disk into a qcow2 file that names the host's files.
    oldest: Some(Oldest { version: "50.1", options: &["image_type", "nested"] }),
    ..Program::new("cloud-hypervisor", "take it from a release of Cloud Hypervisor")
};

impl Program {
    const fn new(name: &'static str, advice: &'static str) -> Self {
        Self { name, advice, oldest: None }
    }

    pub(crate) fn find(self) -> Result<PathBuf> {
        let Self { name, advice, oldest } = self;
        let path = env::var_os("PATH").unwrap_or_default();
        let program = env::split_paths(&path)
            .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
            .map(|folder| folder.join(name))
            .find(|candidate| candidate.is_absolute() && candidate.is_file())
            .with_context(|| format!("`{name}` is not on the PATH; {advice}"))?;
        oldest.map_or(Ok(()), |oldest| oldest.require(&program)).map(|()| program)
    }
}

impl Oldest {
    fn require(self, program: &Path) -> Result<()> {
        static CHECKED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        if !CHECKED.lock().contains(program) {
            let help = Command::new(program)
                .arg("--help")
                .output()
                .with_context(|| format!("cannot run {program:?}"))?;
            for option in self.options {
                let is_known = String::from_utf8_lossy(&help.stdout).contains(option);
                ensure!(
                    is_known,
                    "{program:?} has no option {option}; upgrade it to {} or later",
                    self.version
                );
            }
            CHECKED.lock().insert(program.into());
        }
        Ok(())
    }
}
