//! A value that threads use one at a time, in a fixed order.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::os::lock;

pub(super) struct InTurn<T> {
    state: Mutex<State<T>>,
    passed: Condvar,
}

pub(super) struct State<T> {
    turn: usize,
    pub value: T,
}

/// One thread's turn. Dropping it passes it on, so a thread that fails holds up no other.
pub(super) struct Turn<'a, T> {
    of: &'a InTurn<T>,
    number: usize,
}

impl<T> InTurn<T> {
    pub(super) fn new(value: T) -> Self {
        Self { state: Mutex::new(State { turn: 0, value }), passed: Condvar::new() }
    }

    /// Every lower number must have been taken, or be about to be, by a thread that is running.
    pub(super) fn turn(&self, number: usize) -> Turn<'_, T> {
        Turn { of: self, number }
    }
}

impl<T> Turn<'_, T> {
    pub(super) fn wait(&self) -> MutexGuard<'_, State<T>> {
        let waited =
            self.of.passed.wait_while(lock(&self.of.state), |state| state.turn < self.number);
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Drop for Turn<'_, T> {
    fn drop(&mut self) {
        self.wait().turn += 1;
        self.of.passed.notify_all();
    }
}
