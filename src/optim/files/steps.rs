//! The file that counts a table's steps, and shows whether one was left unfinished.
//!
//! It is a .npy file of five `uint64`, in the order of [`Word`]. Release 0.1 wrote the first three.
#![allow(unsafe_code)]

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::error::shown;
use crate::format::npy;
use crate::os::fork::{ForkPause, PerProcess, Unforked};
use crate::os::permissions::FileMode;
use crate::os::{lock, stop};
use crate::store::ROWS_OFFSET;
use crate::{DType, Error, HostTensor, Layout, Result};

enum Word {
    Count,
    TableFile,
    /// 0 until all of the state's files have been made.
    StepsFile,
    StepsUnderWay,
    TableHeader,
}

const WORDS: usize = 5;
const WORDS_IN_RELEASE_0_1: usize = 3;

/// Whose state this is: the identities that the files had when it was last opened.
#[derive(Clone, Copy)]
pub(super) struct Owner {
    pub file: u64,
    pub steps_file: u64,
    /// The hash of the table's header, or 0 if it is not known.
    pub header: u64,
}

pub(in crate::optim) struct StepsFile {
    path: PathBuf,
    words: HostTensor,
    locker: PerProcess<Mutex<Locker>>,
}

/// A process holds a shared lock on the file while it takes any step. The kernel ends that with the
/// process, so a step that is under way with no lock will never finish.
#[derive(Default)]
struct Locker {
    file: Option<Unforked<File>>,
    steps: usize,
}

impl StepsFile {
    /// Makes the file if it is missing, and completes one that is unfinished or has three words.
    pub(super) fn open(path: &Path, mode: FileMode) -> Result<Self> {
        let failed = |error| Error::at("write", path, error);
        let file = match mode.create(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                File::options().read(true).write(true).open(path).inspect(|file| mode.apply(file))
            }
            created => created,
        };
        let (file, layout) = (file.map_err(failed)?, Layout::new(&[WORDS], DType::U64)?);
        let (mut bytes, len) = (Vec::new(), ROWS_OFFSET + layout.nbytes());
        (&file).take(len as u64).read_to_end(&mut bytes).map_err(failed)?;

        let header = npy::header(&[WORDS], DType::U64, ROWS_OFFSET)?;
        let old_header = npy::header(&[WORDS_IN_RELEASE_0_1], DType::U64, ROWS_OFFSET)?;
        if bytes.len() < len || !bytes.starts_with(&header) {
            let is_ours = bytes.starts_with(&old_header) || bytes.starts_with(&header);
            if !is_ours && bytes.iter().any(|&byte| byte != 0) {
                let reason = "it is not an optimiser's count of steps; delete it and the state's \
                              other files to start afresh";
                return Err(Error::format(path, reason));
            }
            let zeros = vec![0; len - bytes.len()];
            file.write_all_at(&zeros, bytes.len() as u64).map_err(failed)?;
            file.write_all_at(&header, 0).and_then(|()| file.sync_all()).map_err(failed)?;
        }
        let words = HostTensor::map_file(file, ROWS_OFFSET as u64, layout, true)?;
        Ok(Self { path: path.into(), words, locker: PerProcess::new() })
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        // SAFETY: the mapping is writable, starts on a page and holds every `Word`. It is lent to
        // nothing else, and other processes reach it only through this function.
        unsafe { AtomicU64::from_ptr(self.words.as_ptr().cast::<u64>().add(word as usize)) }
    }

    pub(in crate::optim) fn count(&self) -> u64 {
        self.word(Word::Count).load(SeqCst)
    }

    pub(in crate::optim) fn set_count(&self, steps: u64) -> Result<()> {
        self.words.buffer().while_intact(|| {
            self.word(Word::Count).store(steps, SeqCst);
            Ok(())
        })
    }

    pub(super) fn reset(&self) {
        self.word(Word::Count).store(0, SeqCst);
        self.word(Word::StepsUnderWay).store(0, SeqCst);
    }

    /// `None` until all of the state's files have been made.
    pub(super) fn owner(&self) -> Option<Owner> {
        let [file, steps_file, header] = [Word::TableFile, Word::StepsFile, Word::TableHeader]
            .map(|word| self.word(word).load(SeqCst));
        (steps_file != 0).then_some(Owner { file, steps_file, header })
    }

    pub(super) fn set_owner(&self, owner: Option<Owner>) {
        let Some(Owner { file, steps_file, header }) = owner else {
            return self.word(Word::StepsFile).store(0, SeqCst);
        };
        // In this order, a kill between two stores still leaves a valid owner.
        self.word(Word::TableHeader).store(header, SeqCst);
        self.word(Word::TableFile).store(file, SeqCst);
        self.word(Word::StepsFile).store(steps_file, SeqCst);
    }

    /// Runs `step`, which must have changed all of its rows or none when it returns.
    pub(in crate::optim) fn during_step(&self, step: impl FnOnce() -> Result<()>) -> Result<()> {
        self.words.buffer().while_intact(|| {
            let mut locker = lock(self.locker.get());
            if locker.file.is_none() {
                locker.file = Some(self.reopen()?);
            }
            if let (Some(file), 0) = (&locker.file, locker.steps) {
                // A file system that has no locks is used without them.
                let _ = file.lock_shared();
            }
            locker.steps += 1;
            drop(locker);

            self.word(Word::StepsUnderWay).fetch_add(1, SeqCst);
            let outcome = step();
            self.word(Word::StepsUnderWay).fetch_sub(1, SeqCst);

            let mut locker = lock(self.locker.get());
            locker.steps -= 1;
            if let (Some(file), 0) = (&locker.file, locker.steps) {
                let _ = file.unlock();
            }
            outcome
        })
    }

    /// Whether a process ended in the middle of a step. It waits for those of live processes.
    pub(super) fn has_unfinished_step(&self) -> Result<bool> {
        let is_under_way = || self.word(Word::StepsUnderWay).load(SeqCst) > 0;
        let (file, count) = (self.reopen()?, self.count());
        // Processes that train together may never all be between steps, so a rising count ends the
        // wait too.
        while is_under_way() && self.count() == count {
            if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
                let is_unfinished = is_under_way();
                let _ = file.unlock();
                return Ok(is_unfinished);
            }
            stop::check()?;
            thread::sleep(Duration::from_millis(1));
        }
        Ok(false)
    }

    /// A descriptor whose lock is its own: duplicates, such as a forked child's, would share one.
    fn reopen(&self) -> Result<Unforked<File>> {
        let (mapped, _) = self.words.shared_fd().expect("a writable mapping keeps its file");
        let (pause, link) = (ForkPause::begin(), format!("/proc/self/fd/{}", mapped.as_raw_fd()));
        let failed = |error: io::Error| Error::io(format!("lock {}", shown(&self.path)), error);
        Ok(pause.list(File::options().read(true).write(true).open(link).map_err(failed)?))
    }

    pub(in crate::optim) fn flush(&self) -> Result<()> {
        self.words.flush()
    }
}
