//! Another process, which a test steers and may kill.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// Carries numbers between a test and its peer.
pub struct Line(UnixStream);

impl Line {
    pub fn say(&self, number: u64) {
        (&self.0).write_all(&number.to_ne_bytes()).unwrap();
    }

    #[track_caller]
    pub fn hear(&self) -> u64 {
        let mut number = [0; 8];
        (&self.0).read_exact(&mut number).expect("the other process has failed");
        u64::from_ne_bytes(number)
    }

    pub fn try_clone(&self) -> Self {
        Self(self.0.try_clone().unwrap())
    }
}

/// Killed on drop.
pub struct Peer {
    pid: libc::pid_t,
    pub line: Line,
}

impl Peer {
    /// Runs `body` in a forked child, which then keeps what it returns for a minute. Only under
    /// `isolated`, where no other test's thread can be holding a lock.
    pub fn start<T>(body: impl FnOnce(&Line) -> T) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        // SAFETY: the child runs only `body`, and leaves without running the parent's exit handlers.
        unsafe {
            let pid = libc::fork();
            assert!(pid >= 0);
            if pid == 0 {
                libc::alarm(60);
                let line = Line(theirs);
                if let Ok(_kept) = catch_unwind(AssertUnwindSafe(|| body(&line))) {
                    libc::pause();
                }
                libc::_exit(1);
            }
            Self { pid, line: Line(ours) }
        }
    }

    /// Returns when it has stopped.
    pub fn stop(&self) {
        self.signal_and_wait(libc::SIGSTOP);
    }

    fn signal_and_wait(&self, signal: i32) {
        // SAFETY: the process is our child and has not been reaped, so the number is still its own.
        unsafe {
            libc::kill(self.pid, signal);
            libc::waitpid(self.pid, std::ptr::null_mut(), libc::WUNTRACED);
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.signal_and_wait(libc::SIGKILL);
    }
}
