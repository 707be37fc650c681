//! A folder of tables by name.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::format::{self, Container, Names, ReadOptions, Source};
use crate::os::lock;
use crate::store::describe;
use crate::{Error, Result};

/// Archives past this many are opened each time, to stay within the limit on descriptors.
const MOST_ARCHIVES_HELD: usize = 256;

type Read = dyn Fn(&ReadOptions) -> Result<Source> + Send + Sync;

pub(super) struct Member {
    pub name: String,
    read: Box<Read>,
}

impl Member {
    /// `read` gets the caller's options, without the key.
    pub(super) fn new(
        name: impl Into<String>,
        read: impl Fn(&ReadOptions) -> Result<Source> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), read: Box::new(read) }
    }

    /// A file that holds one table.
    pub(super) fn file(name: impl Into<String>, path: PathBuf) -> Self {
        Self::new(name, move |options| read_file(&path, options))
    }
}

pub(super) fn read_file(path: &Path, options: &ReadOptions) -> Result<Source> {
    describe(&*format::recognise(path, options)?, options)
}

/// Files that hold many members each, and whose lists of names are read only once.
#[derive(Clone, Default)]
pub(super) struct Archives(Arc<Mutex<HashMap<PathBuf, Arc<dyn Container>>>>);

impl Archives {
    pub(super) fn open(&self, path: &Path, options: &ReadOptions) -> Result<Arc<dyn Container>> {
        // Only these two options change how a file is opened, so without them a cached one will do.
        let is_usual = !options.writable && options.offset.is_none();
        if let Some(archive) = lock(&self.0).get(path).filter(|_| is_usual) {
            return Ok(Arc::clone(archive));
        }
        let archive: Arc<dyn Container> = format::recognise(path, options)?.into();
        let mut held = lock(&self.0);
        if is_usual && held.len() < MOST_ARCHIVES_HELD {
            held.insert(path.into(), Arc::clone(&archive));
        }
        Ok(archive)
    }

    /// The table that the archive at `path` calls `key`.
    pub(super) fn member(&self, name: impl Into<String>, path: PathBuf, key: String) -> Member {
        let archives = self.clone();
        Member::new(name, move |options| {
            describe(&*archives.open(&path, options)?, &options.with_key(&key))
        })
    }
}

pub(super) struct DataSet {
    path: PathBuf,
    format: &'static str,
    names: Names,
    members: Vec<Member>,
}

impl DataSet {
    pub(super) fn of(
        path: &Path,
        format: &'static str,
        members: Vec<Member>,
    ) -> Result<Box<dyn Container>> {
        if members.is_empty() {
            return Err(Error::format(path, "this directory holds no store, data set or table"));
        }
        let names = members.iter().map(|member| &member.name).collect();
        Ok(Box::new(Self { path: path.into(), format, names, members }))
    }
}

impl Container for DataSet {
    fn format(&self) -> &'static str {
        self.format
    }

    fn keys(&self) -> Vec<String> {
        self.names.all().into()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let member = &self.members[self.names.choose(&self.path, options.key.as_deref())?];
        (member.read)(&ReadOptions { key: None, ..options.clone() })
    }
}
