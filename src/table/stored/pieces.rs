//! A mapped table whose rows lie in several files.

use std::sync::{Arc, Mutex, OnceLock};

use crate::error::invalid;
use crate::os::fork::PerProcess;
use crate::os::lock;
use crate::tensor::{HostTensor, MappedPieces};
use crate::{Error, Numa, Result};

/// Whether the table is loaded when a view, a write or a device needs its rows in one piece.
#[derive(Clone, Copy)]
pub(crate) enum Joining {
    Never,
    ReadOnly(Numa),
    Writable(Numa),
}

pub(crate) struct Pieces {
    pub mapped: Arc<MappedPieces>,
    pub joining: Joining,
    /// Once it is there, it serves every call.
    joined: OnceLock<HostTensor>,
    turn: PerProcess<Mutex<()>>,
}

impl Pieces {
    pub(crate) fn new(mapped: Arc<MappedPieces>, joining: Joining) -> Self {
        Self { mapped, joining, joined: OnceLock::new(), turn: PerProcess::new() }
    }

    pub(crate) fn joined(&self) -> Option<&HostTensor> {
        self.joined.get()
    }

    pub(crate) fn join(&self) -> Result<&HostTensor> {
        let (Joining::ReadOnly(numa) | Joining::Writable(numa)) = self.joining else {
            return Err(invalid!(
                "a table mapped from several files has no views; gather its rows, or load it"
            ));
        };
        let _turn = lock(self.turn.get());
        if let Some(table) = self.joined() {
            return Ok(table);
        }
        let mut table = self.mapped.copy(numa)?;
        match self.joining {
            Joining::Writable(_) => table.buffer().mark_as_loaded("save it in a store"),
            _ => {
                let (memory, _) = table.shared_fd().expect("the library allocated it");
                let memory =
                    memory.try_clone_to_owned().map_err(|e| Error::io("load the table", e))?;
                table = HostTensor::attach(memory.into(), table.layout().clone(), None)?;
            }
        }
        Ok(self.joined.get_or_init(|| table))
    }
}
