//! The thread that hands a shared table to other processes.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::socket::{Message, Socket, wait_for};

/// How often waiting processes hear that loading goes on.
const HEARTBEAT: Duration = Duration::from_millis(100);

/// Answers on a listening socket until dropped. All users of a table accept on the same socket, so
/// any one that is running is enough.
pub(super) struct Door {
    state: Arc<State>,
    keeper: Option<JoinHandle<()>>,
}

struct State {
    table: OnceLock<File>,
    closing: AtomicBool,
    /// Rung after either of the above has changed.
    bell: OwnedFd,
}

impl Door {
    /// Clients are told to wait until [`publish`](Self::publish).
    pub(super) fn open(listener: Socket) -> io::Result<Self> {
        let state = Arc::new(State {
            table: OnceLock::new(),
            closing: AtomicBool::new(false),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        });
        let keepers = Arc::clone(&state);
        let keeper = thread::Builder::new().name("hostgather-share".into());
        Ok(Self { state, keeper: Some(keeper.spawn(move || keepers.keep(&listener))?) })
    }

    /// Sends `table`, which must be complete, to waiting and later processes.
    pub(super) fn publish(&self, table: File) {
        self.state.table.get_or_init(|| table);
        self.state.ring();
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.state.closing.store(true, Ordering::Release);
        self.state.ring();
        let _ = self.keeper.take().map(JoinHandle::join);
    }
}

impl State {
    fn ring(&self) {
        // It fails only when the count is full, and then it is ringing already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn keep(&self, listener: &Socket) {
        let mut waiting = Vec::new();
        loop {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
            // Read first, so that a loader that leaves at once still serves those who waited.
            let closing = self.closing.load(Ordering::Acquire);
            match listener.accept() {
                Ok(visitor) => waiting.extend(visitor.peer_is_this_user().then_some(visitor)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                // Out of descriptors, most likely. Another process may have some.
                Err(_) => thread::sleep(HEARTBEAT),
            }
            waiting.retain(|visitor| self.answer(visitor, listener));
            if closing {
                return;
            }
            let most = (!waiting.is_empty()).then_some(HEARTBEAT);
            wait_for([listener.as_fd(), self.bell.as_fd()], most);
        }
    }

    /// Returns whether the visitor is still waiting. One that is cut off comes again.
    fn answer(&self, visitor: &Socket, listener: &Socket) -> bool {
        match self.table.get() {
            Some(table) => {
                let _ = visitor.send(Message::Table(table.as_fd(), listener));
                false
            }
            None => visitor.send(Message::StillLoading).is_ok(),
        }
    }
}
