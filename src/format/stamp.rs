//! Telling one file's contents from another's, and from its own earlier ones.

use std::fmt;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::{Duration, SystemTime};

use super::{Container, Input, ReadOptions, Source};
use crate::Result;

/// A file as it was at one moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    file: (u64, u64),
    len: u64,
    modified: (i64, i64),
    /// Unlike `modified`, no program can set it back.
    changed: (i64, i64),
}

impl Stamp {
    pub(super) fn of(file: &Metadata) -> Self {
        Self {
            file: (file.dev(), file.ino()),
            len: file.len(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }

    /// Waits until any further write would give another stamp: file systems' clocks tick slowly.
    pub(crate) fn wait_until_distinct(&self) {
        let (seconds, nanoseconds) = self.changed;
        let tick = Duration::from_millis(if nanoseconds == 0 { 1020 } else { 20 });
        let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        thread::sleep(tick.saturating_sub(now.saturating_sub(changed)));
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} {:?} {:?}", self.file, self.len, self.modified, self.changed)
    }
}

/// A container that is one file, with which it stamps its tables.
pub(super) struct Stamped(pub Box<dyn Container>, pub Input);

impl Container for Stamped {
    fn format(&self) -> &'static str {
        self.0.format()
    }

    fn keys(&self) -> Vec<String> {
        self.0.keys()
    }

    fn has_columns(&self) -> bool {
        self.0.has_columns()
    }

    fn is_ambiguous(&self, options: &ReadOptions) -> bool {
        self.0.is_ambiguous(options)
    }

    fn has_unread_numbers(&self, column: &str) -> Result<bool> {
        self.0.has_unread_numbers(column)
    }

    fn unreadable(&self) -> Vec<(String, String)> {
        self.0.unreadable()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        Ok(Source { stamps: vec![self.1.stamp()?], ..self.0.table(options)? })
    }
}
