//! Running a test in a process of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

const CASE: &str = "HOSTGATHER_TEST_CASE";

/// Runs `body` in a fresh copy of this program, with these variables set. A test may do so several
/// times, with different variables.
pub fn isolated(variables: &[(&str, &str)], body: impl FnOnce()) {
    let case = format!("{variables:?}");
    if let Ok(running) = std::env::var(CASE) {
        if running == case {
            body();
            println!("{CASE} ran");
        }
        return;
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env(CASE, &case)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let ran = stdout.contains(&format!("{CASE} ran"));
    assert!(output.status.success() && ran, "{case}: {}\n{stdout}\n{stderr}", output.status);
    stderr
        .lines()
        .filter_map(|line| line.strip_prefix("SKIPPED ")?.split_once(": "))
        .for_each(|(_, why)| super::skip(why));
}

/// Runs `body` in a forked child, which must finish it within a minute. Only under [`isolated`],
/// where no other test's thread can be holding a lock of the standard library.
pub fn forked(body: impl FnOnce()) {
    // SAFETY: the child runs only `body`, and leaves without running the parent's exit handlers.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert_eq!(status, 0, "the forked child failed");
    }
}

/// A figure of /proc/self/smaps_rollup, in bytes. Unlike those of `status`, they are exact.
pub fn memory(name: &str) -> Option<usize> {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").ok()?;
    let line = rollup.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(line.split_whitespace().next()?.parse::<usize>().ok()? * 1024)
}
