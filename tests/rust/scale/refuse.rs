//! Making the kernel refuse this process's own system calls, as a container's policy would.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

/// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const THIRD_ARGUMENT: u32 = 32;

/// Has `call` fail with `code` on this thread and those that it starts.
pub fn refuse(call: libc::c_long, code: i32) {
    refuse_where(&[(NUMBER, BPF_JEQ, call as u32)], code);
}

/// As a file system without O_DIRECT does.
pub fn refuse_direct_io() {
    let opens = (NUMBER, BPF_JEQ, libc::SYS_openat as u32);
    refuse_where(&[opens, (THIRD_ARGUMENT, BPF_JSET, libc::O_DIRECT as u32)], libc::EINVAL);
}

/// Each condition is a field, a comparison and a value.
fn refuse_where(conditions: &[(u32, u32, u32)], code: i32) {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | code as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    for &(field, comparison, value) in conditions {
        let compare = step(BPF_JMP | comparison | BPF_K, filter.len() as u8 - 1, value);
        filter.splice(..0, [step(BPF_LD | BPF_W | BPF_ABS, 0, field), compare]);
    }
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel only reads the program, which outlives the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        let mode = libc::SECCOMP_MODE_FILTER as usize;
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program), 0);
    }
}
