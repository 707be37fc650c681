//! Narrowing, for a stretch of work, which threads may help the calling thread.

use std::cell::Cell;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Helpers {
    Nobody,
    Pool,
    TeamOrPool,
}

thread_local! {
    static ALLOWED: Cell<Helpers> = const { Cell::new(Helpers::TeamOrPool) };
}

impl Helpers {
    #[inline]
    pub(super) fn allowed() -> Self {
        ALLOWED.get()
    }

    #[inline]
    fn at_most<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Helpers);

        impl Drop for Restore {
            fn drop(&mut self) {
                ALLOWED.set(self.0);
            }
        }

        let _outer = Restore(ALLOWED.replace(self.min(Self::allowed())));
        work()
    }
}

/// Runs `work`, whose loops use the library's own threads and never an OpenMP team.
pub(crate) fn on_pool<T>(work: impl FnOnce() -> T) -> T {
    Helpers::Pool.at_most(work)
}

/// Runs `work`, whose loops stay on this thread. For a task of a loop that has all threads busy.
pub(crate) fn alone<T>(work: impl FnOnce() -> T) -> T {
    Helpers::Nobody.at_most(work)
}
