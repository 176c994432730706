//! Changing what system calls do, for the calling thread and for the threads and processes that it starts
//! later. Each function returns false if the kernel has no seccomp filters.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter,
};

/// From now on, any system call but `exit_group` kills the process with `SIGSYS`.
pub fn forbid_system_calls() -> bool {
    install(&mut [
        load(offset_of!(seccomp_data, nr)),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_exit_group as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(BPF_RET, 0, libc::SECCOMP_RET_KILL_PROCESS),
    ])
}

/// From now on, a call that adds `F_SEAL_FUTURE_WRITE` does nothing, and fails with `errno`. `EINVAL` is
/// what Linux before 5.1 gives. With 0 the call succeeds, so the seal has no effect, as in gVisor.
pub fn disable_write_seal(errno: i32) -> bool {
    // The low half of an argument.
    let argument = |index: usize| {
        offset_of!(seccomp_data, args) + 8 * index + if cfg!(target_endian = "big") { 4 } else { 0 }
    };
    install(&mut [
        load(offset_of!(seccomp_data, nr)),
        step(BPF_JMP | BPF_JEQ, 5, libc::SYS_fcntl as u32),
        load(argument(1)),
        step(BPF_JMP | BPF_JEQ, 3, libc::F_ADD_SEALS as u32),
        load(argument(2)),
        step(BPF_JMP | BPF_JSET, 1, libc::F_SEAL_FUTURE_WRITE as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ])
}

/// One instruction. A comparison that fails skips the next `skip` instructions.
fn step(code: u32, skip: u8, value: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: skip, k: value }
}

fn load(offset: usize) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, 0, offset as u32)
}

fn install(steps: &mut [sock_filter]) -> bool {
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is valid for the call, and the kernel copies it.
    unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) == 0 }
}
