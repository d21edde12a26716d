//! Searches a sandbox's memory and files for strings. The search runs on the host, so that the strings never enter
//! the sandbox. The system tests include this file too.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use memchr::memmem;
use porthole_config::SandboxId;
use porthole_config::sandbox::HOME;
use rustix::fs::SeekFrom;

const CHUNK: usize = 4 << 20;

pub(crate) struct Search<const N: usize> {
    needles: [String; N],
    pub(crate) found: [bool; N],
    pub(crate) bytes_read: u64,
}

impl<const N: usize> Search<N> {
    /// Searches the writable memory of the sandbox's processes, which includes all of a VM's RAM, and every file
    /// that the host keeps for the sandbox.
    pub(crate) fn run(state: &Path, sandbox: &SandboxId, needles: [String; N]) -> Result<Self> {
        let processes = porthole_vmm_agent::processes_of(sandbox)?;
        // A `process` sandbox's recent writes may not have reached its disk image, so search its mounted home too.
        let mut roots = processes.iter().map(|pid| format!("/proc/{pid}/root"));
        let root = roots.find(|root| Path::new(root).join("run/porthole-guest").exists());
        let mut search = Self::in_memory_of(processes, needles);
        if let Some(root) = root {
            search.scan_folder(Path::new(&format!("{root}{HOME}")))?;
        }
        search.scan_folder(&state.join("host/sandboxes").join(sandbox.as_str()))?;
        Ok(search)
    }

    pub(crate) fn in_memory_of(processes: Vec<u32>, needles: [String; N]) -> Self {
        let mut search = Self { needles, found: [false; N], bytes_read: 0 };
        for pid in processes {
            // The process may have exited since it was listed.
            let Ok(maps) = fs::read_to_string(format!("/proc/{pid}/maps")) else { continue };
            let Ok(memory) = File::open(format!("/proc/{pid}/mem")) else { continue };
            let pages = File::open(format!("/proc/{pid}/pagemap")).ok();
            for (range, is_anonymous) in maps.lines().filter_map(writable_range) {
                search.scan(&memory, range, pages.as_ref().filter(|_| is_anonymous));
            }
        }
        search
    }

    fn scan_folder(&mut self, folder: &Path) -> Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                self.scan_folder(&entry.path())?;
            } else if entry.file_type()?.is_file() {
                // Disk images are sparse, so skip the holes.
                let (file, mut end) = (File::open(entry.path())?, 0);
                while let Ok(start) = rustix::fs::seek(&file, SeekFrom::Data(end)) {
                    end = rustix::fs::seek(&file, SeekFrom::Hole(start))?;
                    self.scan(&file, start..end, None);
                }
            }
        }
        Ok(())
    }

    /// `pages` is a process's /proc/PID/pagemap, used to skip memory that the process has reserved but never touched.
    fn scan(&mut self, file: &File, range: Range<u64>, pages: Option<&File>) {
        let overlap = self.needles.iter().map(String::len).max().unwrap_or(0);
        for start in range.clone().step_by(CHUNK) {
            if pages.is_some_and(|pages| is_untouched(pages, start..range.end.min(start + CHUNK as u64))) {
                continue;
            }
            let mut chunk = vec![0; (CHUNK + overlap).min((range.end - start) as usize)];
            let length = file.read_at(&mut chunk, start).unwrap_or(0);
            self.bytes_read += length.min(CHUNK) as u64;
            for (needle, found) in self.needles.iter().zip(&mut self.found) {
                *found = *found || memmem::find(&chunk[..length], needle.as_bytes()).is_some();
            }
        }
    }
}

fn is_untouched(pages: &File, Range { start, end }: Range<u64>) -> bool {
    const IN_MEMORY_OR_SWAP: u8 = 0xc0;
    let page = rustix::param::page_size() as u64;
    let mut entries = vec![0; ((end - start) / page * 8) as usize];
    pages.read_exact_at(&mut entries, start / page * 8).is_ok()
        && entries.chunks(8).all(|entry| entry[7] & IN_MEMORY_OR_SWAP == 0)
}

/// Parses a line of /proc/PID/maps. For a writable mapping, returns its range and whether it is anonymous.
fn writable_range(mapping: &str) -> Option<(Range<u64>, bool)> {
    let (range, rest) = mapping.split_once(' ').filter(|(_, rest)| rest.starts_with("rw-"))?;
    let (start, end) = range.split_once('-')?;
    let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
    Some((range, rest.split(' ').nth(3) == Some("0")))
}
