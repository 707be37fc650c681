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
pub(super) struct Server {
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
}

struct State {
    table: OnceLock<File>,
    closing: AtomicBool,
    /// An eventfd that wakes the thread after either of the above has changed.
    wakeup: OwnedFd,
}

impl Server {
    /// Clients are told to wait until [`publish`](Self::publish).
    pub(super) fn start(listener: Socket) -> io::Result<Self> {
        let state = Arc::new(State {
            table: OnceLock::new(),
            closing: AtomicBool::new(false),
            wakeup: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        });
        let shared = Arc::clone(&state);
        let thread = thread::Builder::new().name("hostgather-share".into());
        Ok(Self { state, thread: Some(thread.spawn(move || shared.run(&listener))?) })
    }

    /// Sends `table`, which must be complete, to waiting and later processes.
    pub(super) fn publish(&self, table: File) {
        self.state.table.get_or_init(|| table);
        self.state.wake();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.state.closing.store(true, Ordering::Release);
        self.state.wake();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl State {
    fn wake(&self) {
        // It fails only when the count is full, and then the thread is woken already.
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    fn run(&self, listener: &Socket) {
        let mut waiting = Vec::new();
        loop {
            let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
            // Read first, so that a loader that leaves at once still serves those who waited.
            let closing = self.closing.load(Ordering::Acquire);
            match listener.accept() {
                Ok(client) => waiting.extend(client.peer_is_this_user().then_some(client)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                // Out of descriptors, most likely. Another process may have some.
                Err(_) => thread::sleep(HEARTBEAT),
            }
            waiting.retain(|client| self.answer(client, listener));
            if closing {
                return;
            }
            let most = (!waiting.is_empty()).then_some(HEARTBEAT);
            wait_for([listener.as_fd(), self.wakeup.as_fd()], most);
        }
    }

    /// Returns whether the client is still waiting. One that is cut off connects again.
    fn answer(&self, client: &Socket, listener: &Socket) -> bool {
        match self.table.get() {
            Some(table) => {
                let _ = client.send(Message::Table(table.as_fd(), listener));
                false
            }
            None => client.send(Message::StillLoading).is_ok(),
        }
    }
}
