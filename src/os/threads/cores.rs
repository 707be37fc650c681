//! How many threads this process should use.

use std::sync::OnceLock;
use std::thread;

use crate::os::fork::PerProcess;
use crate::os::number_from_env;

/// More threads than this add no memory bandwidth on any one host.
const MOST_THREADS_BY_DEFAULT: usize = 64;
const MOST_THREADS: usize = 1024;

/// Numbers of threads, the caller's included.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    pub pool: usize,
    /// How many of an OpenMP team may work. The cores do not limit it: the framework chose the
    /// team's size, and `OMP_PROC_BIND` leaves the caller's own affinity mask with a single core.
    pub team: usize,
}

impl Allowance {
    pub(super) fn get() -> Self {
        static ALLOWANCE: PerProcess<OnceLock<Allowance>> = PerProcess::new();
        *ALLOWANCE.get().get_or_init(Self::read)
    }

    fn read() -> Self {
        let setting = |name| number_from_env(name).filter(|&number| number > 0);
        if let Some(threads) = setting("HOSTGATHER_NUM_THREADS") {
            return Self { pool: threads.min(MOST_THREADS), team: threads };
        }
        // torchrun sets it to the number of ranks on this host.
        let share = Cores::now().share(setting("LOCAL_WORLD_SIZE").unwrap_or(1));
        Self { pool: share.min(MOST_THREADS_BY_DEFAULT), team: MOST_THREADS_BY_DEFAULT }
    }
}

#[derive(Clone, Copy)]
struct Cores {
    /// What both the affinity mask and the cgroup's quota allow.
    allowed: usize,
    in_mask: usize,
    in_launchers_mask: usize,
}

impl Cores {
    fn now() -> Self {
        let in_mask_of = |process| {
            // SAFETY: zeros are an empty set, and the kernel is told the set's size. If the call
            // fails, the set stays empty.
            unsafe {
                let mut mask = std::mem::zeroed::<libc::cpu_set_t>();
                libc::sched_getaffinity(process, size_of_val(&mask), &mut mask);
                libc::CPU_COUNT(&mask) as usize
            }
        };
        Self {
            allowed: thread::available_parallelism().map_or(1, usize::from),
            in_mask: in_mask_of(0),
            in_launchers_mask: in_mask_of(std::os::unix::process::parent_id() as libc::pid_t),
        }
    }

    /// The cores of one of `ranks` processes. A rank that is bound to some of its launcher's cores,
    /// such as those of one socket, shares them with only some of the others.
    fn share(self, ranks: usize) -> usize {
        let has_quota = self.allowed < self.in_mask;
        let of_all_ranks = if has_quota { 0 } else { self.in_launchers_mask }.max(self.allowed);
        (of_all_ranks / ranks).clamp(1, self.allowed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_divide_the_cores_once() {
        let shares = |allowed, in_mask, in_launchers_mask| {
            [1, 8, 500].map(|ranks| Cores { allowed, in_mask, in_launchers_mask }.share(ranks))
        };
        assert_eq!(shares(128, 128, 128), [128, 16, 1]);
        assert_eq!(shares(16, 128, 128), [16, 2, 1], "a quota is for all ranks");
        assert_eq!(shares(64, 64, 128), [64, 16, 1], "bound to a socket");
        assert_eq!(shares(4, 4, 128), [4, 4, 1], "bound to cores of its own");
        assert_eq!(shares(32, 0, 0), [32, 4, 1], "the masks cannot be read");
    }
}
