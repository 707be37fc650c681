//! Finding the process that has a table, or becoming it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use super::socket::{Message, Socket, wait_for};
use crate::Result;
use crate::format::Monitor;
use crate::os::number_from_env;

const TIMEOUT: &str = "HOSTGATHER_SHARED_TIMEOUT_MS";
/// Long, since a private copy of a large table costs far more than the wait.
const DEFAULT_TIMEOUT_MS: usize = 60_000;
const PAUSE: Duration = Duration::from_millis(20);

pub(super) enum Meeting {
    /// Nobody has the table. Others now wait at this listener for the caller to load it.
    First(Socket),
    /// The table's memory, and the listener on which to admit others.
    Joined(File, Socket),
    /// Why the table cannot be shared.
    Failed(String),
}

/// Joins the process that has the table, or becomes it. It waits for as long as a loading process
/// sends heartbeats. The only error is a request to stop, from `monitor`.
pub(super) fn meet(name: &str, monitor: &Monitor<'_>) -> Result<Meeting> {
    let timeout = number_from_env(TIMEOUT).unwrap_or(DEFAULT_TIMEOUT_MS);
    let mut client = Client { name, server: None, last_heard: Instant::now() };
    loop {
        monitor.advance(0)?;
        match client.step() {
            Ok(Some(meeting)) => return Ok(meeting),
            Ok(None) => {}
            Err(error) => return Ok(Meeting::Failed(format!("the rendezvous failed: {error}"))),
        }
        if client.last_heard.elapsed() > Duration::from_millis(timeout as u64) {
            let state = if client.server.is_some() { "silent" } else { "taken" };
            let reason = format!("its rendezvous has been {state} for {timeout} ms ({TIMEOUT})");
            return Ok(Meeting::Failed(reason));
        }
    }
}

struct Client<'a> {
    name: &'a str,
    server: Option<Socket>,
    last_heard: Instant,
}

impl Client<'_> {
    /// Takes at most [`PAUSE`].
    fn step(&mut self) -> io::Result<Option<Meeting>> {
        let Some(server) = &self.server else { return self.listen_or_connect() };
        wait_for([server.as_fd()], Some(PAUSE));
        match server.receive() {
            Ok(Some(Message::Table(memory, listener))) => {
                return Ok(Some(Meeting::Joined(memory.into(), listener)));
            }
            Ok(Some(Message::StillLoading)) => self.last_heard = Instant::now(),
            Ok(None) => {}
            // It has died or given up, so the name may be free.
            Err(error) if error.kind() == ErrorKind::ConnectionReset => {
                self.server = None;
                thread::sleep(PAUSE);
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    fn listen_or_connect(&mut self) -> io::Result<Option<Meeting>> {
        match Socket::listen(self.name) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            outcome => return outcome.map(|listener| Some(Meeting::First(listener))),
        }
        match Socket::connect(self.name) {
            Ok(server) if server.peer_is_this_user() => self.server = Some(server),
            Ok(_) => return Ok(Some(Meeting::Failed("another user has its rendezvous".into()))),
            // Its owner is not listening yet, or any more, or has a full queue.
            Err(e) if matches!(e.kind(), ErrorKind::ConnectionRefused | ErrorKind::WouldBlock) => {
                thread::sleep(PAUSE);
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    }
}
