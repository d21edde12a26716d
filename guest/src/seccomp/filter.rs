//! Builds a seccomp filter from a list of rules, and installs it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;
/// The x32 ABI's calls have numbers from here on.
const X32_BIT: u32 = 1 << 30;

/// Offsets in the kernel's `seccomp_data`. An argument's low half comes first.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

pub(super) struct Rule {
    pub(super) call: c_long,
    /// (an argument's index, bits): the rule applies only if the argument has one of the bits.
    pub(super) only_if: Option<(usize, u32)>,
    pub(super) action: u32,
}

/// The action that skips a call, and returns this error. An error of 0 is success.
pub(super) const fn errno(number: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | number as u32
}

/// Filters the calling thread, and the threads and processes that it starts later. Calls of other ABIs get
/// `other_abis`. Returns the descriptor on which the calls arrive whose action is to notify.
pub(super) fn install(rules: &[Rule], other_abis: u32) -> io::Result<OwnedFd> {
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let (load, finish) =
        (|offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0), |action| step(BPF_RET, action, 0, 0));
    let skip_unless = |test, value, count| step(BPF_JMP | test, value, 0, count);

    let mut program = vec![load(ARCH), step(BPF_JMP | BPF_JEQ, AUDIT_ARCH, 1, 0), finish(other_abis)];
    program.extend([load(NUMBER), skip_unless(BPF_JGE, X32_BIT, 1), finish(other_abis)]);
    for &Rule { call, only_if, action } in rules {
        let body = match only_if {
            Some((index, bits)) => {
                let argument = load(ARGUMENTS + 8 * index as u32);
                vec![
                    argument,
                    skip_unless(BPF_JSET, bits, 1),
                    finish(action),
                    finish(libc::SECCOMP_RET_ALLOW),
                ]
            }
            None => vec![finish(action)],
        };
        program.push(skip_unless(BPF_JEQ, call as u32, body.len() as u8));
        program.extend(body);
    }
    program.push(finish(libc::SECCOMP_RET_ALLOW));

    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel copies the program, which is alive until this function returns.
    match unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    } {
        // SAFETY: with `NEW_LISTENER`, the result is a new descriptor.
        listener @ 0.. => Ok(unsafe { OwnedFd::from_raw_fd(listener as i32) }),
        _ => {
            Err(io::Error::other(format!("cannot install a seccomp filter: {}", io::Error::last_os_error())))
        }
    }
}
