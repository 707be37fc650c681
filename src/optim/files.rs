//! The state of a table that is a file, kept in .npy files beside it:
//!
//! ```text
//! emb.npy   emb.npy.adam.exp_avg.npy   emb.npy.adam.exp_avg_sq.npy   emb.npy.adam.steps.npy
//! ```

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use crate::backend::rule::Algorithm;
use crate::error::invalid;
use crate::store::{self, OpenOptions, create_npy};
use crate::table::UnifiedTensor;
use crate::tensor::{DType, HostTensor, Layout};
use crate::{Error, Result};

/// The file that counts the steps. It holds the count, then the [`identity`] that the table's file
/// had when it was last trained, and the one that this file itself had.
pub(super) struct StepsFile(UnifiedTensor);

impl StepsFile {
    pub(super) fn set(&self, steps: u64) -> Result<()> {
        self.0.write(&[0], &[steps])
    }

    pub(super) fn flush(&self) -> Result<()> {
        self.0.flush()
    }
}

pub(super) struct StateFiles {
    pub tables: Vec<UnifiedTensor>,
    pub steps: u64,
    pub steps_file: StepsFile,
}

/// Opens the state of `table`, which maps the file at `path`, or makes it if there is none.
pub(super) fn open_or_create(
    table: &HostTensor,
    path: &Path,
    algorithm: Algorithm,
    layout: &Layout,
) -> Result<StateFiles> {
    let (prefix, steps_layout) = (prefix(table, path, algorithm)?, Layout::new(&[3], DType::U64)?);
    let names = algorithm.state_names().iter().map(|&name| (name, layout));
    let files: Vec<_> = (names.chain([("steps", &steps_layout)]))
        .map(|(name, layout)| (with_suffix(&prefix, &format!(".{name}.npy")), layout))
        .collect();
    let unusable = |why: &str| {
        invalid!(
            "the optimiser's state in {}.*.npy {why}; delete those files to start afresh",
            prefix.display()
        )
    };

    let is_new = !files.iter().any(|(path, _)| path.exists());
    let mut tables = match is_new {
        true => create_all(&files)?,
        false if !files.iter().all(|(path, _)| path.exists()) => {
            return Err(unusable("lacks a file"));
        }
        false => {
            let options = OpenOptions::new().writable(true);
            files.iter().map(|(path, _)| store::open(path, &options)).collect::<Result<_>>()?
        }
    };
    if tables.iter().zip(&files).any(|(table, (_, layout))| table.layout() != *layout) {
        return Err(unusable("has another shape or type than the table needs"));
    }

    let (steps_file, (steps_path, _)) = tables.pop().zip(files.last()).expect("it comes last");
    let (recorded, now) =
        (steps_file.host()?.to_vec::<u64>()?, [identity(path)?, identity(steps_path)?]);
    // Where both have changed, the files were copied together.
    if !is_new && recorded[1] != now[0] && recorded[2] == now[1] {
        return Err(unusable("belongs to an earlier file of the table's name"));
    }
    steps_file.write(&[1, 2], &now)?;
    Ok(StateFiles { tables, steps: recorded[0], steps_file: StepsFile(steps_file) })
}

/// What the names of the state's files start with. A file may hold several tables, so all but the
/// one that ends it are told apart by where they start.
fn prefix(table: &HostTensor, path: &Path, algorithm: Algorithm) -> Result<PathBuf> {
    let file_len = fs::metadata(path).map_err(|error| Error::at("read", path, error))?.len();
    let offset = table.shared_fd().map_or(0, |(_, offset)| offset);
    Ok(match offset + table.layout().extent() as u64 == file_len {
        true => with_suffix(path, &format!(".{algorithm}")),
        false => with_suffix(path, &format!("@{offset}.{algorithm}")),
    })
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Makes all of the files, or none.
fn create_all(files: &[(PathBuf, &Layout)]) -> Result<Vec<UnifiedTensor>> {
    let mut tables = Vec::new();
    for (path, layout) in files {
        let table = create_npy(path, layout.shape(), layout.dtype()).inspect_err(|_| {
            files[..tables.len()].iter().for_each(|(made, _)| _ = fs::remove_file(made));
        })?;
        tables.push(table.into());
    }
    Ok(tables)
}

/// A number that changes when a file is replaced by another of the same name.
fn identity(path: &Path) -> Result<u64> {
    let file = fs::metadata(path).map_err(|error| Error::at("read", path, error))?;
    let age = file.created().ok().and_then(|created| created.duration_since(UNIX_EPOCH).ok());
    Ok(file.ino().rotate_left(32) ^ age.map_or(0, |age| age.as_nanos() as u64))
}
