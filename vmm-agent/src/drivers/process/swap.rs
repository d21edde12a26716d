//! Hibernation for the `process` driver: freezes the processes, and pages their memory out to swap.

use std::os::fd::AsRawFd;
use std::{fs, io};

use libc::{MADV_PAGEOUT, SYS_process_madvise};
use porthole_wire::host::Refusal;
use rustix::process::{Pid, PidfdFlags};

use crate::error::{Context, Result};
use crate::resources::cgroup::Cgroup;
use crate::resources::memory;

/// `process_madvise` accepts less than 2 GiB in one call.
const MAX_RANGE_BYTES: usize = 1 << 30;

pub(crate) async fn hibernate(cgroup: &Cgroup) -> Result<()> {
    if memory::meminfo("SwapFree").unwrap_or(0) == 0 {
        let reason = "the process driver cannot hibernate here: it pushes memory out to swap, and this machine has \
                      none free. Pause the sandbox instead, or use a VM";
        return Err(Refusal::Conflict(reason.into()).into());
    }
    let was_frozen = cgroup.is_frozen();
    cgroup.freeze().await?;
    let push = async {
        let processes = cgroup.processes()?;
        let page_all_out = move || processes.into_iter().try_for_each(page_out);
        tokio::task::spawn_blocking(page_all_out).await?.context("cannot push memory out")
    };
    let pushed = push.await;
    if pushed.is_err() && !was_frozen {
        cgroup.thaw()?;
    }
    pushed
}

/// Asks the kernel to page out a process's memory. Pages that are shared with other processes stay in memory.
fn page_out(process: u32) -> io::Result<()> {
    let maps = fs::read_to_string(format!("/proc/{process}/maps"))?;
    let mappings = maps.lines().filter_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    });
    advise(process, mappings)
}

#[allow(unsafe_code)]
fn advise(process: u32, mappings: impl Iterator<Item = std::ops::Range<usize>>) -> io::Result<()> {
    let pid = Pid::from_raw(process as i32).ok_or(io::ErrorKind::InvalidInput)?;
    let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    let pidfd = handle.as_raw_fd();
    for mapping in mappings {
        for start in mapping.clone().step_by(MAX_RANGE_BYTES) {
            let range =
                libc::iovec { iov_base: start as _, iov_len: (mapping.end - start).min(MAX_RANGE_BYTES) };
            // SAFETY: the kernel reads one `iovec`, and `MADV_PAGEOUT` does not change the contents of any
            // memory.
            let status = unsafe { libc::syscall(SYS_process_madvise, pidfd, &range, 1, MADV_PAGEOUT, 0) };
            let error = io::Error::last_os_error();
            // Ignore other errors, which concern a single mapping such as the vDSO.
            if status < 0 && matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) {
                return Err(error);
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    /// Uses file-backed pages, so that the test needs no swap.
    #[test]
    #[ignore = "needs root: run ./dev test"]
    fn page_out_evicts_the_pages_of_another_process() {
        let script = "import mmap, os, sys, tempfile
file = tempfile.TemporaryFile(dir=sys.argv[1]); file.write(os.urandom(64 << 20)); file.flush(); os.fsync(file)
pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); sum(pages[::4096]); print(flush=True); input()";
        let folder = std::env::current_exe().unwrap().with_file_name("");
        let mut python = Command::new("python3");
        let mut holder = python
            .args(["-c", script])
            .arg(folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(holder.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let resident = || -> u64 {
            fs::read_to_string(format!("/proc/{}/statm", holder.id()))
                .unwrap()
                .split(' ')
                .nth(1)
                .unwrap()
                .parse()
                .unwrap()
        };
        let before = resident();
        page_out(holder.id()).unwrap();
        let after = resident();
        holder.kill().and_then(|()| holder.wait()).unwrap();
        assert!(before - after > (48 << 20) / 4096, "from {before} pages to {after}");
    }
}
