//! Counts a thread's instructions, allocations and system calls by single-stepping it. Unlike times, the counts do not
//! depend on the machine's load. Unlike hardware counters, stepping works in any VM.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, bail};
use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use serde_json::json;

/// A round has as many requests as are in flight. The first is skipped, while the load settles into step with the slow
/// thread. Of the others the median is taken, since caches expire and timers fire in some of them.
const ROUNDS: usize = 6;

#[derive(clap::Args, Clone)]
#[group(skip)]
pub(super) struct Counts {
    /// Count this thread's work for each request, instead of measuring times.
    #[arg(long)]
    pub(super) count: Option<i32>,
    /// The addresses of the thread's allocating functions.
    #[arg(long, value_delimiter = ',')]
    allocators: Vec<u64>,
    /// A thread to stop meanwhile, such as a timer that would interrupt the slow thread.
    #[arg(long)]
    freeze: Vec<i32>,
}

impl Counts {
    /// `completed` is the load's count of responses. The threads continue when the calling thread ends.
    pub(super) fn report(&self, thread: i32, in_flight: u64, completed: &AtomicU64) -> Result<()> {
        for thread in self.freeze.iter().chain([&thread]).copied().map(Pid::from_raw) {
            ptrace::seize(thread, ptrace::Options::empty())?;
            ptrace::interrupt(thread)?;
            waitpid(thread, Some(WaitPidFlag::__WALL))?;
        }
        let (thread, first) = (Pid::from_raw(thread), completed.load(Ordering::Relaxed));
        // The instructions, allocations and system calls of each round.
        let (mut rounds, mut previous) = ([[0_u32; 3]; ROUNDS], 0);
        while let done = completed.load(Ordering::Relaxed) - first
            && let Some([instructions, allocations, system_calls]) =
                rounds.get_mut((done / in_flight) as usize)
        {
            ptrace::step(thread, None)?;
            waitpid(thread, Some(WaitPidFlag::__WALL))?;
            let (address, was_system_call) = position(thread)?;
            // A `rep` instruction stops after each repetition.
            if std::mem::replace(&mut previous, address) != address {
                *instructions += 1;
                *allocations += u32::from(self.allocators.contains(&address));
                *system_calls += u32::from(was_system_call);
            }
        }
        ptrace::detach(thread, None)?;
        let (_, median, _) = rounds[1..].select_nth_unstable((ROUNDS - 1) / 2);
        let [instructions, allocations, system_calls] =
            median.map(|count| f64::from(count) / in_flight as f64);
        if instructions == 0.0 {
            bail!("that thread does not serve the requests");
        }
        println!(
            "{}",
            json!({ "instructions": instructions, "allocations": allocations, "system_calls": system_calls })
        );
        Ok(())
    }
}

/// The address of the next instruction, and whether the last one was a system call.
#[cfg(target_arch = "x86_64")]
fn position(thread: Pid) -> Result<(u64, bool)> {
    let registers = ptrace::getregs(thread)?;
    Ok((registers.rip, registers.orig_rax != u64::MAX))
}

#[cfg(not(target_arch = "x86_64"))]
fn position(_: Pid) -> Result<(u64, bool)> {
    bail!("counting needs x86-64")
}
