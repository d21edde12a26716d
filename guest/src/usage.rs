//! Measures the CPU, memory and disk that the guest uses.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use porthole_helper_protocol::Usage;

use crate::kind::Kind;

const CPU_SAMPLE: Duration = Duration::from_millis(200);

/// The disk is the one that holds `home`.
pub(crate) fn measure(kind: Kind, home: &Path) -> io::Result<Usage> {
    let ((ticks_before, _), began) = (sum_processes()?, Instant::now());
    thread::sleep(CPU_SAMPLE);
    let (ticks, resident_pages) = sum_processes()?;
    let cpu_seconds =
        ticks.saturating_sub(ticks_before) as f64 / rustix::param::clock_ticks_per_second() as f64;

    let meminfo = fs::read_to_string("/proc/meminfo")?;
    let memory = |name| {
        let line = meminfo.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"));
        line.and_then(|kib| kib.trim().parse::<u64>().ok()).unwrap_or(0) * 1024
    };
    let (memory_used, memory_cached) = match kind {
        Kind::Vm | Kind::External => {
            (memory("MemTotal:").saturating_sub(memory("MemAvailable:")), memory("Cached:"))
        }
        // Here /proc/meminfo describes the host.
        Kind::Container | Kind::Unprivileged => (resident_pages * rustix::param::page_size() as u64, 0),
    };
    let disk = rustix::fs::statvfs(if home.is_dir() { home } else { Path::new("/") })?;
    Ok(Usage {
        cpus: thread::available_parallelism()?.get() as u32,
        cpu_percent: (100.0 * cpu_seconds / began.elapsed().as_secs_f64()) as u32,
        memory_used,
        memory_cached,
        memory_total: memory("MemTotal:"),
        disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
        disk_total: disk.f_blocks * disk.f_frsize,
    })
}

/// The clock ticks that all processes and their reaped children have run for, and their resident pages.
fn sum_processes() -> io::Result<(u64, u64)> {
    let is_process =
        |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
    let of_process = |entry: fs::DirEntry| {
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The second field is the program's name, in parentheses, and may hold anything.
        let from_third = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
        let field = |number: usize| from_third.split_whitespace().nth(number - 3)?.parse::<u64>().ok();
        Some((field(14)? + field(15)? + field(16)? + field(17)?, field(24)?))
    };
    let processes = fs::read_dir("/proc")?.flatten().filter(is_process).filter_map(of_process);
    Ok(processes.fold((0, 0), |sum, (ticks, pages)| (sum.0 + ticks, sum.1 + pages)))
}
