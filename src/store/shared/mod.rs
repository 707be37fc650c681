//! One copy of a table for all of a user's processes on a host.
//!
//! They meet at an abstract Unix socket that is named after the file's contents. Whoever binds it
//! loads the table, and then hands each client the memory and the listening socket itself. Both
//! are thus held by every user and by nothing else, and the kernel frees them with the last.

mod name;
mod rendezvous;
mod server;
mod socket;

use std::cell::Cell;
use std::fs::File;
use std::io;

use self::rendezvous::{Meeting, meet};
use self::server::Server;
use self::socket::Socket;
use super::{OpenOptions, residency};
use crate::error::{shown, warn_of_fallback};
use crate::format::{Monitor, Source, Stamp};
use crate::os::fork::ProcessBound;
use crate::{Error, HostTensor, Result};

thread_local! {
    /// Whether others are waiting for this thread to load a table.
    static IS_LOADING: Cell<bool> = const { Cell::new(false) };
}

/// Joins the processes that have the table, or loads it for them. It is read-only either way.
///
/// Where sharing fails the table is loaded all the same, with a warning.
pub(super) fn open(source: &Source, options: &OpenOptions) -> Result<HostTensor> {
    let load = || {
        let table = residency::load(source, options)?;
        let (memory, _) = table.shared_fd().expect("the library allocated it");
        memory.try_clone_to_owned().map(File::from).map_err(failed(source))
    };
    match find_others(source, options)? {
        Meeting::Joined(memory, listener) => serve(source, listener, || Ok(memory)),
        Meeting::First(listener) => serve(source, listener, || {
            source.stamps.iter().for_each(Stamp::wait_until_distinct);
            let _loading = Loading::begin();
            load()
        }),
        Meeting::Failed(reason) => {
            let path = shown(&source.path);
            warn_of_fallback!("{path}: this process loads a copy of its own, since {reason}");
            HostTensor::attach(load()?, source.layout.clone(), None)
        }
    }
}

/// The table, if another process has it or is loading it.
pub(super) fn join(source: &Source, options: &OpenOptions) -> Result<Option<HostTensor>> {
    match find_others(source, options)? {
        Meeting::Joined(memory, listener) => serve(source, listener, || Ok(memory)).map(Some),
        Meeting::First(_) | Meeting::Failed(_) => Ok(None),
    }
}

fn find_others(source: &Source, options: &OpenOptions) -> Result<Meeting> {
    // A progress callback that opened the same table would wait for itself.
    if IS_LOADING.get() {
        return Ok(Meeting::Failed("it is opened while another table is being loaded".into()));
    }
    if socket::strangers_look_like_this_user() {
        let reason = "it runs as the overflow user of a user namespace, as which every other \
                      user appears too; map it to another user id";
        return Ok(Meeting::Failed(reason.into()));
    }
    match name::of(source, &options.read) {
        Some(name) => meet(&name, &Monitor::new(options.read.progress.as_ref(), 0)),
        None => Ok(Meeting::Failed("it does not come from a file".into())),
    }
}

/// Keeps clients waiting while `get_memory` runs, and admits them for as long as the table lives.
fn serve(
    source: &Source,
    listener: Socket,
    get_memory: impl FnOnce() -> Result<File>,
) -> Result<HostTensor> {
    let server = Server::start(listener).map_err(failed(source))?;
    let memory = get_memory()?;
    server.publish(memory.try_clone().map_err(failed(source))?);
    HostTensor::attach(memory, source.layout.clone(), Some(Box::new(ProcessBound::new(server))))
}

struct Loading;

impl Loading {
    fn begin() -> Self {
        IS_LOADING.set(true);
        Self
    }
}

impl Drop for Loading {
    fn drop(&mut self) {
        IS_LOADING.set(false);
    }
}

fn failed(source: &Source) -> impl Fn(io::Error) -> Error {
    |error| Error::at("share", &source.path, error)
}
